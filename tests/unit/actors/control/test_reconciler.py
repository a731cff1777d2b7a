from collections import Counter

import pytest

from ray_epd.actors.control import actions as do
from ray_epd.actors.control import reconciler
from ray_epd.actors.control.reconciler import reconcile
from tests.unit.actors.control.rosters import pool, report, roster, version, worker

ONE, TWO = version(), version(decode=2)
TUNED = {"engine": {"max_num_seqs": 8}}
NEW, NEW_TWO, OTHER_MODEL = version(**TUNED), version(decode=2, **TUNED), version(model="new")
REPLACED = "it has been replaced"

CASES = {
    "a whole fleet needs nothing": (roster(ONE, worker("decode-0", ONE)), []),
    "missing workers start at once": (roster(TWO), [do.StartWorker("decode")] * 2),
    "a dead worker is removed": (roster(ONE, worker("decode-0", ONE, gone=True)), [do.Remove("decode-0")]),
    "a failed start waits for its next try": (
        roster(ONE, worker("decode-0", ONE, "failed", age=3), failed_starts=Counter(decode=3)),
        [],
    ),
    "a failed start is tried again": (
        roster(ONE, worker("decode-0", ONE, "failed", age=4), failed_starts=Counter(decode=3)),
        [do.Remove("decode-0")],
    ),
    "the newest of too many drains": (
        roster(ONE, worker("decode-0", ONE), worker("decode-1", ONE)),
        [do.Dismiss("decode-1", "fewer are wanted")],
    ),
    "a spare prefill worker becomes decode": (
        roster(
            wanted := version(prefill=1, decode=2),
            *(worker(name, wanted) for name in ("prefill-0", "prefill-1", "decode-0")),
        ),
        [do.Relabel("prefill-1", "decode")],
    ),
    "an update starts one new worker first": (
        roster(TWO, worker("decode-0", TWO), worker("decode-1", TWO), to=NEW_TWO),
        [do.StartWorker("decode")],
    ),
    "an old worker serves while its replacement loads": (
        roster(ONE, worker("decode-0", ONE), worker("decode-1", NEW, "loading"), to=NEW),
        [],
    ),
    "an old worker drains when its replacement is ready": (
        roster(ONE, worker("decode-0", ONE), worker("decode-1", NEW), to=NEW),
        [do.Dismiss("decode-0", REPLACED)],
    ),
    "an old model's worker stays for its proxies": (
        roster(ONE, worker("decode-0", ONE), worker("decode-1", OTHER_MODEL), to=OTHER_MODEL, proxies=[report(ONE)]),
        [],
    ),
    "with no room an old worker drains first": (
        roster(ONE, worker("decode-0", ONE), worker("decode-1", NEW, "placing", age=5), to=NEW),
        [do.Dismiss("decode-0", "decode-1 needs its devices", "decode-1")],
    ),
    "no worker drains for a config that cannot fit": (
        roster(ONE, worker("decode-0", ONE), worker("decode-1", NEW, "placing", age=5), to=NEW, devices=0),
        [],
    ),
    "a worker that no proxy can use makes room even for a config that cannot fit": (
        roster(
            ONE,
            *(worker("decode-0", OTHER_MODEL), worker("decode-1", ONE, "placing", age=5)),
            proxies=[report(ONE)],
            devices=0,
        ),
        [do.Dismiss("decode-0", "decode-1 needs its devices", "decode-1")],
    ),
    "the last good workers stay for a model that cannot fit, even while no proxy reports": (
        roster(
            ONE, worker("decode-0", ONE), worker("decode-1", OTHER_MODEL, "placing", age=5), to=OTHER_MODEL, devices=0
        ),
        [],
    ),
    "after a failed start the fleet still gives up its own room": (
        roster(
            ONE, worker("decode-0", NEW), worker("decode-1", ONE, "placing", age=5), failed_starts=Counter(decode=1)
        ),
        [do.Dismiss("decode-0", "decode-1 needs its devices", "decode-1")],
    ),
    "after a failed start no worker drains for room that others have taken": (
        roster(
            TWO, worker("decode-0", NEW), worker("decode-1", TWO, "placing", age=5), failed_starts=Counter(decode=1)
        ),
        [],
    ),
    "a drain notice starts the replacement first": (
        roster(ONE, worker("decode-0", ONE), draining="a"),
        [do.StartWorker("decode")],
    ),
    "a worker on a draining node serves while its replacement has no room": (
        roster(ONE, worker("decode-0", ONE), worker("decode-1", ONE, "placing", age=10), draining="a"),
        [],
    ),
    "a worker on a draining node leaves when its replacement is ready": (
        roster(ONE, worker("decode-0", ONE), worker("decode-1", ONE, node="b"), draining="a"),
        [do.Dismiss("decode-0", REPLACED)],
    ),
    "an idle connector waits for a replacement": (
        roster(ONE, worker("decode-0", ONE), pools={"b": pool(ONE, "b", idle=29)}),
        [],
    ),
    "an idle connector leaves": (
        roster(ONE, worker("decode-0", ONE), pools={"b": pool(ONE, "b", idle=30)}),
        [do.RemovePool("b")],
    ),
    "pools of another size are replaced one at a time": (
        roster(
            TWO,
            worker("decode-0", TWO),
            worker("decode-1", TWO, node="b"),
            to=version(decode=2, transfer={"pool_size": "1GiB"}),
        ),
        [do.RemovePool("a")],
    ),
}


@pytest.mark.parametrize(("observed", "actions"), CASES.values(), ids=CASES)
def test_next_actions(observed, actions):
    assert reconcile(observed) == actions


def test_a_worker_of_an_overtaken_update_stays_while_a_config_that_wants_it_is_checked():
    observed = roster(ONE, worker("decode-0", ONE), worker("decode-1", NEW), to=NEW)
    observed.update.checked, observed.update.busy = False, True
    assert reconcile(observed) == []


def test_room_is_taken_first_from_a_model_that_no_proxy_uses():
    served, overtaken, goal = version(), version(model="second"), version(model="third")
    workers = worker("decode-0", served), worker("decode-1", overtaken), worker("decode-2", goal, "placing", age=6)
    made = roster(served, *workers, to=goal, proxies=[report(served)])
    assert [victim.member.id for victim in reconciler._victims(made, goal, workers[2], fits=True)] == ["decode-1"]
