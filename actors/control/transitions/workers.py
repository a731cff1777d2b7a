"""A worker's life: it is enlisted, takes the steps of its start, serves, drains or dies, and is removed."""

from collections import Counter
from collections.abc import Sequence
from itertools import count

from msgspec.structs import asdict, replace

from ray_epd.actors.control import canary, stopgaps
from ray_epd.actors.control import events as e
from ray_epd.actors.control.spec import Version
from ray_epd.actors.control.state import State, outdated
from ray_epd.actors.control.status import Step, TrackedWorker
from ray_epd.actors.control.transitions import cluster, pins, proxies, rollouts
from ray_epd.actors.worker.spec import Started, Whereabouts
from ray_epd.configs.errors import DeploymentError
from ray_epd.configs.schema import Role
from ray_epd.connectors import messages as m

_DEPARTED_KEPT = 32  # or all ranks of the last gang, if those are more
_HELD_BACK = "waiting for others to leave, to stay within `autoscale.max_devices`"
# A worker's `state` and `step` in the status
_SHOWN = {
    Step.RESERVE: ("placing", "waiting for Ray to find room"),
    Step.START: ("placing", "starting its process"),
    Step.CONFIGURE: ("configuring", "importing vLLM and checking its config"),
    Step.LOAD: ("loading", "fetching and loading weights, and warming up"),
    Step.PROBE_KV: ("probing", "testing a hand-off of KV"),
    Step.PROBE_MEDIA: ("probing", "running a test image, which may compile kernels"),
}

# Its start


def enlist(state: State, event: e.StartWorker) -> State:
    """Adds a worker with an id such as `decode-0-1a2b`, whose number is the lowest that its role has free.

    In a gang that is the id of rank 0, and the other ranks have ids such as `decode-0-1a2b-r1`.
    """
    version = next((v for v in stopgaps.leaving_versions(state) if v.model == event.stopgap_for), goal := state.goal)
    assert version is not None and goal is not None
    role, taken = event.role, {known.rpartition("-")[0] for known in state.workers}
    state, tag = cluster.new_tag(state)
    worker_id = f"{role}-{next(n for n in count() if f'{role}-{n}' not in taken)}-{tag}"
    member = m.Member(
        id=worker_id,
        role=role,
        state="placing",
        settings=version.settings[role],
        model=version.model,
        handoff=version.handoff,
        embeddings=version.embeddings if role == "encoder" else "",
        step=_HELD_BACK,
        since=state.status.wall,
        rank=_free_rank(state, version, role),
        gang=worker_id if version.gang_size(role) > 1 else "",
    )
    worker = TrackedWorker(
        member=member,
        other_ranks=tuple(replace(member, id=f"{worker_id}-r{n}", rank=n) for n in range(1, version.gang_size(role))),
        devices=version.devices(role) / version.parts(role),
        enlisted=state.now,
        since=state.now,
        held_back=True,
    )
    state = state.with_status(workers={**state.workers, worker_id: worker})
    return state if goal.config.device_budget else let_in(state, e.LetIn(worker_id))


def let_in(state: State, event: e.LetIn) -> State:
    return _begin_step(state.with_worker(event.worker, held_back=False), event.worker, Step.RESERVE)


def finish_step(state: State, event: e.StepDone) -> State:
    if not _is_starting(state, worker_id := event.worker):
        return state
    findings = event.found, *event.found_by_other_ranks
    for rank, found in enumerate(findings):
        if isinstance(found, Whereabouts):
            state = state.with_rank(worker_id, rank, node=found.node, pid=found.pid, devices=found.devices)
        elif isinstance(found, Started):
            state = state.with_rank(worker_id, rank, **asdict(found))
    match first := event.found:
        case Whereabouts():
            state = state.with_worker(worker_id, rendezvous=first.rendezvous)
        case e.ConfigResolved():
            state = _pin_configs(state, worker_id, [found for found in findings if isinstance(found, e.ConfigResolved)])
        case Started() if (goal := state.goal) and not outdated(state.workers[worker_id], goal):
            state = state.with_version(goal, takes_media=first.takes_media)
        case None if state.workers[worker_id].step == Step.RESERVE:
            state = _after_placement(state)
    state = state.with_member(worker_id, step="waiting for the other workers", since=state.status.wall)
    return state.with_worker(worker_id, step_done=True)


