"""Decides what to do next, from what is wanted and what is observed. Pure: it reads the roster and changes nothing.

The *goal* is the version that the workers should run. A worker is *outdated* if its settings or weights are not the
goal's, and *outgoing* if it is outdated or Ray is draining its node. An outgoing worker serves until its replacement is
ready. It is drained earlier only if the replacement cannot be placed.
"""

from collections import Counter
from collections.abc import Iterator

from ray_epd.actors import placement
from ray_epd.actors.control import actions as do
from ray_epd.actors.control import rollout, scaling
from ray_epd.actors.control.state import Roster, Step, Tracked, Version
from ray_epd.configs.packing import within_budget
from ray_epd.configs.schema import ROLES, Role

_FIRST_BACKOFF_S = 1.0
_LONGEST_BACKOFF_S = 60.0
_ROOM_WAIT_S = 5.0  # Ray places a group well within this time if there is room
_POOL_RETRY_S = 5.0
_IDLE_POOL_S = 30.0  # how long a pool stays on a node without workers, in case a replacement comes there
_BATCH_SHARE = 4  # with free devices, up to a quarter of a role is replaced at a time


def reconcile(roster: Roster) -> list[do.Action]:
    """Returns the next actions. Call it again once they have been begun.

    The groups below are in order of priority, and only the first one that has any actions is returned.
    """
    groups: list[Iterator[do.Action]] = [_clear_away(roster), rollout.actions(roster)]
    if goal := roster.goal:
        groups += [plan(roster, goal) for plan in (_shed, _start, _let_in, _advance, _make_room, _keep_pools)]
    return next((actions for actions in map(list, groups) if actions), [])


def backoff(failed_starts: int) -> float:
    return float(min(_FIRST_BACKOFF_S * 2 ** min(failed_starts - 1, 16), _LONGEST_BACKOFF_S))


def _clear_away(roster: Roster) -> Iterator[do.Action]:
    """Removes dead and drained workers, starts that are no longer wanted, and failed starts that are due a retry."""
    goal = roster.goal
    for worker_id, worker in roster.workers.items():
        member = worker.member
        due = member.state == "failed" and roster.now >= worker.since + backoff(roster.failed_starts[member.role])
        serves = member.state in ("ready", "draining")
        is_unwanted = goal is None or (_outgoing(roster, goal, worker) and _may_be_killed(roster, worker))
        if worker.gone or due or (not serves and is_unwanted):
            yield do.Remove(worker_id)
    for node, pool in roster.pools.items():
        if pool.gone or goal is None or (pool.failed and roster.now >= pool.since + _POOL_RETRY_S):
            yield do.RemovePool(node)


def _shed(roster: Roster, goal: Version) -> Iterator[do.Action]:
    """Relabels or dismisses the workers beyond the wanted numbers, and the outgoing ones that have been replaced."""
    # Sort the workers on the emptiest nodes last. Those are dismissed first, so that a node comes free.
    per_node = Counter(w.member.node for w in roster.workers.values() if w.member.state != "draining")
    staying = sorted(_staying(roster, goal), key=lambda w: -per_node[w.member.node])
    may_relabel = goal.settings["prefill"] == goal.settings["decode"] and goal.relabels
    plan = scaling.plan([(w.member.role, w.ready) for w in staying], goal.replicas, may_relabel)
    for worker, role in zip(staying, plan.roles, strict=True):
        if role is None and worker.ready:
            yield do.Dismiss(worker.member.id, "fewer are wanted")
        elif role is None and _may_be_killed(roster, worker):
            yield do.Remove(worker.member.id)
        elif role and role != worker.member.role:
            yield do.Relabel(worker.member.id, role)

    still_needed = Counter(goal.replicas) - Counter(w.member.role for w in staying if w.ready)
    other_models = {proxy.model for proxy in roster.serving_proxies} - {goal.model}
    outgoing = [w for w in roster.workers.values() if w.ready and _outgoing(roster, goal, w)]
    outgoing = [w for w in outgoing if not _wanted_next(roster, goal, w)]
    for worker in sorted(outgoing, key=lambda w: w.member.node in roster.survey.draining):
        member = worker.member
        if member.model in other_models:  # the goal's workers cannot take over from it while those proxies serve
            continue
        if still_needed[member.role] > 0:
            still_needed[member.role] -= 1
        else:
            yield do.Dismiss(member.id, "it has been replaced" if goal.replicas[member.role] else "none is wanted")


def _start(roster: Roster, goal: Version) -> Iterator[do.Action]:
    def order(start: do.StartWorker) -> tuple[int, float]:
        return placement.packing_order(_place(goal, start.role).bundles[0], roster.survey.nodes.values())

    yield from sorted(_due_starts(roster, goal), key=order)


