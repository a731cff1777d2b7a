"""Begins and ends updates, and follows what operators give Serve."""

from collections import Counter

from msgspec.structs import replace

from ray_epd.actors.control import canary, preview, rollout, scaling, serve_sync, stopgaps
from ray_epd.actors.control import events as e
from ray_epd.actors.control.spec import Version
from ray_epd.actors.control.state import State
from ray_epd.actors.control.status import Cause, Rollout
from ray_epd.actors.control.transitions import adapters
from ray_epd.configs.schema import ROLES
from ray_epd.connectors import messages as m
from ray_epd.connectors.messages.fleet import RolloutPhase

_VERSIONS_KEPT = 5
_ANSWERS_KEPT = 8


def successor(state: State, version: Version) -> Version:
    """Returns the version as an update would roll it out now. An autoscaled fleet keeps its numbers of workers."""
    if (current := state.current) is None:
        return version
    following = version.after(current)
    if state.target and state.target.model == following.model == current.model:  # it may have found newer weights
        following = replace(following, weights=state.target.weights)
    if version.config.device_budget and current.config.device_budget:
        found = Counter(w.member.role for w in state.workers.values() if w.member.node)
        placed = {role: min(found[role] // current.parts(role), count) for role, count in current.replicas.items()}
        numbers = scaling.carried_over(version.config, current.config, placed)
        following = replace(following, replicas=numbers | {"encoder": numbers["encoder"] * following.takes_media})
    return following


def deploy(state: State, event: e.Deployed) -> State:
    """Begins an update for a `serve deploy`, unless it repeats what is wanted already, or what has just failed."""
    if event.deploy == state.spec.deploy:
        return state
    state, version = state.with_spec(deploy=event.deploy), event.version
    if version.id == state.status.left_with_serve:  # Serve would start no proxy for it again
        return state.noting("update", "That config has failed before. To try it again, use `epd apply`", failure=True)
    if not state.versions or (latest := state.versions[-1]).id != version.id:
        return begin(state, successor(state, version), "serve deploy", by_serve=event.replaces_proxies)
    state = state.with_version(latest, entry=version.entry).with_status(left_with_serve="")
    return state.with_rollout(by_serve=True) if state.update and event.replaces_proxies else state


def propose(state: State, event: e.Proposed) -> State:
    if serve_sync.has_unseen_deploy(state):
        state = state.with_spec(deploy=state.status.serve.deploy)
        state = state.noting("update", f"`{event.cause}` takes the place of a `serve deploy` that came before it")
    answers = [*state.log.answers.items(), (event.request, event.answer)][-_ANSWERS_KEPT:]
    return begin(state.with_log(answers=dict(answers)), event.version, event.cause, check=event.check)


def see_serve(state: State, event: e.ServeSeen) -> State:
    serve, before = event.serve, state.status.serve
    if serve == before:
        return state
    state = state.with_status(serve=serve)
    if serve.failed == "build" and serve.error != before.error:
        return state.noting("update", f"Serve has refused a config: {serve.error}", failure=True)
    if serve.failed != "fleet" or (current := state.current) is None:
        return state
    # Serve would not replace this fleet if it died now, so it must get the last good config back.
    state = state.with_status(left_with_serve="")
    if not serve_sync.has_unseen_deploy(state):
        return state
    error = f"its control plane did not start: {serve.error}"
    state = begin(state.with_spec(deploy=serve.deploy), current, "serve deploy")  # so that it counts as an update
    return end(state, error)


def begin(state: State, version: Version, cause: Cause, *, by_serve: bool = False, check: bool = False) -> State:
    """Begins an update. One that is under way is marked as failed."""
    if state.update:
        state = end(state, "a later update took its place")
    current, number = state.current, state.log.updates + 1
    # At the first start, each worker checks its own config, and none loads weights until all have passed.
    phase: RolloutPhase = "checking" if current and (check or _needs_check(current, version)) else "replacing"
    deadline = state.now + rollout.time_allowed(state, version, phase)
    update = Rollout(id=number, cause=cause, phase=phase, by_serve=by_serve, began=state.now, deadline=deadline)
    state = state.with_spec(target=replace(version, number=number)).with_log(updates=number)
    # A proxy that has failed must not fail this update too. If it still runs, it reports again.
    state = state.with_status(proxies={i: proxy for i, proxy in state.status.proxies.items() if not proxy.report.error})
    state = state.with_status(rollout=update, left_with_serve="", proxy_lost=False, failed_starts={}, failed_stopgaps=0)
    if current is None:  # the workers of an earlier attempt may have pinned other values
        return state.with_status(workers={i: replace(w, gone=True) for i, w in state.workers.items()})
    of_current = [canary.kind_in(current, role) for role in ROLES]
    state = state.with_status(
        tallies={kind: tally for kind, tally in state.status.tallies.items() if kind in of_current},
        busy_at={kind: at for kind, at in state.status.busy_at.items() if kind in of_current},
    )
    why = f"because the files of '{version.config.model}' have changed" if cause == "new weights" else f"by `{cause}`"
    return state.noting("update", f"Update {number} has begun, {why}")


def note_progress(state: State, event: e.NoteProgress) -> State:
    known = state.status.rollout
    assert known is not None and state.goal is not None
    if known.progress is not None and event.progress <= known.progress:
        return state.with_rollout(phase=event.phase)
    deadline = state.now + rollout.time_allowed(state, state.goal, event.phase)
    return state.with_rollout(phase=event.phase, progress=event.progress, deadline=deadline)


def run_canary(state: State, event: e.BeginCanary | e.PassCanary) -> State:
    update = state.update
    assert update is not None
    if isinstance(event, e.BeginCanary):
        return state.with_rollout(canaries={**update.canaries, event.role: state.now})
    canaries = {role: began for role, began in update.canaries.items() if role != event.role}
    state = state.with_rollout(canaries=canaries, passed=(*update.passed, event.role))
    return state.noting("update", f"The first new {event.role} worker has passed as a canary, with {event.reason}")


def end(state: State, error: str | None) -> State:
    update, version, before = state.update, state.target, state.current
    if update is None or version is None:  # several failures may come at once
        return state
    state = state.with_spec(target=None).with_status(rollout=None)
    state = state.with_log(outcome=m.UpdateStatus(id=update.id, state="failed" if error else "done", error=error))
    if error is None:
        return _succeed(state, update, version)
    state = state.with_status(failed_starts={}, failed_stopgaps=0)
    if before is None:
        return state.noting("start", f"The application did not start: {error}", failure=True)
    if version.model != before.model and update.phase != "checking":
        in_use = [other for other in stopgaps.leaving_versions(state) if other is not before]
        state = state.with_spec(abandoned=(*in_use, version))
    if version.weights and version.weights_name != before.weights_name:
        state = state.with_status(failed_weights=(version.weights, state.now))
    if update.by_serve and version.id != before.id and _may_stay_with_serve(state, version, before):
        state = state.with_status(left_with_serve=version.id)
    deadline = state.now + rollout.time_allowed(state, before, "undoing")
    undoing = Rollout(id=update.id, cause=update.cause, phase="undoing", began=state.now, deadline=deadline)
    state = state.with_status(rollout=undoing)
    return state.noting("update", f"Update {update.id} failed, and is being undone: {error}", failure=True)


def end_undoing(state: State, event: e.EndUndoing) -> State:
    """After an error too, the reconciler goes on working towards the last good version."""
    undoing = state.status.rollout
    assert undoing is not None
    state = state.with_status(rollout=None)
    if event.error:
        message = f"Update {undoing.id} could not be undone, as {event.error}"
        return state.with_trouble("rollback", message).noting("update", message, failure=True)
    state = state.with_spec(abandoned=())
    return state.noting("update", f"Update {undoing.id} has been undone") if state.now > undoing.began else state


def _needs_check(current: Version, version: Version) -> bool:
    has_new_roles = any(version.replicas[role] and not current.replicas[role] for role in ROLES)
    return bool(version.restarts(current) or has_new_roles or version.api != current.api or version.choice is None)


def _succeed(state: State, update: Rollout, version: Version) -> State:
    before = state.current
    state = adapters.carry_over(state.with_spec(current=version, abandoned=()), version, before)
    if before and before.id != version.id:
        state = state.with_spec(previous=before.unpinned())
    if before is None or before.id != version.id or before.weights_name != version.weights_name:
        served = m.ServedVersion(
            update=update.id,
            since=state.status.wall,
            cause=update.cause,
            config=preview.shown_config(version),
            changes=tuple(preview.differences(before, version)) if before else (),
        )
        state = state.with_log(versions=(*state.log.versions, served)[-_VERSIONS_KEPT:])
    return state.noting("update", f"Update {update.id} is done") if before else state.noting("start", "Ready to serve")


def _may_stay_with_serve(state: State, failed: Version, good: Version) -> bool:
    """Whether Serve can keep a config that has failed, so that `serve status` shows the failure.

    Serve replaces no replica of a deployment that has failed. So it gets the last good config back if a proxy has died,
    if a proxy of an update is already serving, or if the fleet's own deployment has failed.
    """
    proxies_are_old = all(proxy.version != failed.id and proxy.api == good.api for proxy in state.serving_proxies)
    return proxies_are_old and not state.status.proxy_lost and state.status.serve.failed != "fleet"
