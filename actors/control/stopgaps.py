"""Keeps a worker for the proxies that cannot use the goal's workers. Pure.

After a change of model or release, the proxies of the version that is on its way out serve until new ones have taken
over, and then finish their requests. That is the old version during a rollout, and the failed one while a rollout is
undone. If its last prefill or decode worker dies meanwhile, one *stopgap* is started with that version's config, and
the requests wait for it. A stopgap takes only devices that the goal's workers are not waiting for.
"""

from collections.abc import Iterator

from ray_epd.actors.control import events as e
from ray_epd.actors.control.spec import Version
from ray_epd.actors.control.state import State, outdated
from ray_epd.actors.control.status import TrackedWorker

_TRIES = 4  # requests stop waiting after so many failed starts in a row


def leaving_versions(state: State) -> list[Version]:
    """A version for each model that has serving proxies and is not the goal's."""
    if (goal := state.goal) is None or state.current is None:
        return []
    models = {proxy.model for proxy in state.serving_proxies} - {goal.model}
    # Of one model's versions, the last counts. One whose proxies serve has had workers, so it is known to start.
    proven = {proxy.version for proxy in state.serving_proxies}
    known = sorted((*state.spec.abandoned, state.current), key=lambda version: version.id in proven)
    return list({version.model: version for version in known if version.model in models}.values())


def starts(state: State) -> Iterator[e.StartWorker]:
    for version in leaving_versions(state):
        if _needs_one(state, version) and not _stopgap(state, version) and not waiting_for_goal(state):
            yield e.StartWorker("decode", stopgap_for=version.model)


def version_of(state: State, worker: TrackedWorker) -> Version | None:
    """The version of a worker that is starting as a stopgap, or has failed to. None for any other worker."""
    if worker.waits_for_room and waiting_for_goal(state):
        return None
    return next((v for v in leaving_versions(state) if _needs_one(state, v) and _stopgap(state, v) is worker), None)


def can_be_served(state: State, version: Version) -> bool:
    """Whether a leaving version has a worker that generates, or may soon have one."""
    if state.generators(version.model):
        return True
    needing_room = [stopgap] if (stopgap := _stopgap(state, version)) else waiting_for_goal(state)
    return state.status.failed_stopgaps < _TRIES and not any(w.finds_no_room(state.now) for w in needing_room)


def _needs_one(state: State, version: Version) -> bool:
    return all(map(state.loses_a_node, state.generators(version.model)))


def _stopgap(state: State, version: Version) -> TrackedWorker | None:
    for worker in state.workers.values():
        member = worker.member
        is_usable = member.role != "encoder" and not worker.gone and not state.loses_a_node(worker)
        if is_usable and member.state not in ("ready", "draining") and not outdated(worker, version):
            return worker
    return None


def waiting_for_goal(state: State) -> list[TrackedWorker]:
    """The goal's workers that have no devices yet."""
    goal = state.goal
    return [w for w in state.workers.values() if goal and w.waits_for_room and not outdated(w, goal)]
