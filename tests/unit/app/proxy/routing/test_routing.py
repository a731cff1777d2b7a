import random
from dataclasses import replace

import pytest
from msgspec.structs import replace as replace_fields

from ray_epd.actors.scheduling.meter import Meter
from ray_epd.app.proxy.routing.cache_index import CacheIndex, Match
from ray_epd.app.proxy.routing.load import FleetView
from ray_epd.app.proxy.routing.policy import Pin, UnschedulableError, choose, choose_encoder, pinned
from ray_epd.app.proxy.routing.route import Demand, Targets
from ray_epd.connectors.layout.prefix_keys import CacheSpec, Group, Hashing
from ray_epd.connectors.messages import Address, ConnectorInfo, Member, Members, Speeds
from ray_epd.connectors.messages.engine_limits import EngineLimits, Item
from ray_epd.connectors.step_time import Work

DENSE = CacheSpec(Hashing(100, ""), (Group(0, 100, None, 100_000),), "n", pooled=True)
HYBRID = CacheSpec(Hashing(100, ""), (*DENSE.groups, Group(1, 100, 1, 100_000)), "n", pooled=True)
LONG = Demand(1010, hashes=lambda _: [str(n) for n in range(1, 11)])
IMAGE = Item("image", 5, 415, 400)
WITH_IMAGE = replace(LONG, items=[IMAGE], sequence=1100)
SMALL, LARGE = EngineLimits(embeddings=256), EngineLimits(embeddings=2048)
BUSY = {"jobs": 1}
ROLES = {"p": "prefill", "d": "decode", "e": "encoder"}


def address(name):
    return Address(name, 0, "")


def fleet(names, spec=DENSE, holds=None, **figures):
    """Worker p0 is on node 0, whose pool is called 0. `holds` gives blocks of KV, then where states are."""
    view = FleetView()
    workers = [
        Member(id=n, role=ROLES[n[0]], state="ready", node=n[1], address=address(n), cache=spec) for n in names.split()
    ]
    view.update(Members(workers=tuple(workers), connectors=tuple(ConnectorInfo(n, n, 0, address(n)) for n in "01")))
    for name, (blocks, *states) in (holds or {}).items():
        keys = [f"n/0/{n}" for n in range(1, blocks + 1)] + [f"n/1/{n}" for n in states]
        view.index.update(view.holders[address(name)], keys, ())
    for name, values in figures.items():
        for key, value in values.items():
            setattr(view.workers[name], key, value)
    return view


def workers(demand, split, view):
    route = choose(demand, split, view.snapshot())
    return route.prefill and route.prefill.member.id, route.decode.member.id


@pytest.mark.parametrize(
    ("demand", "split", "view", "expected"),
    [
        (LONG, "auto", fleet("p0 d0"), (None, "d0")),
        (LONG, "auto", fleet("p0 d0", d0=BUSY), ("p0", "d0")),
        (LONG, "always", fleet("p0 p1 d0 d1", p0={"tokens": 200}, p1={"tokens": 100}, d1={"jobs": 1}), ("p1", "d0")),
        (Demand(8), "auto", fleet("p0 d0"), (None, "d0")),
        (Demand(8), "always", fleet("p0 d0"), ("p0", "d0")),
        (LONG, "never", fleet("e0 p0 d0"), (None, "d0")),
        (replace(LONG, unsplittable="prompt logprobs"), "always", fleet("p0 d0"), (None, "d0")),
        (LONG, "always", fleet("d0"), (None, "d0")),
        (LONG, "always", fleet("p0", spec=None), (None, "p0")),
        (LONG, "always", fleet("p0 p1 d0", holds={"p1": [5]}, p1={"tokens": 900}), ("p1", "d0")),
        (LONG, "always", fleet("p0 p1 d0", holds={"p1": [5]}, p1={"tokens": 90_000}), ("p0", "d0")),
        (LONG, "always", fleet("p0 p1 d0", p0={"speeds": Speeds(token=1e-2)}, p1={"tokens": 900}), ("p1", "d0")),
        (LONG, "always", fleet("p0 d0 d1", holds={"d1": [5]}), ("p0", "d1")),
        (LONG, "auto", fleet("p0 p1 d0", HYBRID, {"p0": [9, 2], "p1": [4, 4]}), ("p1", "d0")),
    ],
)
def test_routes(demand, split, view, expected):
    assert workers(demand, split, view) == expected


def test_when_all_would_be_late_a_prompt_goes_where_it_ends_soonest():
    view = fleet("d0 d1", d0={"tokens": 5000, "jobs": 100}, d1={"tokens": 8000})
    assert workers(replace(LONG, targets=Targets(1.0, 1.0)), "never", view) == (None, "d0")


def test_there_is_no_route_without_a_language_model():
    assert choose(LONG, "auto", fleet("e0").snapshot()) is None


@pytest.mark.parametrize("holder", ["d0", "0", "1"])
def test_a_mostly_cached_prompt_runs_whole(holder):
    route = choose(LONG, "auto", fleet("p0 d0", holds={holder: [9]}).snapshot())
    assert (route.prefill, route.prompt.cached, route.reason) == (None, 900, "most of the prompt is cached")
    assert route.prompt.pool == (None if holder == "d0" else address(holder))


