"""The proxies of a model that is on its way out keep a worker."""

from dataclasses import replace

import pytest
from msgspec import structs

from ray_epd.actors.control import events as e
from ray_epd.actors.control import rollout, summary
from ray_epd.actors.control.spec import Weights
from ray_epd.actors.control.transitions import pins
from ray_epd.actors.weights.model_files import ModelFiles
from ray_epd.actors.worker.spec import Configured
from ray_epd.configs.errors import DeploymentError
from ray_epd.connectors import messages as m
from tests.unit.actors.control.states import after, at_rest, decided, fleet, report, version, worker

OLD, NEW = version(), version(model="new")
BOTH = [report(OLD), report(NEW)]


def workers(state):
    return [(w.member.model, w.member.state) for w in state.workers.values()]


def crashed_after_the_switch():
    state = fleet(OLD, worker("decode-0", OLD), worker("decode-1", NEW), to=NEW, proxies=BOTH)
    return after(state, e.WorkerDied("decode-1", "its engine crashed"))


def test_a_failed_version_gets_a_worker_for_as_long_as_its_proxies_serve():
    state = crashed_after_the_switch()
    assert state.status.rollout.phase == "undoing"
    assert NEW.model in summary.members(state).models  # also before the reconciler has run
    state = at_rest(state)
    assert workers(state) == [(OLD.model, "ready"), (NEW.model, "placing")]
    assert NEW.model in summary.members(state).models
    state = at_rest(after(state, e.ForgetProxy(report(NEW).id)))
    assert workers(state) == [(OLD.model, "ready")]
    assert (state.status.rollout, state.spec.abandoned) == (None, ())


def test_so_does_the_old_version_during_a_rollout():
    state = fleet(OLD, worker("decode-1", NEW, "loading"), to=NEW, proxies=[report(OLD)])
    assert decided(state) == [e.StartWorker("decode", stopgap_for=OLD.model)]


def test_requests_stop_waiting_for_a_stopgap_that_finds_no_room():
    state = after(at_rest(crashed_after_the_switch()), e.Ticked(6))
    assert summary.members(at_rest(state)).models == (OLD.model,)


def test_a_stopgap_that_does_not_start_is_tried_again_and_awaited_four_times():
    state = at_rest(crashed_after_the_switch())
    for pause_s in (1, 2, 4, 8):
        assert workers(state)[-1] == (NEW.model, "placing") and NEW.model in summary.members(state).models
        state = at_rest(after(state, e.StartFailed([*state.workers][-1], "out of memory")))
        assert workers(state)[-1] == (NEW.model, "failed")
        state = at_rest(after(state, e.Ticked(pause_s)))
    assert summary.members(state).models == (OLD.model,) and not state.status.failed_starts


def test_a_stopgap_leaves_the_devices_to_the_goal():
    waiting = worker("decode-1", NEW, "placing", age=6)
    state = fleet(OLD, waiting, worker("decode-0", OLD, "placing"), to=NEW, proxies=[report(OLD)])
    assert workers(at_rest(state)) == [(NEW.model, "placing")]


def test_the_stopgaps_of_two_models_do_not_keep_a_third_from_taking_over():
    third = version(model="third", decode=2)
    held = worker("decode-0", OLD), worker("decode-1", NEW), worker("decode-2", third)
    state = fleet(OLD, *held, worker("decode-3", third, "placing", age=9), to=third, proxies=BOTH)
    assert rollout.verdict(state, report(third, "built")) == m.Admitted()


def test_the_goal_asks_for_a_device_first():
    state = after(fleet(OLD, worker("decode-1", NEW), to=NEW, proxies=[report(NEW)]), e.WorkerDied("decode-1", "crash"))
    assert workers(at_rest(state)) == [(OLD.model, "placing")]


def test_a_stopgap_has_the_version_of_the_proxies_and_not_a_later_one_that_failed():
    state = crashed_after_the_switch()
    state = state.with_spec(abandoned=(*state.spec.abandoned, version(model="new", engine={"max_num_seqs": 1})))
    assert [*at_rest(state).workers.values()][-1].member.settings == NEW.settings["decode"]


SAMPLED = ModelFiles("weights", written="monday", is_sampled=True)


@pytest.mark.parametrize(
    ("files", "node"),
    [(ModelFiles("other"), "a"), *((replace(SAMPLED, written="tuesday"), node) for node in "ab")],
    ids=["other weights", "written to", "another node's copy, which may have been"],
)
def test_a_stopgap_must_find_the_weights_of_its_version(files, node):
    def check(files, node):
        pinned = structs.replace(OLD, dtype="half", weights=Weights(name="old", files=SAMPLED, written={"a": "monday"}))
        return pins.check_stopgap(pinned, e.ConfigResolved(Configured("half", b"", None, files), node, False))

    assert check(SAMPLED, node) == "old"
    with pytest.raises(DeploymentError, match="might not load 'old'"):
        check(files, node)
