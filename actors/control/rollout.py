"""The phases of a rollout, its deadline, and the change of proxies. Pure; `reconciler` handles the workers.

checking ──▶ replacing ◀──▶ canary        Any failure makes the last good version the goal again. The same rules
                 │                        then bring it back, in the phase `undoing`.
                 ▼
             switching ──▶ done           New proxies are admitted, and old proxies and workers finish.
"""

from collections.abc import Iterator

from ray_epd.actors.control import canary, serve_sync
from ray_epd.actors.control import events as e
from ray_epd.actors.control.spec import Version
from ray_epd.actors.control.state import State, outdated
from ray_epd.actors.control.status import Rollout, Step, TrackedWorker
from ray_epd.configs.schema import ROLES
from ray_epd.connectors import messages as m
from ray_epd.connectors.messages.fleet import RolloutPhase

_PROXY_WAIT_S = 900.0  # enough for new proxies to start, and for old proxies or workers to drain


def decisions(state: State) -> Iterator[e.RolloutDecision]:
    rollout, goal = state.status.rollout, state.goal
    if rollout is None or goal is None:
        return
    if rollout.phase == "checking":
        if state.now > rollout.deadline:
            yield e.EndUpdate("the check of the config has outlasted `start_timeout_s`")
    elif rollout.phase != "undoing" and (error := _proxy_error(state, goal) or serve_sync.update_error(state)):
        yield e.EndUpdate(error)
    elif canaries := list(canary.decisions(state)):
        yield from canaries
    elif _is_done(state, rollout, goal):
        yield e.EndUndoing() if rollout.phase == "undoing" else e.EndUpdate()
    else:
        yield from _keep_time(state, rollout, goal)


def time_allowed(state: State, version: Version, phase: RolloutPhase) -> float:
    """How long a rollout may make no progress in this phase."""
    config = version.config
    if phase == "checking":
        return config.start_timeout_s
    # Once the workers are ready, it only waits for one to start if another has died.
    start_s = max(state.status.start_seconds.values(), default=0.0) if phase == "switching" else config.start_timeout_s
    return start_s + config.canary_timeout_s + _PROXY_WAIT_S


def progress(state: State, goal: Version) -> int:
    """A number that grows with each step towards the goal.

    Only a new record renews a rollout's deadline, so a worker that fails and starts again renews nothing.
    """
    workers, rollout = state.workers.values(), state.status.rollout
    steps = 0
    for role in ROLES:
        ours = (_steps_done(w) for w in workers if w.member.role == role and not outdated(w, goal))
        steps += sum(sorted(ours, reverse=True)[: goal.wanted[role]])
    old_workers = sum(outdated(w, goal) for w in workers)
    pools = sum(bool(pool.info and goal.choice and pool.settings == goal.pool) for pool in state.status.pools.values())
    old_proxies = sum(proxy.api != goal.api for proxy in state.serving_proxies)
    return steps + pools + len(rollout.passed if rollout else ()) - old_workers - old_proxies


def step(state: State, version: Version) -> str:
    """Says what the rollout to this version is waiting for."""
    rollout = state.status.rollout
    assert rollout is not None
    if rollout.phase == "checking":
        return "checking the config"
    if rollout.canaries:
        served = ", ".join(f"{role} has had {canary.served(state, role)}" for role in rollout.canaries)
        return f"trying the first new workers on {canary.CANARY_REQUESTS} requests: {served}"
    if not state.workers_ready(version):
        ready = sum(len(w.members) for w in state.workers.values() if w.ready and not outdated(w, version))
        wanted = sum(count * version.gang_size(role) for role, count in version.wanted.items())
        return f"{ready} of {wanted} workers are ready"
    if _awaits_new_proxies(state, version) or all(proxy.api != version.api for proxy in state.serving_proxies):
        return "waiting for new proxies"
    return "waiting for old proxies and workers to finish their requests"


def verdict(state: State, proxy: m.ProxyReport) -> m.Admitted | m.Refused | None:
    """Whether a new proxy may take traffic. None if it must wait.

    Serve retires an old proxy as soon as a new one is ready, and cannot undo that. So an update's proxies wait until
    its workers and its fleet have proved themselves, unless they are needed sooner.
    """
    target, current = state.target, state.current
    if current is None:  # none can serve yet, but each shows the status
        return m.Admitted()
    if proxy.version == state.status.left_with_serve and state.log.outcome:
        return m.Refused(f"the update failed, and the config before it goes on serving: {state.log.outcome.error}")
    if proxy.api not in [version.api for version in state.versions]:
        return None  # the proxy's own fleet has not taken over yet, or Serve is about to stop the proxy
    if proxy.version == current.id and not any(w.ready and w.member.role != "encoder" for w in state.workers.values()):
        return m.Admitted()  # it cannot finish building without a worker, and an operator needs its status now
    if target and state.needs_new_proxies and (proxy.version == target.id or proxy.api != current.api):
        may_serve = _may_serve_the_update(state, proxy, target, current)
    else:
        may_serve = _may_serve_the_current_version(state, proxy)
    return m.Admitted() if may_serve and proxy.phase == "built" else None


