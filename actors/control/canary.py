"""Judges a rollout's new workers by real traffic. Pure.

The first new worker of each changed role is a *canary*. While it is tested, the proxies send it its share of the
requests, and the rest of the role stays as it is. It passes when it has served enough requests, when its role gets
none, or after `canary_timeout_s`.

Until the end of the rollout, the new workers' errors, recomputes and crashes are compared with the old workers'.
"""

from collections.abc import Iterator
from math import inf, sqrt

from ray_epd.actors.control import events as e
from ray_epd.actors.control.spec import Version
from ray_epd.actors.control.state import State, outdated
from ray_epd.actors.control.status import TrackedWorker
from ray_epd.configs.schema import ROLES, Role
from ray_epd.connectors import messages as m

CANARY_REQUESTS = 100  # a crash in one request of 20 escapes so many with a chance of 0.6%
_QUIET_S = 10.0  # after this long without a request, there is no traffic to judge by
_HARMLESS_RATE = 0.01  # of errors or recomputes, which never counts against the new workers
_TOLERANCE = 1.5  # the new workers' rate is worse if it is clearly over this many times the old workers'
_FEWEST_OLD_REQUESTS = 100  # old workers count as having served so many, so that one early crash excuses little


def kind(role: Role, settings: str, weights: str) -> str:
    """The key under which the requests of alike workers are added up."""
    return f"{role} {settings} {weights}"


def kind_in(version: Version, role: Role) -> str:
    return kind(role, version.settings[role], version.weights_name)


def changed_roles(state: State) -> list[Role]:
    """The roles whose workers the update replaces."""
    target, current = state.target, state.current
    if target is None or current is None or state.goal is not target:
        return []
    return [role for role in ROLES if target.replicas[role] and kind_in(target, role) != kind_in(current, role)]


def undecided_roles(state: State) -> list[Role]:
    """The changed roles whose canary must pass before more than their first worker is replaced.

    There are none without traffic, nor while no proxy could send requests to the new workers.
    """
    update, target = state.update, state.target
    if update is None or target is None or not target.config.canary_timeout_s or _is_quiet(state):
        return []
    if all(proxy.model != target.model for proxy in state.serving_proxies):
        return []
    return [role for role in changed_roles(state) if role not in update.passed]


def decisions(state: State) -> Iterator[e.RolloutDecision]:
    update, target = state.update, state.target
    if update is None or target is None:
        return
    if complaint := next(_complaints(state), None):
        yield e.EndUpdate(complaint)
        return
    ready = {w.member.role for w in state.workers.values() if w.ready and not outdated(w, target)}
    yield from (e.BeginCanary(role) for role in undecided_roles(state) if role in ready and role not in update.canaries)
    for role, began in update.canaries.items():
        requests, is_idle = served(state, role), _is_idle(state, target, role)
        role_is_idle = is_idle and state.current and _is_idle(state, state.current, role)
        if requests >= CANARY_REQUESTS:
            yield e.PassCanary(role, f"{requests} requests")
        elif _is_quiet(state) or (state.now >= began + _QUIET_S and role_is_idle):
            yield e.PassCanary(role, f"{requests} requests, as no more came")
        # A canary that has requests and has finished none may hang on them.
        elif state.now >= began + target.config.canary_timeout_s and (requests or is_idle):
            yield e.PassCanary(role, f"{requests} requests, at the end of `canary_timeout_s`")


def crash_complaint(state: State, dead: TrackedWorker) -> str | None:
    """Gives the figures, if with this death the new workers have crashed more often per request than the old ones.

    Unlike with errors, one crash can be enough, since each costs a worker's start. A worker that has gone with a node
    that Ray was draining says nothing about its version.
    """
    role = dead.member.role
    if role not in changed_roles(state) or not state.is_new(dead.member) or state.loses_a_node(dead):
        return None
    assert state.target is not None and state.current is not None
    new, old = _tally(state, state.target, role), _tally(state, state.current, role)
    if new.crashes / max(new.requests, 1) <= old.crashes / max(old.requests, _FEWEST_OLD_REQUESTS):
        return None
    return _compared(role, "crashes", new, old)


def unproven(state: State) -> list[str]:
    """The ready workers that do not have the last good version, during an update and while it is undone."""
    if state.status.rollout is None or (current := state.current) is None:
        return []
    return [member.id for w in state.workers.values() if w.ready and outdated(w, current) for member in w.members]


def served(state: State, role: Role) -> int:
    """How many requests the update's workers of this role have had."""
    return _tally(state, state.target, role).requests if state.target else 0


def _complaints(state: State) -> Iterator[str]:
    """Yields what the new workers do more often than the old ones, by more than three standard deviations."""
    for role in changed_roles(state):
        assert state.target is not None and state.current is not None
        new, old = _tally(state, state.target, role), _tally(state, state.current, role)
        for name in ("errors", "recomputes"):
            expected = new.requests * max(_HARMLESS_RATE, _TOLERANCE * getattr(old, name) / max(old.requests, 1))
            if getattr(new, name) > expected + 3 * sqrt(expected) + 2:
                yield _compared(role, name, new, old)


def _compared(role: Role, name: str, new: m.Tally, old: m.Tally) -> str:
    theirs = f"the old ones had {getattr(old, name)} in {old.requests}"
    return f"{name} of the new {role} workers: {getattr(new, name)} in {new.requests} requests, where {theirs}"


def _tally(state: State, version: Version, role: Role) -> m.Tally:
    return state.status.tallies.get(kind_in(version, role), m.Tally())


def _is_quiet(state: State) -> bool:
    return state.now >= state.status.traffic_at + _QUIET_S


def _is_idle(state: State, version: Version, role: Role) -> bool:
    """Whether this version's workers of the role have had no request for a while."""
    return state.now >= state.status.busy_at.get(kind_in(version, role), -inf) + _QUIET_S