@pytest.mark.parametrize(("holder", "speeds"), [("0", Speeds(copy=1e-5)), ("1", Speeds(link=1e-5))])
def test_a_prefix_is_computed_when_that_is_faster_than_loading_it(holder, speeds):
    plan = choose(LONG, "never", fleet("d0", holds={holder: [9]}, d0={"speeds": speeds}).snapshot()).prompt
    assert (plan.cached, plan.pool) == (0, None)


def splits(meter):
    spec = CacheSpec(DENSE.hashing, (Group(0, 100, None, 5_000_000),))
    return workers(Demand(80), "auto", fleet("p0 d0", spec, d0=BUSY | {"speeds": meter.speeds})) == ("p0", "d0")


def test_a_first_copy_that_sets_up_its_connection_does_not_stop_the_splitting():
    (meter := Meter()).crossed(3.0, 2_000_000)
    assert splits(meter)


def test_a_link_counts_as_fast_until_some_worker_has_measured_it():
    view, on_a_gpu = fleet("p0 d0 d1", d0=BUSY, d1=BUSY), Speeds(token=2e-5, step=6e-3, guessed=("link",))
    for worker in view.workers.values():
        view._learn(worker, on_a_gpu)
    assert view.workers["d1"].speeds.link < 2.5e-11
    view._learn(view.workers["d0"], Speeds(link=2.5e-11))
    assert view.workers["d1"].speeds.link == 2.5e-11


def test_a_peer_that_learns_what_long_prompts_cost_tells_the_others():
    view = fleet("p0 d0")
    view._learn(view.workers["d0"], Speeds(guessed=("prompts",)))
    for pair in (0.0, 7e-10):
        view._learn(view.workers["p0"], Speeds(token=2e-5, pair=pair))
    assert view.workers["d0"].speeds.pair == 7e-10


def test_a_link_that_was_slow_is_avoided_and_then_tried_again():
    meter = Meter()
    for _ in range(20):
        meter.crossed(0.4, 4_000_000)
    assert meter.speeds.link == pytest.approx(1e-7, rel=0.2) and not splits(meter)
    for _ in range(40):
        meter.stepped([(Work(tokens=80), 0.1)])
    assert splits(meter)


def test_kv_without_a_state_marks_a_boundary_for_any_worker():
    plan = choose(LONG, "always", fleet("p0 d1", HYBRID, {"d1": [7]}).snapshot()).prompt
    assert (plan.cached, plan.shared) == (0, 700)


def test_a_prompt_goes_where_its_embedding_is():
    view = fleet("p0 p1 d0", p1={"tokens": 5})
    view.index.update(view.holders[address("1")], ["/image"], ())
    assert workers(replace(LONG, media={"image": 10**7}), "always", view) == ("p1", "d0")


def test_a_worker_that_is_twice_as_fast_gets_twice_the_work():
    view, chosen = fleet("p0 p1 d0", p1={"speeds": Speeds(token=2e-3)}), []
    for _ in range(600):
        with view.booked(worker := choose(LONG, "always", view.snapshot()).prefill, tokens=LONG.tokens, jobs=1):
            chosen.append(worker.member.id)
    assert chosen.count("p0") / chosen.count("p1") == pytest.approx(2, rel=0.15)


def test_items_spread_over_the_encoders():
    view = fleet("e0 e1")
    with view.booked(first := choose_encoder(IMAGE, view.snapshot()), embeddings=64):
        assert choose_encoder(IMAGE, view.snapshot()) is not first


def limited(view=None, wanted=None, **limits):
    view = view or FleetView()
    members = [
        Member(id=n, role=ROLES[n[0]], state="ready", address=address(n), limits=its) for n, its in limits.items()
    ]
    view.update(Members(workers=tuple(members), wanted=wanted or {}))
    return view


@pytest.mark.parametrize(
    ("tight", "cause"),
    [
        (SMALL, "needs 400 embeddings .* is 256"),
        (EngineLimits(item=409), "410 tokens, and with `disable_chunked_mm_input`"),
        (EngineLimits(prompt=1009), "without `enable_chunked_prefill`"),
        (EngineLimits(sequence=1099), "need 1100 tokens, and `max_model_len` is 1099"),
    ],
)
def test_a_request_goes_only_to_workers_that_can_schedule_it(tight, cause):
    assert workers(WITH_IMAGE, "always", limited(p0=tight, d0=LARGE)) == (None, "d0")
    assert workers(WITH_IMAGE, "never", limited(p0=LARGE, d0=tight)) == (None, "p0")
    assert workers(WITH_IMAGE, "always", limited(p0=tight, p1=LARGE, d0=LARGE, d1=tight)) == ("p1", "d0")
    assert workers(Demand(100), "always", limited(p0=tight, d0=tight)) == ("p0", "d0")
    for view in (limited(p0=tight, d0=tight), limited(d0=tight)):
        with pytest.raises(UnschedulableError, match=cause):
            choose(WITH_IMAGE, "auto", view.snapshot())
    with pytest.raises(UnschedulableError, match=f"On p0, .*{cause}"):
        pinned(WITH_IMAGE, Pin("d0", "p0"), limited(p0=tight, d0=LARGE).snapshot())


