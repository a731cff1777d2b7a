"""Decides what to do next, from what is wanted and what is observed. Pure: it reads the state and changes nothing.

The *goal* is the version that the workers should run. A worker is *outdated* if its settings or weights are not the
goal's, and *outgoing* if it is outdated or Ray is draining its node. An outgoing worker serves until its replacement is
ready. It is drained earlier only if the replacement cannot be placed, or its node is about to go.

A gang counts as one worker here; see `TrackedWorker`.
"""

from collections import Counter
from collections.abc import Iterator
from math import inf

from ray_epd.actors import placement
from ray_epd.actors.control import canary, rollout, scaling, stopgaps
from ray_epd.actors.control import events as e
from ray_epd.actors.control.spec import Version
from ray_epd.actors.control.state import State, outdated
from ray_epd.actors.control.status import ROOM_WAIT_S, Step, TrackedWorker
from ray_epd.configs.packing import within_budget
from ray_epd.configs.schema import ROLES

DRAIN_LIMIT_S = 300.0  # the longest drain; requests that still run after it resume on other workers
_STOP_ROUTING_S = 20.0  # a worker gets no new request once its node has only this long left
_MOVE_REQUESTS_S = 5.0  # and with this long left, its requests move to other workers
_PROXY_SILENCE_S = 15.0
_FIRST_BACKOFF_S = 1.0
_LONGEST_BACKOFF_S = 60.0
_POOL_START_S = 120.0
_POOL_RETRY_S = 5.0
_IDLE_POOL_S = 30.0  # how long a pool stays on a node without workers, in case a replacement comes there
_BATCH_SHARE = 4  # with free devices, up to a quarter of a role is replaced at a time


def reconcile(state: State) -> list[e.FleetDecision]:
    """Returns the next decisions. Call it again with the state that they lead to.

    The groups below are in order of priority, and only the first one that has any decisions is returned.
    """
    groups: list[Iterator[e.FleetDecision]] = [_clear_away(state), rollout.decisions(state)]
    if goal := state.goal:
        groups += [plan(state, goal) for plan in (_shed, _expire, _start, _let_in, _advance, _make_room, _keep_pools)]
    groups.append(_recovered(state))
    return next((decisions for decisions in map(list, groups) if decisions), [])


def _clear_away(state: State) -> Iterator[e.FleetDecision]:
    """Removes dead and drained workers, starts that are no longer wanted, and failed starts that are due a retry."""
    goal = state.goal
    for worker_id, worker in state.workers.items():
        member = worker.member
        due = member.state == "failed" and state.now >= worker.since + _backoff(state, worker)
        serves = member.state in ("ready", "draining")
        is_needless = goal and not serves and _outgoing(state, goal, worker) and not stopgaps.version_of(state, worker)
        is_unwanted = goal is None or (is_needless and _may_be_killed(state, worker))
        if worker.gone or due or is_unwanted:
            yield e.Remove(worker_id)
    for node, pool in state.status.pools.items():
        if pool.gone or goal is None or (pool.failed and state.now >= pool.since + _POOL_RETRY_S):
            yield e.RemovePool(node)
    for proxy_id, proxy in state.status.proxies.items():
        if state.now > proxy.heard + _PROXY_SILENCE_S:
            yield e.ForgetProxy(proxy_id)


def _backoff(state: State, worker: TrackedWorker) -> float:
    is_stopgap, status = stopgaps.version_of(state, worker), state.status
    failures = status.failed_stopgaps if is_stopgap else status.failed_starts.get(worker.member.role, 0)
    return float(min(_FIRST_BACKOFF_S * 2 ** min(failures - 1, 16), _LONGEST_BACKOFF_S))


def _expire(state: State, goal: Version) -> Iterator[e.FleetDecision]:
    """Ends the starts and drains whose time is up, and drains the workers of a node that is about to go."""
    limit = goal.config.start_timeout_s
    for worker_id, worker in state.workers.items():
        member, waited = worker.member, state.now - worker.since
        node_left_s = (state.node_deadline(worker) or inf) - state.status.wall
        if worker.waits_for_room:
            # This ends a wait that `_make_room` keeps extending. In a rollout, the rollout's own deadline does.
            if waited > limit + goal.config.placement_timeout_s and not state.status.rollout:
                yield e.GiveUp(worker_id, _why_unplaced(goal, worker, _shortage(state, goal)))
        elif worker.starting:
            if waited > limit and not worker.step_done:
                yield e.GiveUp(worker_id, f"{worker_id}: still starting after {limit:g} s; see `start_timeout_s`")
        elif member.state == "draining":
            if waited >= DRAIN_LIMIT_S or node_left_s <= _MOVE_REQUESTS_S:
                yield e.CutDrainShort(worker_id)
        elif worker.ready and node_left_s <= _STOP_ROUTING_S:
            others = (w for w in state.generators(member.model) if not state.loses_a_node(w))
            if any(others):  # if not, requests have nowhere else to go
                yield e.Dismiss(worker_id, "its node is about to go")
    for pool in state.status.pools.values():
        if not (pool.info or pool.failed) and state.now > pool.since + _POOL_START_S:
            yield e.PoolFailed(pool.id, f"{pool.id}: still starting after {_POOL_START_S:g} s")