def _due_starts(roster: Roster, goal: Version) -> Iterator[do.StartWorker]:
    """Starts all missing workers at once, and the replacements of outdated workers gradually.

    A replacement is started only while no other worker waits to be placed, and only a batch of each role's replacements
    may be starting at the same time.
    """
    staying, workers = _staying(roster, goal), roster.workers.values()
    replacing = any(w.waits_for_room for w in workers)
    for role in ROLES[::-1]:  # decode first, since it can serve by itself
        ours = [w for w in staying if w.member.role == role]
        outdated = [w for w in workers if w.ready and w.member.role == role and _replaceable(roster, goal, w)]
        missing = goal.replicas[role] - len(ours) - len(outdated)
        yield from [do.StartWorker(role)] * missing
        proven = sum(w.ready for w in ours)  # the first replacement goes alone, in case the settings do not work
        batch = max(1, min(proven, goal.replicas[role] // _BATCH_SHARE))
        if missing > 0:
            replacing = True
        elif len(ours) < goal.replicas[role] and len(ours) - proven < batch and not replacing:
            replacing = True
            yield do.StartWorker(role)


def _let_in(roster: Roster, goal: Version) -> Iterator[do.Action]:
    """Lets held-back workers ask for devices, as far as `autoscale.max_devices` allows.

    Workers that are draining or await replacement count towards that limit.
    """
    workers = [w for w in roster.workers.values() if w.member.state != "failed"]
    waiting = {w.member.id: w.devices for w in workers if w.held_back}
    taken = [w.devices for w in workers if not w.held_back]
    yield from map(do.LetIn, within_budget(waiting, taken, goal.config.device_budget))


def _advance(roster: Roster, goal: Version) -> Iterator[do.Action]:
    """Moves each starting worker that has finished its step on to the next step.

    In the first start, the workers move in lockstep. So no weights load until every config has passed its check, and
    each worker finds a loaded peer for its KV probe.
    """
    starting = [w for w in roster.workers.values() if w.starting]
    slowest = min(((w.step, w.step_done) for w in starting), default=None)
    encoder_probes = any(w.member.role == "encoder" and w.step >= Step.PROBE_KV for w in starting)
    for worker in starting:
        waits_for_others = roster.current is None and worker.step <= Step.LOAD and slowest != (worker.step, True)
        waits_for_transport = worker.step == Step.START and goal.choice is None
        waits_for_sample = worker.step == Step.PROBE_KV and worker.member.role != "encoder" and encoder_probes
        if worker.step_done and not (waits_for_others or waits_for_transport or waits_for_sample):
            yield do.Advance(worker.member.id)


def _make_room(roster: Roster, goal: Version) -> Iterator[do.Action]:
    """Drains one outdated worker for a start that cannot be placed, or fails that start if nothing would help."""
    workers = roster.workers.values()
    waiting = [w for w in workers if w.waits_for_room]
    leaving = (w for w in workers if w.member.state == "draining" or (w.starting and _outgoing(roster, goal, w)))
    if not waiting or any(leaving):  # a leaving worker is about to free its devices
        return
    lack = _shortage(roster, goal)
    others_start = any(w.starting and not w.waits_for_room for w in workers)
    for worker in waiting:
        waited = roster.now - max(worker.since, roster.room_freed)
        victims = _victims(roster, goal, worker, fits=not lack)
        if not victims:
            if waited > goal.config.placement_timeout_s:
                yield do.GiveUp(worker.member.id, _why_unplaced(goal, worker, lack))
        elif waited >= _ROOM_WAIT_S and not others_start and (victim := _expendable(roster, goal, victims)):
            yield do.Dismiss(victim.member.id, f"{worker.member.id} needs its devices", worker.member.id)
            return


def _victims(roster: Roster, goal: Version, worker: Tracked, *, fits: bool) -> list[Tracked]:
    """Returns the outdated workers that could be drained to free devices for `worker`, best first.

    The list is empty once enough devices have been freed for it.

    Normally any outdated worker may go. But draining one that serves would not help in two cases: the goal does not fit
    into the cluster (`fits` is false), or a start has failed and the fleet holds too few devices for the goal. In the
    second case another application may be taking each device that comes free, so every retry would cost another worker.
    In both cases, only workers that neither a proxy nor the last good version can use may go.
    """
    if worker.held_back and fits:  # any outgoing worker frees room in `max_devices`, on whichever node
        outgoing = [w for w in roster.workers.values() if w.ready and _outgoing(roster, goal, w)]
        return sorted(outgoing, key=lambda w: w.member.role != worker.member.role)
    if sum(w.devices for w in worker.displaced) >= worker.devices:
        return []
    outdated = [w for w in roster.workers.values() if w.ready and _replaceable(roster, goal, w)]
    outdated = [w for w in outdated if not _wanted_next(roster, goal, w)]
    served = {goal.model, *(proxy.model for proxy in roster.serving_proxies)}
    unused = [w for w in outdated if w.member.model not in served]  # left from an update that failed or was overtaken
    held = sum(w.devices for w in roster.workers.values() if w.ready)
    wanted = sum(goal.devices(role) * count for role, count in goal.replicas.items())
    others_hold_it = roster.failed_starts[worker.member.role] and held + worker.devices <= wanted
    if fits and not others_hold_it:
        victims = unused or [w for w in outdated if w.member.role == worker.member.role] or outdated
    else:
        victims = [w for w in unused if w.member.model != (roster.current or goal).model]
    nodes = {w.member.node for w in worker.displaced}
    return sorted(victims, key=lambda w: w.member.node not in nodes)


def _expendable(roster: Roster, goal: Version, victims: list[Tracked]) -> Tracked | None:
    """Returns the first victim that may be drained now.

    When the model changes, the last worker that generates for the old proxies is spared if the new model already has
    such a worker. New proxies can then take over the clients before the old model stops serving.
    """
    other_models = {proxy.model for proxy in roster.serving_proxies} - {goal.model}
    for victim in victims:
        model = victim.member.model
        last = model in other_models and [w.member.id for w in roster.generators(model)] == [victim.member.id]
        if not (last and roster.generators(goal.model)):
            return victim
    return None


def _keep_pools(roster: Roster, goal: Version) -> Iterator[do.Action]:
    """Keeps a connector on each node that has a worker, and on no other, so that an emptied node can scale down."""
    if goal.choice is None:
        return
    nodes = dict.fromkeys(w.member.node for w in roster.workers.values() if w.member.node)
    yield from (do.StartPool(node) for node in nodes if node not in roster.pools)
    for node, pool in roster.pools.items():
        if node not in nodes and (node in roster.survey.draining or roster.now >= pool.since + _IDLE_POOL_S):
            yield do.RemovePool(node)
            return
    # A new connector's pool is empty, so outdated connectors are replaced after the workers, and one at a time.
    if rollout.workers_ready(roster, goal) and all(pool.info for pool in roster.pools.values()):
        yield from [do.RemovePool(node) for node, pool in roster.pools.items() if pool.settings != goal.pool][:1]


def _may_be_killed(roster: Roster, worker: Tracked) -> bool:
    """Whether a starting worker may be killed now. Under MPS, killing it while it runs kernels harms its neighbours."""
    return not (worker.tests_its_device and roster.mps_neighbours(worker.member))


def _staying(roster: Roster, goal: Version) -> list[Tracked]:
    return [w for w in roster.workers.values() if w.member.state != "draining" and not _outgoing(roster, goal, w)]


def _outgoing(roster: Roster, goal: Version, worker: Tracked) -> bool:
    return rollout.outdated(worker, goal) or worker.member.node in roster.survey.draining


def _wanted_next(roster: Roster, goal: Version, worker: Tracked) -> bool:
    """Whether an update that is still being checked could use this outdated worker.

    Such a worker is left over from an earlier update that the new one has superseded.
    """
    update = roster.update
    return bool(update and rollout.outdated(worker, goal) and not rollout.outdated(worker, update.version))


def _replaceable(roster: Roster, goal: Version, worker: Tracked) -> bool:
    """Whether the worker is outdated and its node stays, so that its replacement can wait and take its devices."""
    return rollout.outdated(worker, goal) and worker.member.node not in roster.survey.draining


def _place(goal: Version, role: Role) -> placement.Placement:
    return placement.place(goal.config, role, placement.resolve_device(goal.config))


def _shortage(roster: Roster, goal: Version) -> str | None:
    wanted = [where for role in ROLES if goal.replicas[role] for where in [_place(goal, role)] * goal.replicas[role]]
    survey = roster.survey
    return placement.shortage(wanted, [has for node, has in survey.nodes.items() if node not in survey.draining])


def _why_unplaced(goal: Version, worker: Tracked, lack: str | None) -> str:
    if worker.held_back and not lack:
        return f"{worker.member.id} does not fit beside the other workers into `autoscale.max_devices`"
    needs = placement.describe(_place(goal, worker.member.role).bundles[0])
    busy = f"{worker.member.id} needs {needs}, and no node has that much free"
    return (
        f"the cluster is too small: {lack or busy}. Add nodes or lower `replicas`; "
        f"if an autoscaler needs more than {goal.config.placement_timeout_s:g} s, raise `placement_timeout_s`"
    )
