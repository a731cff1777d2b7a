import pytest
from msgspec.structs import replace

from ray_epd.actors.control import events as e
from ray_epd.actors.control import rollout, serve_sync, summary
from ray_epd.actors.control.status import ServeStatus
from ray_epd.configs import digests
from ray_epd.connectors import messages as m
from tests.unit.actors.control.states import after, fleet, report, version, worker

OLD, TUNED, NEW = version(), version(engine={"max_num_seqs": 8}), version(model="new")
OVERTAKEN = version(model="new", limits={"requests": 1})
OLD_WORKER, NEW_WORKER, LOADING = worker("decode-0", OLD), worker("decode-1", NEW), worker("decode-1", NEW, "loading")
NO_ROOM = worker("decode-0", OLD, "placing", age=6)

ACTIONS = {
    "an update ends when its workers are there": (fleet(OLD, worker("decode-1", TUNED), to=TUNED), [e.EndUpdate()]),
    "it waits for old workers": (fleet(OLD, OLD_WORKER, worker("decode-1", TUNED), to=TUNED), []),
    "it waits for new proxies": (fleet(OLD, NEW_WORKER, to=NEW), []),
    "it waits for old proxies": (fleet(OLD, NEW_WORKER, to=NEW, proxies=[report(OLD), report(NEW)]), []),
    "it ends when only new proxies serve": (fleet(OLD, NEW_WORKER, to=NEW, proxies=[report(NEW)]), [e.EndUpdate()]),
    "but not before its own fleet runs": (
        fleet(OLD, NEW_WORKER, to=NEW, proxies=[report(NEW)], serve=ServeStatus(has_its_fleet=False)),
        [],
    ),
    "a new proxy's failure ends it": (
        fleet(OLD, OLD_WORKER, to=NEW, proxies=[report(NEW, "failed", "no template")]),
        [e.EndUpdate("the proxy did not start: no template")],
    ),
}
VERDICTS = {
    "a replacement of a proxy serves at once": (fleet(OLD, OLD_WORKER), OLD, m.Admitted()),
    "a proxy of an unknown config waits": (fleet(OLD, OLD_WORKER), NEW, None),
    "a new proxy waits for its workers": (fleet(OLD, OLD_WORKER, LOADING, to=NEW), NEW, None),
    "so does one of an overtaken update": (fleet(OLD, OLD_WORKER, LOADING, to=NEW), OVERTAKEN, None),
    "a proxy that undoes an overtaken update takes the later one's workers": (
        fleet(OLD, NEW_WORKER, worker("decode-2", TUNED), to=TUNED, proxies=[report(NEW)]),
        OLD,
        m.Admitted(),
    ),
    "a new proxy serves when its workers do": (fleet(OLD, OLD_WORKER, NEW_WORKER, to=NEW), NEW, m.Admitted()),
}


@pytest.mark.parametrize(("observed", "actions"), ACTIONS.values(), ids=ACTIONS)
def test_course_of_an_update(observed, actions):
    assert [decision for decision in rollout.decisions(observed) if not isinstance(decision, e.NoteProgress)] == actions


@pytest.mark.parametrize(("observed", "its_version", "verdict"), VERDICTS.values(), ids=VERDICTS)
def test_verdict_on_a_proxy(observed, its_version, verdict):
    assert rollout.verdict(observed, report(its_version, "built")) == verdict


def test_a_failed_serve_deploy_refuses_its_proxies_and_shows_as_degraded():
    observed = after(fleet(OLD, OLD_WORKER, proxies=[report(OLD)]), e.Deployed("monday", NEW))
    assert observed.update.phase == "checking"
    observed = after(observed, e.CheckFailed(2, "no such model"))
    assert "no such model" in rollout.verdict(observed, report(NEW, "built")).reason
    assert summary.health(observed)[0] == "degraded"


def test_a_trouble_of_several_roles_is_told_once():
    observed = fleet(OLD, OLD_WORKER, troubles=dict.fromkeys(("encoder", "prefill"), "the cluster is too small"))
    assert summary.health(observed) == ("degraded", "the cluster is too small")


def in_serve(args, deploy="monday"):
    return e.ServeSeen(ServeStatus(deploy=deploy, entry=digests.digest({"args": args})))


def test_a_write_to_serve_that_was_lost_is_made_again_but_never_over_a_deploy():
    observed = fleet(replace(OLD, entry={"args": "applied"}), OLD_WORKER).with_spec(deploy="monday")
    assert serve_sync.entry_to_write(after(observed, in_serve("applied"))) is None
    assert serve_sync.entry_to_write(after(observed, in_serve("before"))) == {"args": "applied"}
    assert serve_sync.entry_to_write(after(observed, in_serve("before", "tuesday"))) is None


def test_deploying_the_config_that_serve_has_takes_the_place_of_an_apply_under_way():
    observed = fleet(OLD, OLD_WORKER, to=TUNED).with_spec(deploy="monday")
    assert after(observed, e.Deployed("monday", OLD)) is observed
    assert after(observed, e.Deployed("tuesday", OLD)).target.id == OLD.id


@pytest.mark.parametrize(
    ("workers", "proxies", "is_listed"),
    [
        ([NO_ROOM], [OLD], True),
        ([OLD_WORKER], [OLD, NEW], True),
        ([], [OLD, NEW], True),
        ([NO_ROOM], [OLD, NEW], False),
    ],
)
def test_requests_wait_for_an_old_model_unless_it_can_get_no_worker_and_new_proxies_serve(workers, proxies, is_listed):
    observed = fleet(OLD, NEW_WORKER, *workers, to=NEW, proxies=map(report, proxies))
    assert (OLD.model in summary.members(observed).models) == is_listed


def test_a_proxy_that_an_earlier_fleet_admitted_makes_serve_go_back():
    old, failed = replace(OLD, entry={"args": "good"}), version(api={"response_role": "other"})
    made = after(fleet(old, OLD_WORKER), e.Deployed("monday", failed), in_serve("bad"), e.CheckFailed(2, "refused"))
    assert serve_sync.entry_to_write(made) is None
    made = after(made, e.ProxyHeard(late := report(failed), rollout.verdict(made, late)))
    assert made.serving_proxies == [late] and serve_sync.entry_to_write(made) == old.entry