def _recovered(state: State) -> Iterator[e.FleetDecision]:
    """Clears the errors of the roles, nodes and rollbacks that are well again."""
    goal, workers = state.goal, state.workers.values()
    for place in state.status.troubles:
        if goal is None:
            is_well = True
        elif place in ROLES:
            ours = [w for w in workers if w.member.role == place]
            failing = any(w.member.state == "failed" for w in ours)
            is_well = sum(w.ready for w in ours) >= goal.wanted[place] and not failing
        elif place == "rollback":
            is_well = rollout.is_in_force(state, goal)
        else:
            is_well = (pool := state.status.pools.get(place)) is None or pool.info is not None
        if is_well:
            yield e.ClearTrouble(place)


def _shed(state: State, goal: Version) -> Iterator[e.FleetDecision]:
    """Relabels or dismisses the workers beyond the wanted numbers, and the outgoing ones that have been replaced."""
    # Sort the workers on the emptiest nodes last. Those are dismissed first, so that a node comes free.
    per_node = Counter(member.node for member in state.members.values() if member.state != "draining")
    staying = sorted(_staying(state, goal), key=lambda w: -per_node[w.member.node])
    may_relabel = goal.settings["prefill"] == goal.settings["decode"] and goal.relabels
    plan = scaling.plan([(w.member.role, w.ready) for w in staying], goal.wanted, may_relabel)
    for worker, role in zip(staying, plan.roles, strict=True):
        if role is None and worker.ready:
            yield e.Dismiss(worker.member.id, "fewer are wanted")
        elif role is None and _may_be_killed(state, worker):
            yield e.Remove(worker.member.id)
        elif role and role != worker.member.role:
            yield e.Relabel(worker.member.id, role)

    still_needed = Counter(goal.wanted) - Counter(w.member.role for w in staying if w.ready)
    other_models = {proxy.model for proxy in state.serving_proxies} - {goal.model}
    outgoing = [w for w in state.workers.values() if w.ready and _outgoing(state, goal, w)]
    outgoing = [w for w in outgoing if not _wanted_next(state, goal, w)]
    undecided = canary.undecided_roles(state)
    for worker in sorted(outgoing, key=state.loses_a_node):
        member = worker.member
        if member.role in undecided and not state.loses_a_node(worker):  # its replacement may yet fail its test
            continue
        if member.model in other_models:  # the goal's workers cannot take over from it while those proxies serve
            continue
        if still_needed[member.role] > 0:
            still_needed[member.role] -= 1
        else:
            yield e.Dismiss(member.id, "it has been replaced" if goal.replicas[member.role] else "none is wanted")


def _start(state: State, goal: Version) -> Iterator[e.FleetDecision]:
    def order(start: e.StartWorker) -> tuple[int, float]:
        return placement.packing_order(goal.placement_of(start.role).blocks[0], state.status.survey.nodes.values())

    yield from sorted(_due_starts(state, goal), key=order) or stopgaps.starts(state)