def advance(state: State, event: e.Advance) -> State:
    worker, status = state.workers[event.worker], state.status
    if worker.step < max(Step):
        return _begin_step(state, event.worker, Step(worker.step + 1))
    role = worker.member.role
    if stopgaps.version_of(state, worker):
        state = state.with_status(failed_stopgaps=0)
    else:
        state = state.with_status(
            failed_starts={other: failures for other, failures in status.failed_starts.items() if other != role},
            start_seconds={**status.start_seconds, role: state.now - worker.enlisted},
        )
    state = state.with_member(event.worker, state="ready", step=None)
    return state.noting("start", f"{_named(worker)} is ready", event.worker)


def note_unfit_peer(state: State, event: e.PeerUnfit) -> State:
    if not _is_starting(state, event.worker):
        return state
    return state.with_member(event.worker, unfit=(*state.workers[event.worker].member.unfit, event.settings))


def fail_start(state: State, event: e.StartFailed) -> State:
    """If only the update under way wanted the worker, the update fails. Otherwise it is listed until the next try."""
    if not _is_starting(state, worker_id := event.worker):
        return state
    worker, error = state.workers[worker_id], event.error
    member, is_stopgap = worker.member, stopgaps.version_of(state, worker)
    if event.amid_kernels and worker.tests_its_device:
        state = _replace_mps_neighbours(state, member)
    if restarted := pins.try_another_transport(state, error):
        return restarted
    state = _depart(state, worker).with_worker(worker_id, since=state.now)
    state = state.with_member(worker_id, state="failed", error=error, step=None, node=None, pid=None, address=None)
    message = f"{_named(worker)} did not start: {error.removeprefix(f'{worker_id}: ')}"
    state = state.noting("start", message, worker_id, failure=True)
    if state.is_new(member):
        return rollouts.end(state, error)
    if is_stopgap:
        return state.with_status(failed_stopgaps=state.status.failed_stopgaps + 1)
    failures = state.status.failed_starts
    state = state.with_status(failed_starts={**failures, member.role: failures.get(member.role, 0) + 1})
    return state.with_trouble(member.role, error)


def _named(worker: TrackedWorker) -> str:
    return f"{worker.member.id} (a gang of {len(worker.members)})" if worker.other_ranks else worker.member.id


def _free_rank(state: State, version: Version, role: Role) -> int:
    """The data-parallel rank that has the fewest workers. Clients can ask for one, even if ranks are independent."""
    staying = (w for w in state.workers.values() if w.member.state != "draining" and not outdated(w, version))
    taken = Counter(w.member.rank for w in staying if w.member.role == role and not state.loses_a_node(w))
    return min(range(version.parts(role)), key=taken.__getitem__)


def _is_starting(state: State, worker_id: str) -> bool:
    return (worker := state.workers.get(worker_id)) is not None and worker.starting and not worker.gone


def _begin_step(state: State, worker_id: str, step: Step) -> State:
    shown, doing = _SHOWN[step]
    state = state.with_worker(worker_id, step=step, step_done=False, since=state.now)
    return state.with_member(worker_id, state=shown, step=doing, since=state.status.wall)


def _after_placement(state: State) -> State:
    """A worker that has been placed may have taken the devices that were freed for another."""
    for worker_id in [worker_id for worker_id, worker in state.workers.items() if worker.freed_for_it]:
        state = state.with_worker(worker_id, freed_for_it=())
    # At the first start the workers are placed one at a time, so the others' wait begins anew.
    return state if state.current else state.with_status(room_freed=state.now)


def _pin_configs(state: State, worker_id: str, results: Sequence[e.ConfigResolved]) -> State:
    """If a later node of a gang has new weights, the earlier nodes must have them too. So they are compared again."""
    by_node = list({result.node: result for result in results}.values())
    for result in (*by_node, *by_node[:-1]):
        state = _pin_config(state, worker_id, result)
    return state