def test_a_request_waits_for_the_only_worker_that_can_take_it():
    view, wanted = limited(p0=SMALL, d0=LARGE), {"prefill": 1, "decode": 1}
    assert choose(WITH_IMAGE, "auto", view.snapshot(avoid=["d0"])) is None
    assert choose(WITH_IMAGE, "auto", limited(view, wanted, p0=SMALL).snapshot()) is None
    assert choose(WITH_IMAGE, "auto", limited(None, wanted, p0=SMALL).snapshot()) is None


def test_a_request_does_not_wait_for_a_worker_that_could_not_take_it_either():
    view = limited(limited(p0=SMALL, d0=SMALL), {"prefill": 1, "decode": 1}, p0=SMALL)
    with pytest.raises(UnschedulableError):
        choose(WITH_IMAGE, "auto", view.snapshot())


def test_an_item_goes_only_to_an_encoder_that_can_take_it():
    assert choose_encoder(IMAGE, limited(e0=SMALL, e1=LARGE, e2=SMALL).snapshot()).member.id == "e1"
    assert choose_encoder(IMAGE, limited(e0=SMALL).snapshot()) is None


def test_a_prompt_that_leaves_no_room_to_load_it_is_computed():
    view = fleet("p0 d0", holds={"0": [9]})
    members = [replace_fields(w.member, limits=EngineLimits(load=1009)) for w in view.workers.values()]
    view.update(Members(workers=tuple(members), connectors=(ConnectorInfo("0", "0", 0, address("0")),)))
    route = choose(LONG, "always", view.snapshot())
    assert (route.prefill, route.prompt.pool) == (None, None)
    assert choose(replace(LONG, tokens=1009), "always", view.snapshot()).prompt.pool == address("0")


@pytest.mark.parametrize(
    ("second", "gap", "fits"),
    [
        (Item("other", 415, 815, 400), 0, True),
        (Item("other", 415, 815, 400), 2, False),
        (Item("image", 415, 815, 400), 2, True),
        (Item("audio", 5, 415, 200), 0, False),
    ],
)
def test_items_that_are_needed_at_one_time_must_fit_together(second, gap, fits):
    assert (EngineLimits(embeddings=500, gap=gap).obstacle(900, 0, [IMAGE, second]) is None) == fits


def test_a_new_worker_does_not_inherit_the_cache_of_the_one_it_replaces():
    view = fleet("d0", holds={"d0": [9]})
    view.update(Members(workers=(Member(id="new", role="decode", state="ready", address=address("new"), cache=DENSE),)))
    assert choose(LONG, "auto", view.snapshot()).prompt.cached == 0


@pytest.mark.parametrize("seed", range(200))
def test_the_index_agrees_with_looking_at_each_holder(seed):
    rng, index, limit = random.Random(seed), CacheIndex(), random.Random(seed).randrange(50)
    groups = tuple(Group(n, rng.choice([2, 4]), rng.choice([None, 1, 3, 7])) for n in range(rng.randint(1, 3)))
    spec, expected, shared = CacheSpec(Hashing(2, ""), groups), {}, 0
    for _ in range(rng.choice([1, 6, 70])):
        held = {(g, end) for g in groups for end in range(g.block, 49, g.block) if rng.random() < 0.9}
        index.update(holder := index.join(), [f"/{g.index}/{end}" for g, end in held], ())
        for end in range(spec.block, limit + 1, spec.block):
            if all((g, at) in held for g in groups for at in range(end, 0, -g.block)[: g.window]):
                expected[holder] = end
            if spec.dense and all((g, at) in held for g in spec.dense for at in range(end, 0, -g.block)):
                shared = max(shared, end)
    assert index.match(spec, [str(end) for end in range(2, 49, 2)], limit) == Match(expected, shared)


@pytest.mark.parametrize(
    ("changed", "expected"),
    [
        ({"p0": {"handoff": "new"}}, ("p1", "d0")),
        ({"p0": {"handoff": "new"}, "p1": {"handoff": "new"}}, (None, "d0")),
        ({"p0": {"settings": "new", "unfit": ("",)}}, ("p1", "d0")),
        ({"p0": {"settings": "old"}, "d0": {"settings": "new", "unfit": ("old",)}}, ("p1", "d0")),
        ({"d0": {"settings": "new"}}, ("p0", "d0")),
    ],
)
def test_during_an_update_only_workers_that_fit_are_paired(changed, expected):
    view = fleet("p0 p1 d0", p1={"tokens": 5000})
    members = [worker.member for workers in view.snapshot().workers.values() for worker in workers]
    view.update(Members(workers=tuple(replace_fields(w, **changed.get(w.id, {})) for w in members)))
    assert workers(LONG, "always", view) == expected
