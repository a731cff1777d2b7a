"""Summarises the state for the proxies, which route by it and show it to the operator. Pure."""

import json

from ray_epd.actors.control import canary, rollout, stopgaps
from ray_epd.actors.control.spec import Version
from ray_epd.actors.control.state import State, outdated
from ray_epd.configs.schema import ROLES, Config
from ray_epd.connectors import messages as m
from ray_epd.connectors.messages.fleet import FleetState


def members(state: State, *, keyed_environment: str | None = None) -> m.Members:
    """`keyed_environment` is the fleet's own `Version.environment`, if that has an API key."""
    goal, status, log = state.goal, state.status, state.log
    fleet_state, error = health(state)
    apis: dict[str, tuple[str, ...]] = {}
    for version in (version for version in state.versions if version.front_end):
        apis[version.api] = (*apis.get(version.api, ()), *version.settings.values())
    workers = [w for w in state.workers.values() if not w.gone]
    # If an update adds the API key, the old proxies keep serving without it until the update ends.
    is_guarded = bool(state.versions) and all(version.environment == keyed_environment for version in state.versions)
    return m.Members(
        workers=tuple(member for w in workers for member in w.members),
        connectors=tuple(pool.info for pool in status.pools.values() if pool.info and not pool.gone),
        started=state.current is not None,
        wanted=dict(goal.replicas) if goal else {},
        workers_per_replica={role: goal.config.parallel_size(role, "data") for role in ROLES} if goal else {},
        relabels=goal is not None and goal.relabels,
        guarded=is_guarded and not (state.current and (state.update or status.left_with_serve)),
        state=fleet_state,
        error=error,
        events=log.events,
        event_counts=log.event_counts,
        departed=log.departed,
        update=_update(state),
        outdated=tuple(member.id for w in workers if goal and outdated(w, goal) for member in w.members),
        models=tuple(version.model for version in _awaited(state)),
        weights=goal.weights_name if goal else "",
        leaving_weights=tuple(v.weights_name for v in _awaited(state) if goal and v.model != goal.model),
        apis=apis,
        live=_live(goal.config) if goal else None,
        adapters=tuple(state.spec.adapters.values()),
        history=log.history,
        start_seconds=max(status.start_seconds.values(), default=0.0),
        unproven=tuple(canary.unproven(state)),
        canary_roles=tuple(state.update.canaries) if state.update else (),
        versions=log.versions,
    )


def health(state: State) -> tuple[FleetState, str | None]:
    """The fleet's state, and what is wrong. The error of a failed update stays until the next update."""
    status, outcome = state.status, state.log.outcome
    failure = outcome.error if outcome and not state.update else None
    if (goal := state.goal) is None or state.current is None:
        return ("failed", failure) if failure else ("starting", None)
    problems = list(dict.fromkeys(status.troubles.values()))  # several roles may have the same
    if status.ray_is_silent:
        problems.append("Ray's head node does not answer, so no worker is started or stopped for now")
    if status.left_with_serve:
        problems.append("Serve still has the config that failed; deploy a corrected one, or run `epd rollback`")
    if status.serve.failed == "build":
        problems.append(f"Serve has refused the last config, and the one before goes on serving: {status.serve.error}")
    elif status.serve.failed == "fleet":
        problems.append(f"Serve has given up starting the control plane, so deploy again: {status.serve.error}")
    error = "; ".join([f"the last update failed: {failure}"] * bool(failure) + problems) or None
    # While an update is undone, its proxies may still serve, with its workers.
    models = [version.model for version in state.versions] + [proxy.model for proxy in state.serving_proxies]
    if not any(map(state.generators, models)):
        return ("updating" if state.update and not error else "failed"), error or "no worker is ready to generate"
    if problems:
        return "degraded", error
    settled = state.workers_ready(goal) and all(w.ready and not outdated(w, goal) for w in state.workers.values())
    return ("ready" if settled and not status.rollout else "updating"), error


def _update(state: State) -> m.UpdateStatus | None:
    update, target = state.update, state.target
    if update is None or target is None:
        return state.log.outcome
    return m.UpdateStatus(id=update.id, state="running", step=rollout.step(state, target), phase=update.phase)


def _awaited(state: State) -> list[Version]:
    """Returns the versions for whose model a request may wait until a worker is ready.

    Once the goal's proxies serve, a model that can get no worker is not listed, so that its requests fail. Otherwise
    the rollout would hang: it waits for that model's proxies, which leave only when their requests end.
    """
    goal = state.goal
    changed_over = goal is not None and any(proxy.model == goal.model for proxy in state.serving_proxies)
    versions = {version.number: version for version in (*state.versions, *stopgaps.leaving_versions(state))}
    return [v for v in versions.values() if v is goal or not changed_over or stopgaps.can_be_served(state, v)]


def _live(config: Config) -> m.Live:
    return m.Live(
        config.limits.model_dump_json(),
        config.routing.split,
        config.targets.model_dump_json(),
        config.model_dump_json(),
        json.dumps({name: tenant.model_dump() for name, tenant in config.tenants.items()}),
    )
