"""The real fleet under seeded updates, resizes and faults, on small models of Ray and Serve, while requests flow."""

import asyncio

import pytest

from ray_epd.actors.control import events as e
from ray_epd.actors.control import reconciler, rollout, serve_sync, state, stopgaps
from ray_epd.actors.control.state import State
from ray_epd.actors.control.supervisor import liveness
from ray_epd.actors.control.supervisor.watching import Watcher
from ray_epd.actors.control.transitions import replicas
from ray_epd.actors.fleet.deployment import Fleet
from ray_epd.app.proxy.routing.membership import Membership
from ray_epd.configs import digests
from ray_epd.connectors.rpc.wire import dial
from tests.simulation.cluster import simulate
from tests.simulation.operations import CHANGES, FAULTS, Operations

SCHEDULES = 10  # for each seed
COURSES = (
    *("ended ready", "ended degraded", "made room", "overtaken", "too small", "relabelled", "unwanted"),
    *("answered", "transferred", "reused", "loaded a prefix", "prefetched"),
    *("adopted", "autoscaled", "canary passed"),
)


def run(seeds, settings=(), gangs=False, **given):
    def life(cluster):
        vars(cluster).update(settings)
        doubles.undo()  # or it would keep every earlier cluster alive
        return Operations(cluster, doubles, gangs).run(SCHEDULES, **given)

    with pytest.MonkeyPatch.context() as patch, pytest.MonkeyPatch.context() as doubles:
        # An idle second costs nearly as much as a busy one. A broken link still wakes a watcher at once.
        patch.setattr(reconciler, "_IDLE_POOL_S", 2)
        patch.setattr(liveness, "_PERIOD_S", 5)
        patch.setattr(replicas, "_AUTOSCALE_PAUSE_S", 5)
        return simulate(seeds, life)


@pytest.mark.parametrize(
    "seeds",
    [range(20), pytest.param(range(20, 1020), marks=[pytest.mark.full, pytest.mark.timeout(3600)])],
    ids=str,
)
def test_each_schedule_ends_as_wanted_and_loses_nothing(seeds):
    seen = run(seeds)
    assert not {*CHANGES, *FAULTS, *COURSES} - seen.keys()


@pytest.mark.parametrize(
    "seeds",
    [range(8), pytest.param(range(8, 208), marks=[pytest.mark.full, pytest.mark.timeout(3600)])],
    ids=str,
)
def test_no_schedule_leaves_half_a_gang(seeds):
    seen = run(seeds, gangs=True)
    courses = "a gang on several nodes", "gangs competed", "independent ranks", "hung in a collective", "made room"
    assert all(seen[course] for course in ("gangs", "worker death", "hang", "drain", "resize", *courses)), seen


def taking_a_closed_link_for_death(patch):
    patch.setattr(liveness, "_TRIES", 1)


def watching_links_that_a_stall_breaks(patch):
    taking_a_closed_link_for_death(patch)
    patch.setattr(liveness, "dial", lambda address, watched: dial(address))


def restarting_every_role(patch):
    def outdated(worker, goal):
        return versions.setdefault(worker.member.id, goal.id) != goal.id

    versions = {}
    for module in (reconciler, rollout, state):
        patch.setattr(module, "outdated", outdated)


def without_draining(patch):
    async def drain(self, worker):
        self._writer.send(e.Drained(worker))

    patch.setattr(Watcher, "drain", drain)


def keeping_idle_connectors(patch):
    def keep_pools(now, goal, keep_pools=reconciler._keep_pools):
        return (decision for decision in keep_pools(now, goal) if not isinstance(decision, e.RemovePool))

    patch.setattr(reconciler, "_keep_pools", keep_pools)


def without_a_fleet_that_stands_by(patch):
    patch.setattr(Fleet, "_stand_by", lambda _: asyncio.Event().wait())


def using_workers_of_any_model(patch):
    patch.setattr(Membership, "usable", property(lambda self: self.members.workers))


def with_media_keys_of_no_model(patch):
    patch.setattr(Operations, "media_key", staticmethod(lambda _, item: item))


def with_prefix_keys_of_no_model(patch):
    patch.setattr(digests, "kv_values", lambda *_: "")


def dismissing_what_old_proxies_need(patch):
    patch.setattr(State, "serving_proxies", property(lambda self: []))
    patch.setattr(rollout, "_is_done", lambda now, _, version: now.workers_ready(version))


def without_stopgaps(patch):
    patch.setattr(stopgaps, "leaving_versions", lambda _: [])
    patch.setattr(stopgaps, "can_be_served", lambda now, version: bool(now.generators(version.model)))


def overwriting_a_serve_deploy(patch):
    patch.setattr(serve_sync, "has_unseen_deploy", lambda _: False)


DEATHS_IN_A_CHANGE_OF_MODEL = ["model", *["worker death"] * 3]
SABOTAGES = [
    (taking_a_closed_link_for_death, ["reset"], "a healthy actor was killed"),
    (watching_links_that_a_stall_breaks, ["stall"], "a healthy actor was killed"),
    (restarting_every_role, ["in place"], "a healthy actor was killed"),
    (without_draining, ["all roles", "all roles"], "before it had drained"),
    (keeping_idle_connectors, ["drain"], "left behind"),
    (without_a_fleet_that_stands_by, ["fleet fails"], "does not end|is not in force"),
    (using_workers_of_any_model, ["model"], "a wrong token|unfit workers"),
    (with_media_keys_of_no_model, ["model"], "a wrong token"),
    (with_prefix_keys_of_no_model, ["model"], "a wrong token"),
    (dismissing_what_old_proxies_need, ["model"], "a request failed"),
    (without_stopgaps, DEATHS_IN_A_CHANGE_OF_MODEL, "a request failed"),
    (overwriting_a_serve_deploy, ["api", "api"], "is not in force|no fleet has heard"),
]


@pytest.mark.parametrize(("sabotage", "steps", "complaint"), SABOTAGES, ids=[row[0].__name__ for row in SABOTAGES])
def test_the_simulation_notices_a_fleet_that_is_sabotaged(sabotage, steps, complaint, monkeypatch):
    sabotage(monkeypatch)
    with pytest.raises(AssertionError, match=complaint):
        run(range(40), {"share_prefixes": True, "pool_bytes": 4096}, steps=steps, spare=6)


def test_the_simulation_notices_a_fleet_that_watches_only_rank_0_of_a_gang(monkeypatch):
    async def death(self, worker, rank, member, death=Watcher._death):
        return await (asyncio.Event().wait() if rank else death(self, worker, rank, member))

    monkeypatch.setattr(Watcher, "_death", death)
    with pytest.raises(AssertionError, match="a dead or hung actor is listed"):
        run(range(40), gangs=True, steps=["worker death"], spare=6)


def test_no_request_fails_when_a_model_loses_its_last_worker_during_a_change_of_model():
    seen = run(range(1, 4), steps=DEATHS_IN_A_CHANGE_OF_MODEL, spare=6)
    seen += run([7], steps=["model", "dies loading", "worker death", "worker death"], spare=6)
    assert seen["answered"] and not seen["failed"]