def is_in_force(state: State, version: Version) -> bool:
    """Whether this version has all its workers, and no worker or serving proxy of another is left."""
    if not state.workers_ready(version) or any(outdated(w, version) for w in state.workers.values()):
        return False
    return state.current is None or all(proxy.api == version.api for proxy in state.serving_proxies)


def _may_serve_the_update(state: State, proxy: m.ProxyReport, target: Version, current: Version) -> bool:
    if state.status.proxy_lost and state.generators(proxy.model):
        return True
    # If the model changes, the canaries get no requests until its proxies serve.
    awaits_canaries = target.model == current.model and canary.undecided_roles(state)
    return _can_take_over(state, target) and not awaits_canaries and serve_sync.runs_fleet_of(state, target)


def _may_serve_the_current_version(state: State, proxy: m.ProxyReport) -> bool:
    """It must wait only if it replaces proxies of another model, while an update is undone."""
    if all(other.model == proxy.model for other in state.serving_proxies):
        return True
    goal = state.goal  # this may be a later update's version, if that keeps the proxies
    return goal is not None and goal.api == proxy.api and _can_take_over(state, goal)


def _keep_time(state: State, rollout: Rollout, goal: Version) -> Iterator[e.RolloutDecision]:
    phase: RolloutPhase = "canary" if rollout.canaries else "switching" if state.workers_ready(goal) else "replacing"
    phase = "undoing" if rollout.phase == "undoing" else phase
    reached = progress(state, goal)
    if phase != rollout.phase or rollout.progress is None or reached > rollout.progress:
        yield e.NoteProgress(phase, reached)
    elif state.now > rollout.deadline:
        stuck = "; ".join(dict.fromkeys([step(state, goal), *state.status.troubles.values()]))
        error = f"it has stopped making progress: {stuck}"
        yield e.EndUndoing(error) if phase == "undoing" else e.EndUpdate(error)


def _steps_done(worker: TrackedWorker) -> int:
    return len(Step) + 1 if worker.ready else worker.step + worker.step_done if worker.starting else 0


def _can_take_over(state: State, version: Version) -> bool:
    """Whether the version's proxies may take over the traffic.

    They may once all its workers are ready. When the model changes, they may also do so earlier: once at least half of
    the prefill and decode workers have the new model, and the remaining new workers need the old ones' devices.
    """
    if state.goal is not version:
        return False
    if state.workers_ready(version):
        return True
    other_models = {proxy.model for proxy in state.serving_proxies} - {version.model}
    # Not their sum: each model keeps its last worker until then, so several could keep this one from ever getting more.
    theirs = max((len(state.generators(model)) for model in other_models), default=0)
    blocked = any(w.waits_for_room and state.now > w.since + 1 for w in state.workers.values())
    return bool(other_models) and len(state.generators(version.model)) >= max(1, theirs) and (blocked or not theirs)


def _proxy_error(state: State, version: Version) -> str | None:
    reports = (proxy.report for proxy in state.status.proxies.values())
    errors = (report.error for report in reports if report.error and _is_of(state, report, version))
    return next((f"the proxy did not start: {error}" for error in errors), None)


def _is_done(state: State, rollout: Rollout, version: Version) -> bool:
    if not is_in_force(state, version):
        return False
    if rollout.phase == "undoing":
        return True
    if state.current and state.needs_new_proxies and not serve_sync.runs_fleet_of(state, version):
        return False  # its proxies may serve before its fleet has started, if an old proxy has died
    pools = [state.status.pools.get(node) for w in state.workers.values() if w.ready for node in w.nodes]
    has_its_pools = all(pool and pool.info and pool.settings == version.pool for pool in pools)
    return has_its_pools and not canary.undecided_roles(state) and not _awaits_new_proxies(state, version)


def _awaits_new_proxies(state: State, version: Version) -> bool:
    return state.needs_new_proxies and not any(_is_of(state, proxy, version) for proxy in state.serving_proxies)


def _is_of(state: State, proxy: m.ProxyReport, version: Version) -> bool:
    """At the first start, a `user_config` may override the `args` from which Serve has built the proxies."""
    is_overridden = state.current is None and state.update is not None and not state.update.by_serve
    return proxy.api == version.api if is_overridden else proxy.version == version.id
