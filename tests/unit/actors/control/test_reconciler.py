from collections import Counter

import pytest

from ray_epd.actors.control import events as e
from ray_epd.actors.control import reconciler
from tests.unit.actors.control.states import decided, fleet, pool, report, version, worker

ONE, TWO = version(), version(decode=2)
TUNED = {"engine": {"max_num_seqs": 8}}
NEW, NEW_TWO, OTHER_MODEL = version(**TUNED), version(decode=2, **TUNED), version(model="new")
REPLACED = "it has been replaced"

CASES = {
    "a whole fleet needs nothing": (fleet(ONE, worker("decode-0", ONE)), []),
    "a failed first start leaves no worker, not even a ready one": (
        fleet(ONE, worker("decode-0", ONE)).with_spec(current=None),
        [e.Remove("decode-0"), e.RemovePool("a")],
    ),
    "missing workers start at once": (fleet(TWO), [e.StartWorker("decode")] * 2),
    "a dead worker is removed": (fleet(ONE, worker("decode-0", ONE, gone=True)), [e.Remove("decode-0")]),
    "a failed start waits for its next try": (
        fleet(ONE, worker("decode-0", ONE, "failed", age=3), failed_starts=Counter(decode=3)),
        [],
    ),
    "a failed start is tried again": (
        fleet(ONE, worker("decode-0", ONE, "failed", age=4), failed_starts=Counter(decode=3)),
        [e.Remove("decode-0")],
    ),
    "the newest of too many drains": (
        fleet(ONE, worker("decode-0", ONE), worker("decode-1", ONE)),
        [e.Dismiss("decode-1", "fewer are wanted")],
    ),
    "a spare prefill worker becomes decode": (
        fleet(
            wanted := version(prefill=1, decode=2),
            *(worker(name, wanted) for name in ("prefill-0", "prefill-1", "decode-0")),
        ),
        [e.Relabel("prefill-1", "decode")],
    ),
    "an update starts one new worker first": (
        fleet(TWO, worker("decode-0", TWO), worker("decode-1", TWO), to=NEW_TWO),
        [e.StartWorker("decode")],
    ),
    "an old worker serves while its replacement loads": (
        fleet(ONE, worker("decode-0", ONE), worker("decode-1", NEW, "loading"), to=NEW),
        [],
    ),
    "an old worker drains when its replacement is ready": (
        fleet(ONE, worker("decode-0", ONE), worker("decode-1", NEW), to=NEW),
        [e.Dismiss("decode-0", REPLACED)],
    ),
    "an old model's worker stays for its proxies": (
        fleet(ONE, worker("decode-0", ONE), worker("decode-1", OTHER_MODEL), to=OTHER_MODEL, proxies=[report(ONE)]),
        [],
    ),
    "with no room an old worker drains first": (
        fleet(ONE, worker("decode-0", ONE), worker("decode-1", NEW, "placing", age=5), to=NEW),
        [e.Dismiss("decode-0", "decode-1 needs its devices", "decode-1")],
    ),
    "no worker drains for a config that cannot fit": (
        fleet(ONE, worker("decode-0", ONE), worker("decode-1", NEW, "placing", age=5), to=NEW, devices=0),
        [],
    ),
    "a worker that no proxy can use makes room even for a config that cannot fit": (
        fleet(
            ONE,
            *(worker("decode-0", OTHER_MODEL), worker("decode-1", ONE, "placing", age=5)),
            proxies=[report(ONE)],
            devices=0,
        ),
        [e.Dismiss("decode-0", "decode-1 needs its devices", "decode-1")],
    ),
    "the last good workers stay for a model that cannot fit, even while no proxy reports": (
        fleet(
            ONE, worker("decode-0", ONE), worker("decode-1", OTHER_MODEL, "placing", age=5), to=OTHER_MODEL, devices=0
        ),
        [],
    ),
    "after a failed start the fleet still gives up its own room": (
        fleet(ONE, worker("decode-0", NEW), worker("decode-1", ONE, "placing", age=5), failed_starts=Counter(decode=1)),
        [e.Dismiss("decode-0", "decode-1 needs its devices", "decode-1")],
    ),
    "after a failed start no worker drains for room that others have taken": (
        fleet(TWO, worker("decode-0", NEW), worker("decode-1", TWO, "placing", age=5), failed_starts=Counter(decode=1)),
        [],
    ),
    "a drain notice starts the replacement first": (
        fleet(ONE, worker("decode-0", ONE), draining="a"),
        [e.StartWorker("decode")],
    ),
    "a worker on a draining node serves while its replacement has no room": (
        fleet(ONE, worker("decode-0", ONE), worker("decode-1", ONE, "placing", age=10), draining="a"),
        [],
    ),
    "a worker on a draining node leaves when its replacement is ready": (
        fleet(ONE, worker("decode-0", ONE), worker("decode-1", ONE, node="b"), draining="a"),
        [e.Dismiss("decode-0", REPLACED)],
    ),
    "an idle connector waits for a replacement": (
        fleet(ONE, worker("decode-0", ONE), pools={"b": pool(ONE, "b", idle=29)}),
        [],
    ),
    "an idle connector leaves": (
        fleet(ONE, worker("decode-0", ONE), pools={"b": pool(ONE, "b", idle=30)}),
        [e.RemovePool("b")],
    ),
    "pools of another size are replaced one at a time": (
        fleet(
            TWO,
            worker("decode-0", TWO),
            worker("decode-1", TWO, node="b"),
            to=version(decode=2, transfer={"pool_size": "1GiB"}),
        ),
        [e.RemovePool("a")],
    ),
}


@pytest.mark.parametrize(("observed", "actions"), CASES.values(), ids=CASES)
def test_next_actions(observed, actions):
    assert decided(observed) == actions


def test_a_worker_of_an_overtaken_update_stays_while_a_config_that_wants_it_is_checked():
    observed = fleet(ONE, worker("decode-0", ONE), worker("decode-1", NEW), to=NEW)
    assert decided(observed.with_rollout(phase="checking")) == []


@pytest.mark.parametrize("held_back", [False, True], ids=["on the nodes", "within max_devices"])
def test_room_is_taken_first_from_a_model_that_no_proxy_uses(held_back):
    served, overtaken, goal = version(), version(model="second"), version(model="third")
    new = worker("decode-2", goal, "placing", age=6, held_back=held_back)
    workers = worker("decode-0", served), worker("prefill-0", overtaken), new
    made = fleet(served, *workers, to=goal, proxies=[report(served)])
    assert reconciler._victims(made, goal, new, fits=True)[0].member.id == "prefill-0"
