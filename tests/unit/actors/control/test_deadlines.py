"""Every wait of the control plane ends: a start, a drain, an update, and the undoing of one."""

import pytest

from ray_epd.actors.control import events as e
from ray_epd.actors.control import summary
from ray_epd.actors.control.store import decode, encode
from tests.unit.actors.control.states import ADDRESS, after, at_rest, decided, fleet, report, version, worker

ONE, TWO, NEW_API = version(), version(decode=2), version(api={"response_role": "other"})


def later(state, seconds, *events):
    """The proxies go on reporting meanwhile."""
    reports = [e.ProxyHeard(proxy.report) for proxy in state.status.proxies.values()]
    return at_rest(after(at_rest(state), e.Ticked(seconds), *reports, *events))


def test_a_start_gives_up_waiting_for_devices_even_while_others_keep_leaving():
    leaving = worker("decode-2", TWO, "draining")
    state = fleet(TWO, worker("decode-0", TWO), worker("decode-1", TWO, "placing", age=3621), leaving)
    (decision,) = decided(state)
    assert isinstance(decision, e.GiveUp) and "the cluster is too small" in decision.reason


def test_in_a_rollout_it_may_wait_for_as_long_as_the_rollout_makes_progress():
    tuned = version(decode=2, engine={"max_num_seqs": 8})
    workers = (
        worker("decode-0", TWO, "draining"),
        worker("decode-1", tuned),
        worker("decode-2", tuned, "placing", age=9000),
    )
    assert decided(fleet(TWO, *workers, to=tuned)) == []


def test_a_worker_that_fails_again_and_again_does_not_renew_an_updates_deadline():
    state, failures = at_rest(fleet(ONE, to=NEW_API, proxies=[report(ONE)])), 0
    while state.update:
        (starting,) = state.workers
        state, failures = (
            later(after(state, e.StepDone(starting), e.StartFailed(starting, "bad luck")), 60),
            failures + 1,
        )
        assert failures < 100
    assert "stopped making progress: 0 of 1 workers are ready; bad luck" in state.log.outcome.error


def test_progress_renews_it():
    tuned = version(engine={"max_num_seqs": 8}, start_timeout_s=2000)
    state = fleet(ONE, worker("decode-0", ONE), worker("decode-1", tuned, "loading"), to=tuned)
    for _ in range(3):
        state = later(state, 1900, e.StepDone("decode-1"))
    assert state.workers["decode-1"].ready and state.update.phase == "switching"


def test_undoing_an_update_has_a_deadline_too():
    state = fleet(ONE, worker("decode-0", ONE), to=NEW_API, proxies=[report(NEW_API), report(ONE)])
    state = later(after(state, e.EndUpdate("it broke")), 4600)
    assert state.status.rollout.phase == "undoing" and summary.health(state)[0] == "updating"
    state = later(state, 100)
    assert state.status.rollout is None and summary.health(state)[0] == "degraded"
    assert "Update 2 could not be undone" in summary.health(state)[1]
    assert summary.health(at_rest(after(state, e.ForgetProxy(report(NEW_API).id))))[0] == "ready"


def test_a_new_fleet_does_not_restart_the_clock_of_a_drain():
    state = later(fleet(ONE, worker("decode-0", ONE), worker("decode-1", ONE)), 299)
    assert state.workers["decode-1"].member.state == "draining"
    assert "decode-1" not in later(after(decode(encode(ADDRESS, state)), e.TookOver()), 1).workers


@pytest.mark.parametrize(("seconds", "fate"), [(9, "ready"), (10, "draining"), (24, "draining"), (25, None)])
def test_a_worker_leaves_before_its_node_does_even_without_a_replacement(seconds, fate):
    state = later(fleet(TWO, worker("decode-0", TWO), worker("decode-1", TWO, node="b"), draining={"a": 30}), seconds)
    assert (tracked.member.state if (tracked := state.workers.get("decode-0")) else None) == fate


def test_the_last_worker_serves_for_as_long_as_its_node_does():
    assert later(fleet(ONE, worker("decode-0", ONE), draining={"a": 30}), 29).workers["decode-0"].ready
