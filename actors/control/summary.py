"""Summarises the roster for the proxies, which route by it and show it to the operator. Pure."""

from ray_epd.actors.control import rollout
from ray_epd.actors.control.state import Roster, Update
from ray_epd.configs.schema import Config
from ray_epd.connectors import messages as m
from ray_epd.connectors.messages.fleet import FleetState


def members(roster: Roster, *, has_key: bool = False) -> m.Members:
    goal, update = roster.goal, roster.update
    state, error = health(roster)
    apis: dict[str, tuple[str, ...]] = {}
    for version in (version for version in roster.versions if version.front_end):
        apis[version.api] = (*apis.get(version.api, ()), *version.settings.values())
    workers = [w for w in roster.workers.values() if not w.gone]
    changing = roster.current is not None and (update is not None or roster.declared != roster.current.id)
    return m.Members(
        workers=tuple(w.member for w in workers),
        connectors=tuple(pool.info for pool in roster.pools.values() if pool.info and not pool.gone),
        started=roster.current is not None,
        wanted=dict(goal.replicas) if goal else {},
        relabels=goal is not None and goal.relabels,
        # If an update adds the API key, the old proxies keep serving without it until the update ends.
        guarded=has_key and not changing,
        state=state,
        error=error,
        events=tuple(roster.events),
        event_counts=tuple((kind, failure, count) for (kind, failure), count in roster.event_counts.items()),
        departed=tuple(roster.departed),
        update=m.UpdateStatus(id=update.id, state="running", step=_step(roster, update)) if update else roster.outcome,
        outdated=tuple(w.member.id for w in workers if goal and rollout.outdated(w, goal)),
        models=_models(roster),
        weights=goal.weights_name if goal else "",
        apis=apis,
        live=_live(goal.config) if goal else None,
        adapters=tuple(roster.adapters.values()),
        history=tuple(roster.history),
        start_seconds=max(roster.start_seconds.values(), default=0.0),
    )


def health(roster: Roster) -> tuple[FleetState, str | None]:
    """The fleet's state, and what is wrong. The error of a failed update stays until the next update."""
    failure = roster.outcome.error if roster.outcome and not roster.update else None
    if (goal := roster.goal) is None or roster.current is None:
        return ("failed", failure) if failure else ("starting", None)
    problems = list(dict.fromkeys(roster.troubles.values()))  # several roles may have the same
    if failure:
        problems.append(f"the last update failed: {failure}")
    if roster.serve_has_failed:
        problems.append("Serve still has that config; deploy a corrected one, or the one before")
    if refused := roster.survey.build_error:
        problems.append(f"Serve has refused the last config, and the one before goes on serving: {refused}")
    error = "; ".join(problems) or None
    workers = roster.workers.values()
    # During a rollback, the failed update's proxies may still serve, with that update's workers.
    models = [version.model for version in roster.versions] + [proxy.model for proxy in roster.serving_proxies]
    if not any(map(roster.generators, models)):
        return ("updating" if roster.update and not error else "failed"), error or "no worker is ready to generate"
    if roster.troubles or roster.serve_has_failed or refused:
        return "degraded", error
    settled = rollout.workers_ready(roster, goal) and all(w.ready and not rollout.outdated(w, goal) for w in workers)
    return ("ready" if settled and not roster.update else "updating"), error


def _models(roster: Roster) -> tuple[str, ...]:
    """Returns the digests of the models for which a request may wait until a worker is ready.

    Once new proxies serve, an old model that has no worker left is not listed, so that its requests fail. Otherwise the
    rollout would hang: it waits for the old proxies, which leave only when their requests end.
    """
    goal = roster.goal
    changed_over = goal is not None and any(proxy.model == goal.model for proxy in roster.serving_proxies)
    return tuple(v.model for v in roster.versions if v is goal or not changed_over or roster.generators(v.model))


def _live(config: Config) -> m.Live:
    return m.Live(
        config.limits.model_dump_json(),
        config.routing.split,
        config.targets.model_dump_json(),
        config.model_dump_json(),
    )


def _step(roster: Roster, update: Update) -> str:
    version = update.version
    if not update.checked:
        return "checking the config"
    ready = sum(w.ready and not rollout.outdated(w, version) for w in roster.workers.values())
    if not rollout.workers_ready(roster, version):
        return f"{ready} of {sum(version.replicas.values())} workers are ready"
    if roster.needs_new_proxies and all(proxy.version != version.id for proxy in roster.serving_proxies):
        return "waiting for new proxies"
    return "waiting for old proxies and workers to finish their requests"
