"""Where work goes when the fleet has latency targets."""

from dataclasses import replace

import pytest
from msgspec.structs import replace as replace_fields

from ray_epd.app.proxy.routing import targets
from ray_epd.app.proxy.routing.policy import choose, choose_receiver, encodes_sooner
from ray_epd.app.proxy.routing.route import Demand, Targets
from ray_epd.configs.errors import DeploymentError
from ray_epd.configs.schema import TargetsConfig, parse
from ray_epd.connectors.messages import Burden, Speeds
from tests.unit.app.proxy.routing.test_routing import IMAGE, LONG, fleet, workers

TARGETS = Targets(first_token=10, token_gap=0.1)
DUE = replace(LONG, targets=TARGETS)
FULL = {"jobs": 3, "cache_used": 0.97}


@pytest.mark.parametrize(
    ("figures", "expected", "reason"),
    [
        ({}, (None, "d0"), "idle"),
        ({"d0": {"jobs": 4}}, ("p0", "d0"), "stall other streams"),
        ({"d0": {"jobs": 4}, "p0": {"tokens": 2000}}, ("p0", "d0"), "stall other streams"),
        ({"d0": {"jobs": 4}, "p0": {"tokens": 9000}}, (None, "d0"), "the first token would be late through prefill"),
        ({"d0": {"jobs": 4, "tokens": 9000}, "p0": {"tokens": 9000}}, ("p0", "d0"), "stall other streams"),
        ({"d0": FULL}, (None, "p0"), "no decode worker has room"),
        ({"d0": {"jobs": 400}}, (None, "p0"), "no decode worker has room"),
        ({"d0": FULL, "p0": FULL}, ("p0", "d0"), "stall other streams"),
    ],
)
def test_work_goes_where_there_is_slack_unless_the_split_is_fixed(figures, expected, reason):
    view = fleet("p0 d0", **figures)
    assert workers(DUE, "auto", view) == expected and reason in choose(DUE, "auto", view.snapshot()).reason
    assert (workers(DUE, "always", view), workers(DUE, "never", view)) == (("p0", "d0"), (None, "d0"))


@pytest.mark.parametrize("split", ["always", "never"])
def test_a_worker_that_three_huge_streams_have_filled_is_avoided(split):
    assert workers(DUE, split, fleet("p0 d0 d1", d0=FULL, d1={"jobs": 50}))[1] == "d1"


def test_decode_is_chosen_again_when_prefill_ends():
    view = fleet("p0 d0 d1", d1={"jobs": 1})
    route = choose(DUE, "always", view.snapshot())
    assert route.decode.member.id == "d0"
    view.workers["d0"].jobs = 9
    assert choose_receiver(DUE, route, view.snapshot()).member.id == "d1"
    assert choose_receiver(DUE, route, view.snapshot(avoid=["d0", "d1"])).member.id == "d0"


def test_the_predicted_first_token_counts_each_stages_queue():
    demand, view = replace(DUE, items=[IMAGE]), fleet("e0 p0 d0", e0={"embeddings": 3000}, p0={"tokens": 2000})
    route = choose(demand, "always", view.snapshot())
    assert (route.work, route.first_token) == (pytest.approx(1.45, abs=0.02), pytest.approx(6.45, abs=0.02))


@pytest.mark.parametrize(
    ("queued", "prefill", "expected"),
    [(1000, "p1", False), (9000, "p1", True), (9000, "p0", False)],
    ids=["the encoder is in time", "it would be late", "they share their cores"],
)
def test_an_idle_prefill_worker_encodes(queued, prefill, expected):
    view = fleet(f"e0 {prefill}", e0={"embeddings": queued})
    assert encodes_sooner(IMAGE, view.workers[prefill], view.workers["e0"], Burden(), TARGETS) == expected


def test_an_encoder_that_has_encoded_nothing_yet_is_not_taken_to_be_late():
    view = fleet("e0 d1", e0={"embeddings": 9000})
    assert encodes_sooner(IMAGE, view.workers["d1"], view.workers["e0"], Burden(), TARGETS)
    view.workers["e0"].speeds = Speeds(guessed=("media",))
    assert not encodes_sooner(IMAGE, view.workers["d1"], view.workers["e0"], Burden(), TARGETS)


def test_an_item_that_would_stall_streams_waits_for_the_encoder():
    view = fleet("e0 d1", e0={"embeddings": 9000}, d1={"jobs": 2})
    assert not encodes_sooner(IMAGE, view.workers["d1"], view.workers["e0"], Burden(jobs=1), TARGETS)


def test_a_worker_that_has_computed_no_prompt_is_taken_to_be_as_fast_as_its_peer():
    view, new = fleet("p0 d0"), Speeds(guessed=("prompts", "media"))
    view._learn(view.workers["d0"], new)
    view._learn(view.workers["p0"], replace_fields(new, token=1e-5, guessed=("media",)))
    assert view.workers["d0"].speeds.token == 1e-5


def test_default_targets_follow_the_speeds_and_the_prompt():
    def of(tokens, step, **config):
        speeds = {"speeds": Speeds(step=step, stream=0, token=1e-4)}
        return targets.of(Demand(tokens), TargetsConfig(**config), fleet("p0 d0", p0=speeds, d0=speeds).snapshot())

    assert (of(10, 0.04), of(10, 0.001), of(100_000, 0.04)) == (Targets(4, 0.2), Targets(1, 0.05), Targets(50, 0.2))
    assert of(10, 0.04, token_gap="1s") == Targets(4, 1) and of(10, 0.04, first_token=9) == Targets(9, 0.2)


@pytest.mark.parametrize(("written", "seconds"), [("2s", 2), ("100ms", 0.1), (1.5, 1.5), ("1.5 S", 1.5), ("2min", 120)])
def test_a_target_is_a_duration(written, seconds):
    assert parse({"model": "m", "targets": {"token_gap": written}}).targets.token_gap == pytest.approx(seconds)


@pytest.mark.parametrize("written", ["fast", "-1s", 0, True, "1h", float("inf"), [1]])
def test_anything_else_is_refused_by_its_key(written):
    with pytest.raises(DeploymentError, match=r"targets\.first_token"):
        parse({"model": "m", "targets": {"first_token": written}})
