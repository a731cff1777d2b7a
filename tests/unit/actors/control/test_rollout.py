import pytest

from ray_epd.actors.control import actions as do
from ray_epd.actors.control import changes, rollout, summary
from ray_epd.connectors import messages as m
from tests.unit.actors.control.rosters import report, roster, version, worker

OLD, TUNED, NEW = version(), version(engine={"max_num_seqs": 8}), version(model="new")
OVERTAKEN = version(model="new", limits={"requests": 1})
OLD_WORKER, NEW_WORKER, LOADING = worker("decode-0", OLD), worker("decode-1", NEW), worker("decode-1", NEW, "loading")

ACTIONS = {
    "an update ends when its workers are there": (roster(OLD, worker("decode-1", TUNED), to=TUNED), [do.EndUpdate()]),
    "it waits for old workers": (roster(OLD, OLD_WORKER, worker("decode-1", TUNED), to=TUNED), []),
    "it waits for new proxies": (roster(OLD, NEW_WORKER, to=NEW), []),
    "it waits for old proxies": (roster(OLD, NEW_WORKER, to=NEW, proxies=[report(OLD), report(NEW)]), []),
    "it ends when only new proxies serve": (roster(OLD, NEW_WORKER, to=NEW, proxies=[report(NEW)]), [do.EndUpdate()]),
    "a new proxy's failure ends it": (
        roster(OLD, OLD_WORKER, to=NEW, proxies=[report(NEW, "failed", "no template")]),
        [do.EndUpdate("the proxy did not start: no template")],
    ),
}
VERDICTS = {
    "a replacement of a proxy serves at once": (roster(OLD, OLD_WORKER), OLD, m.Admitted()),
    "a proxy of an unknown config waits": (roster(OLD, OLD_WORKER), NEW, None),
    "a new proxy waits for its workers": (roster(OLD, OLD_WORKER, LOADING, to=NEW), NEW, None),
    "so does one of an overtaken update": (roster(OLD, OLD_WORKER, LOADING, to=NEW), OVERTAKEN, None),
    "a proxy that undoes an overtaken update takes the later one's workers": (
        roster(OLD, NEW_WORKER, worker("decode-2", TUNED), to=TUNED, proxies=[report(NEW)]),
        OLD,
        m.Admitted(),
    ),
    "a new proxy serves when its workers do": (roster(OLD, OLD_WORKER, NEW_WORKER, to=NEW), NEW, m.Admitted()),
}


@pytest.mark.parametrize(("observed", "actions"), ACTIONS.values(), ids=ACTIONS)
def test_course_of_an_update(observed, actions):
    assert list(rollout.actions(observed)) == actions


@pytest.mark.parametrize(("observed", "its_version", "verdict"), VERDICTS.values(), ids=VERDICTS)
def test_verdict_on_a_proxy(observed, its_version, verdict):
    assert rollout.verdict(observed, report(its_version, "built")) == verdict


def test_a_failed_serve_deploy_refuses_its_proxies_and_shows_as_degraded():
    observed = roster(OLD, OLD_WORKER, proxies=[report(OLD)])
    changes.deployed(observed, NEW)
    assert list(rollout.actions(observed)) == [do.CheckUpdate()]
    changes.end_update(observed, "no such model")
    assert "no such model" in rollout.verdict(observed, report(NEW, "built")).reason
    assert summary.health(observed)[0] == "degraded"


def test_a_trouble_of_several_roles_is_told_once():
    observed = roster(OLD, OLD_WORKER, troubles=dict.fromkeys(("encoder", "prefill"), "the cluster is too small"))
    assert summary.health(observed) == ("degraded", "the cluster is too small")


def test_a_version_that_an_earlier_fleet_did_not_get_to_declare_is_declared_and_not_undone():
    applied = version(limits={"requests": 1})
    applied.entry = {"args": {}}
    observed = roster(applied, OLD_WORKER, declared_before=frozenset({OLD.id}))
    changes.deployed(observed, OLD)
    assert list(rollout.actions(observed)) == [do.Declare(applied)]


@pytest.mark.parametrize(
    ("workers", "proxies", "is_listed"),
    [([], [OLD], True), ([OLD_WORKER], [OLD, NEW], True), ([], [OLD, NEW], False)],
)
def test_requests_wait_for_an_old_model_only_until_it_has_no_worker_and_new_proxies_serve(workers, proxies, is_listed):
    observed = roster(OLD, NEW_WORKER, *workers, to=NEW, proxies=map(report, proxies))
    assert (OLD.model in summary.members(observed).models) == is_listed


def test_a_proxy_that_an_earlier_fleet_admitted_makes_serve_go_back():
    old, failed = version(), version(api={"response_role": "other"})
    outcome = m.UpdateStatus(id=1, state="failed", error="refused")
    made = roster(old, worker("decode-0", old), declared=failed.id, serve_has_failed=True, outcome=outcome)
    old.entry, late = {"args": {}}, report(failed)
    assert not list(rollout.actions(made))
    changes.hear_proxy(made, late, rollout.verdict(made, late))
    assert made.serving_proxies == [late] and list(rollout.actions(made)) == [do.Declare(old)]