def _pin_config(state: State, worker_id: str, result: e.ConfigResolved) -> State:
    """Compares with the goal as it is now, since another worker may just have begun an update to new weights."""
    worker = state.workers[worker_id]
    try:
        if leaving := stopgaps.version_of(state, worker):
            weights = pins.check_stopgap(leaving, result)
        elif (goal := state.goal) and not outdated(worker, goal):
            state, weights = pins.pin_config(state, goal, worker.member.role, result)
        else:
            return state
    except DeploymentError as error:
        raise DeploymentError(f"{worker_id}: {error}") from None
    if result.configured is None:
        return state
    return state.with_member(worker_id, weights=weights, files=result.configured.files.for_proxies)


# Its service and its end


def relabel(state: State, event: e.Relabel) -> State:
    state = state.with_member(event.worker, role=event.role).with_worker(event.worker, is_relabelled=True)
    return state.noting("resize", f"{event.worker} now serves as {event.role}", event.worker)


def dismiss(state: State, event: e.Dismiss) -> State:
    worker = state.workers[event.worker]
    if other := event.in_favour_of:
        freed = (*state.workers[other].freed_for_it, (worker.member.node, worker.devices))
        state = state.with_worker(other, freed_for_it=freed)
    state = state.with_member(event.worker, state="draining").with_worker(event.worker, since=state.now)
    return state.noting("drain", f"{_named(worker)} is draining, as {event.reason}", event.worker)


def end_drain(state: State, event: e.Drained | e.CutDrainShort) -> State:
    if (worker := state.workers.get(event.worker)) is None or worker.gone:
        return state
    if isinstance(event, e.CutDrainShort):
        message = f"{event.worker} has no more time to drain, so its requests move to other workers"
        state = _replace_mps_neighbours(state.noting("drain", message, event.worker), worker.member)
    return state.with_worker(event.worker, gone=True)


def die(state: State, event: e.WorkerDied) -> State:
    if (worker := state.workers.get(event.worker)) is None or worker.gone:
        return state
    member, dead = worker.member, worker.members[event.rank].id
    with_it = f", and with it its gang of {len(worker.members)}" * bool(worker.other_ranks)
    message = f"{dead} died{with_it}: {event.cause}"
    state = state.with_worker(event.worker, gone=True).noting("death", message, dead, failure=True)
    state = proxies.add_to_tally(_replace_mps_neighbours(state, member), member, m.Tally(crashes=1))
    if state.current is None:
        return rollouts.end(state, message)
    if complaint := canary.crash_complaint(state, worker):
        return rollouts.end(state, f"{message} ({complaint})")
    return state.with_trouble(member.role, message) if member.state == "ready" else state


def remove(state: State, event: e.Remove) -> State:
    workers = dict(state.workers)
    worker, state = workers.pop(event.worker), state.with_status(workers=workers)
    if worker.member.state == "failed":  # it departed when it failed
        return state
    if worker.tests_its_device:
        state = _replace_mps_neighbours(state, worker.member)
    return _depart(state, worker).with_status(room_freed=state.now)


def _depart(state: State, worker: TrackedWorker) -> State:
    for node in worker.nodes:
        if (pool := state.status.pools.get(node)) and pool.info:
            state = state.with_pool(node, replace(pool, since=state.now))
    if worker.member.pid:
        kept = max(_DEPARTED_KEPT, len(worker.members))
        state = state.with_log(departed=(*state.log.departed, *worker.members)[-kept:])
    for member in worker.members:
        state = cluster.kill_actor(state, member.id)
    return state


def _replace_mps_neighbours(state: State, dead: m.Member) -> State:
    """Under MPS, a process that dies or is killed while its kernels run may hang or corrupt the others on its GPU."""
    for worker_id in [worker.member.id for worker in state.mps_neighbours(dead)]:
        message = f"{worker_id} is replaced, as it shared a GPU with {dead.id} under MPS"
        state = state.with_worker(worker_id, gone=True).noting("death", message, worker_id)
    return state