def _due_starts(state: State, goal: Version) -> Iterator[e.StartWorker]:
    """Starts all missing workers at once, and the replacements of outdated workers gradually.

    A replacement is started only while no other worker waits to be placed, and only a batch of each role's replacements
    may be starting at the same time. A role's second replacement waits for the test of the first.
    """
    staying, workers, wanted = _staying(state, goal), state.workers.values(), goal.wanted
    replacing, undecided = any(w.waits_for_room for w in staying), canary.undecided_roles(state)
    for role in ROLES[::-1]:  # decode first, since it can serve by itself
        ours = [w for w in staying if w.member.role == role]
        old = [w for w in workers if w.ready and w.member.role == role and _replaceable(state, goal, w)]
        missing = wanted[role] - len(ours) - len(old)
        yield from [e.StartWorker(role)] * missing
        proven = 0 if role in undecided else sum(w.ready for w in ours)  # the first replacement goes alone
        batch = max(1, min(proven, wanted[role] // _BATCH_SHARE))
        if missing > 0:
            replacing = True
        elif len(ours) < wanted[role] and len(ours) - proven < batch and not replacing:
            replacing = True
            yield e.StartWorker(role)


def _let_in(state: State, goal: Version) -> Iterator[e.FleetDecision]:
    """Lets held-back workers ask for devices, as far as `autoscale.max_devices` allows.

    Workers that are draining or await replacement count towards that limit.
    """
    workers = [w for w in state.workers.values() if w.member.state != "failed"]
    waiting = {w.member.id: w.devices for w in workers if w.held_back}
    taken = [w.devices for w in workers if not w.held_back]
    yield from map(e.LetIn, within_budget(waiting, taken, goal.config.device_budget))


def _advance(state: State, goal: Version) -> Iterator[e.FleetDecision]:
    """Moves each starting worker that has finished its step on to the next step.

    In the first start, the workers move in lockstep. So no weights load until every config has passed its check, and
    each worker finds a loaded peer for its KV probe.
    """
    starting = [w for w in state.workers.values() if w.starting]
    slowest = min(((w.step, w.step_done) for w in starting), default=None)
    encoder_probes = any(w.member.role == "encoder" and w.step >= Step.PROBE_KV for w in starting)
    for worker in starting:
        waits_for_others = state.current is None and worker.step <= Step.LOAD and slowest != (worker.step, True)
        waits_for_transport = worker.step == Step.START and goal.choice is None
        waits_for_sample = worker.step == Step.PROBE_KV and worker.member.role != "encoder" and encoder_probes
        if worker.step_done and not (waits_for_others or waits_for_transport or waits_for_sample):
            yield e.Advance(worker.member.id)


def _make_room(state: State, goal: Version) -> Iterator[e.FleetDecision]:
    """Drains one outdated worker for a start that cannot be placed, or fails that start if nothing would help."""
    workers = state.workers.values()
    waiting = stopgaps.waiting_for_goal(state)
    leaving = (w for w in workers if w.member.state == "draining" or (w.starting and _outgoing(state, goal, w)))
    # A leaving worker is about to free its devices, and so is the one that a canary replaces.
    if not waiting or any(leaving) or (state.update and state.update.canaries):
        return
    lack = _shortage(state, goal)
    others_start = any(w.starting and not w.waits_for_room for w in workers)
    for worker in waiting:
        waited = state.now - max(worker.since, state.status.room_freed)
        victims = _victims(state, goal, worker, fits=not lack)
        if not victims:
            if waited > goal.config.placement_timeout_s:
                yield e.GiveUp(worker.member.id, _why_unplaced(goal, worker, lack))
        elif waited >= ROOM_WAIT_S and not others_start and (victim := _expendable(state, goal, victims)):
            yield e.Dismiss(victim.member.id, f"{worker.member.id} needs its devices", worker.member.id)
            return


def _victims(state: State, goal: Version, worker: TrackedWorker, *, fits: bool) -> list[TrackedWorker]:
    """Returns the outdated workers that could be drained to free devices for `worker`, best first.

    The list is empty once enough devices have been freed for it.

    Normally any outdated worker may go. But draining one that serves would not help in two cases: the goal does not fit
    into the cluster (`fits` is false), or a start has failed and the fleet holds too few devices for the goal. In the
    second case another application may be taking each device that comes free, so every retry would cost another worker.
    In both cases, only workers that neither a proxy nor the last good version can use may go.
    """
    served = {goal.model, *(proxy.model for proxy in state.serving_proxies)}
    if worker.held_back and fits:  # any outgoing worker frees room in `max_devices`, on whichever node
        outgoing = [w for w in state.workers.values() if w.ready and _outgoing(state, goal, w)]
        return sorted(outgoing, key=lambda w: (w.member.model in served, w.member.role != worker.member.role))
    if sum(devices for _, devices in worker.freed_for_it) >= worker.devices:
        return []
    old = [w for w in state.workers.values() if w.ready and _replaceable(state, goal, w)]
    old = [w for w in old if not _wanted_next(state, goal, w)]
    unused = [w for w in old if w.member.model not in served]  # left from an update that failed or was overtaken
    held = sum(w.devices for w in state.workers.values() if w.ready)
    wanted = sum(goal.devices(role) * count for role, count in goal.replicas.items())
    others_hold_it = state.status.failed_starts.get(worker.member.role) and held + worker.devices <= wanted
    if fits and not others_hold_it:
        victims = unused or [w for w in old if w.member.role == worker.member.role] or old
    else:
        victims = [w for w in unused if w.member.model != (state.current or goal).model]
    nodes = {node for node, _ in worker.freed_for_it}
    return sorted(victims, key=lambda w: w.member.node not in nodes)


def _expendable(state: State, goal: Version, victims: list[TrackedWorker]) -> TrackedWorker | None:
    """Returns the first victim that may be drained now.

    When the model changes, the last worker that generates for the old proxies is spared if the new model already has
    such a worker. New proxies can then take over the clients before the old model stops serving.
    """
    other_models = {proxy.model for proxy in state.serving_proxies} - {goal.model}
    for victim in victims:
        model = victim.member.model
        last = model in other_models and [w.member.id for w in state.generators(model)] == [victim.member.id]
        if not (last and state.generators(goal.model)):
            return victim
    return None


def _keep_pools(state: State, goal: Version) -> Iterator[e.FleetDecision]:
    """Keeps a connector on each node that has a worker, and on no other, so that an emptied node can scale down."""
    if goal.choice is None:
        return
    nodes = dict.fromkeys(node for worker in state.workers.values() for node in worker.nodes)
    yield from (e.StartPool(node) for node in nodes if node not in state.status.pools)
    for node, pool in state.status.pools.items():
        is_due = node in state.status.survey.draining or state.now >= pool.since + _IDLE_POOL_S
        if is_due and node not in nodes and not state.status.removing:  # its last worker is killed first
            yield e.RemovePool(node)
            return
    # A new connector's pool is empty, so outdated connectors are replaced after the workers, and one at a time.
    if state.workers_ready(goal) and all(pool.info for pool in state.status.pools.values()):
        yield from [e.RemovePool(node) for node, pool in state.status.pools.items() if pool.settings != goal.pool][:1]


def _may_be_killed(state: State, worker: TrackedWorker) -> bool:
    """Whether a starting worker may be killed now. Under MPS, killing it while it runs kernels harms its neighbours."""
    return not (worker.tests_its_device and state.mps_neighbours(worker.member))


def _staying(state: State, goal: Version) -> list[TrackedWorker]:
    return [w for w in state.workers.values() if w.member.state != "draining" and not _outgoing(state, goal, w)]


def _outgoing(state: State, goal: Version, worker: TrackedWorker) -> bool:
    return outdated(worker, goal) or state.loses_a_node(worker)


def _wanted_next(state: State, goal: Version, worker: TrackedWorker) -> bool:
    """Whether an update that is still being checked could use this outdated worker.

    Such a worker is left over from an earlier update that the new one has superseded.
    """
    return bool(state.target and outdated(worker, goal) and not outdated(worker, state.target))


def _replaceable(state: State, goal: Version, worker: TrackedWorker) -> bool:
    """Whether the worker is outdated and its node stays, so that its replacement can wait and take its devices."""
    return outdated(worker, goal) and not state.loses_a_node(worker)


def _shortage(state: State, goal: Version) -> str | None:
    wanted = [where for role, count in goal.wanted.items() if count for where in [goal.placement_of(role)] * count]
    survey = state.status.survey
    return placement.shortage(wanted, [has for node, has in survey.nodes.items() if node not in survey.draining])


def _why_unplaced(goal: Version, worker: TrackedWorker, lack: str | None) -> str:
    if worker.held_back and not lack:
        return f"{worker.member.id} does not fit beside the other workers into `autoscale.max_devices`"
    where = goal.placement_of(worker.member.role)
    needs, count = placement.describe(where.blocks[0]), len(where.blocks)
    busy = f"{worker.member.id} needs {needs}, and no node has that much free"
    if count > 1:
        parts = f"{count} groups of {where.neighbours} ranks" if where.neighbours > 1 else f"{count} ranks"
        busy = f"{worker.member.id} needs {needs} for each of its {parts}, and the nodes have room for fewer"
    spread = f", set `{worker.member.role}.span_nodes`," * (bool(worker.other_ranks) and where.on_one_node)
    return (
        f"the cluster is too small: {lack or busy}. Add nodes{spread} or lower `replicas`; "
        f"if an autoscaler needs more than {goal.config.placement_timeout_s:g} s, raise `placement_timeout_s`"
    )
