"""The phases of a rollout: the check, the change of proxies, and the end. Pure; `reconciler` handles the workers.

    check ──▶ declare to Serve ──▶ replace workers ──▶ admit new proxies ──▶ the old ones leave ──▶ done
              (if it needs new proxies)

A failure at any point makes the last good version the goal again, and the same rules carry out the rollback.
"""

from collections import Counter
from collections.abc import Iterator

from ray_epd.actors.control import actions as do
from ray_epd.actors.control.state import Roster, Step, Tracked, Update, Version
from ray_epd.connectors import messages as m

PROXY_WAIT_S = 900.0  # the timeout for new proxies to start and old ones to drain, once the workers are ready


def actions(roster: Roster) -> Iterator[do.Action]:
    update = roster.update
    if (version := _for_serve(roster)) and version.entry and version.id != roster.declared:
        yield do.Declare(version)
    elif update is None or update.busy:
        return
    elif not update.checked:
        yield do.CheckUpdate()
    elif update.version.choice is None:
        placed = [w.step == Step.START and w.step_done for w in roster.workers.values()]
        if placed and all(placed):
            yield do.ChooseTransport()
    elif error := _proxy_error(roster, update):
        yield do.EndUpdate(f"the proxy did not start: {error}")
    elif roster.goal is update.version:
        if _is_done(roster, update):
            yield do.EndUpdate()
        elif roster.now > update.workers_moved + PROXY_WAIT_S:
            yield do.EndUpdate(f"no proxy or connector was ready {PROXY_WAIT_S:g} s after the workers")


def verdict(roster: Roster, proxy: m.ProxyReport) -> m.Admitted | m.Refused | None:
    """Whether a new proxy may take traffic. None if it must wait.

    Serve retires an old proxy as soon as a new one is ready, and cannot undo that. So an update's proxies wait until
    its workers have proved themselves, unless they are needed sooner.
    """
    update, current = roster.update, roster.current
    if current is None:  # none can serve yet, but each shows the status
        return m.Admitted()
    if roster.serve_has_failed and proxy.version == roster.declared and roster.outcome:
        return m.Refused(f"the update failed, and the config before it goes on serving: {roster.outcome.error}")
    if proxy.api not in [version.api for version in roster.versions]:
        return None  # the proxy's own fleet has not taken over yet, or Serve is about to stop the proxy
    if proxy.version == current.id and not any(w.ready and w.member.role != "encoder" for w in roster.workers.values()):
        return m.Admitted()  # it cannot finish building without a worker, and an operator needs its status now
    if proxy.phase != "built":
        return None
    if update and (proxy.version == update.version.id or proxy.api != current.api):
        urgent = roster.proxy_lost and bool(roster.generators(proxy.model))
        return m.Admitted() if urgent or _can_take_over(roster, update.version) else None
    if any(other.model != proxy.model for other in roster.serving_proxies):  # a rollback is under way
        goal = roster.goal  # this may be a later update's version, if that keeps the proxies
        return m.Admitted() if goal and goal.api == proxy.api and _can_take_over(roster, goal) else None
    return m.Admitted()


def outdated(worker: Tracked, goal: Version) -> bool:
    member = worker.member
    return member.settings != goal.settings[member.role] or member.weights not in ("", goal.weights_name)


def workers_ready(roster: Roster, goal: Version) -> bool:
    """Whether each role has as many ready workers with the goal's settings as it wants."""
    ready = Counter(w.member.role for w in roster.workers.values() if w.ready and not outdated(w, goal))
    return ready >= Counter(goal.replicas)


def _for_serve(roster: Roster) -> Version | None:
    """The version that Serve should have, or None to leave it as it is."""
    update = roster.update
    if update and (update.by_serve or (update.checked and roster.needs_new_proxies)):
        return update.version
    return None if roster.serve_has_failed or (update and not update.checked) else roster.current


def _can_take_over(roster: Roster, version: Version) -> bool:
    """Whether the version's proxies may take over the traffic.

    They may once all its workers are ready. When the model changes, they may also do so earlier: once at least half of
    the prefill and decode workers have the new model, and the remaining new workers need the old ones' devices.
    """
    if roster.goal is not version:
        return False
    if workers_ready(roster, version):
        return True
    other_models = {proxy.model for proxy in roster.serving_proxies} - {version.model}
    theirs = sum(len(roster.generators(model)) for model in other_models)
    blocked = any(w.waits_for_room and roster.now > w.since + 1 for w in roster.workers.values())
    return bool(other_models) and len(roster.generators(version.model)) >= max(1, theirs) and (blocked or not theirs)


def _proxy_error(roster: Roster, update: Update) -> str | None:
    reports = (proxy.report for proxy in roster.proxies.values())
    return next((r.error for r in reports if r.version == update.version.id and r.error), None)


def _is_done(roster: Roster, update: Update) -> bool:
    version, serving = update.version, roster.serving_proxies
    if not workers_ready(roster, version) or any(outdated(w, version) for w in roster.workers.values()):
        return False
    pools = [roster.pools.get(str(w.member.node)) for w in roster.workers.values() if w.ready]
    if not all(pool and pool.info and pool.settings == version.pool for pool in pools):
        return False
    if not roster.needs_new_proxies:
        return True
    old_ones_serve = roster.current is not None and any(proxy.api != version.api for proxy in serving)
    return any(proxy.version == version.id for proxy in serving) and not old_ones_serve
