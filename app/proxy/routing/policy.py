"""Which workers serve a request, and whether it is split. Pure functions of a snapshot; `cost.py` has the formula."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from ray_epd.app.proxy.routing.cost import (
    PLANNED_SHARE,
    Costs,
    backlog,
    encoding_backlog,
    runs_in_step,
    stretch,
    waiting,
)
from ray_epd.app.proxy.routing.route import Demand, PromptPlan, Route, Targets
from ray_epd.app.proxy.routing.snapshot import Snapshot, WorkerState
from ray_epd.configs.schema import Role, Split
from ray_epd.connectors.messages import Burden
from ray_epd.connectors.messages.engine_limits import Item

SHORT_PROMPT = 32  # tokens; computing so few on decode costs no more than one of its steps
_NOISE_FACTOR = 1.25  # two predicted times that differ by no more than this factor may differ only by noise
PINNED = "epd verify chose the route"


class UnschedulableError(Exception):
    """No worker could ever compute the request. The message is for the client."""


@dataclass(frozen=True)
class Pin:
    """A route that `epd verify` asks for, by the ids of its workers."""

    decode: str  # the worker that answers, of either role
    prefill: str | None = None
    encoder: str | None = None  # without one, media travels as pixels
    prefix: int = 0  # length of the prefix that it shares with another request; a hybrid model saves its state there
    pool: str | None = None  # the node whose pool to load that prefix from

    @property
    def workers(self) -> tuple[str, ...]:
        return tuple(worker for worker in (self.encoder, self.prefill, self.decode) if worker)


def choose(demand: Demand, split: Split, fleet: Snapshot) -> Route | None:
    """Returns the quickest route, or None if no worker that can compute the request is ready. It books no load.

    Raises UnschedulableError if the request exceeds the limits of all workers, including those that are not ready yet.
    Even after a hand-off, decode must be able to compute the prompt, since a preempted request starts over.
    """
    prefills, prefill_obstacle = _able(demand, "prefill", fleet)
    decodes, decode_obstacle = _able(demand, "decode", fleet)
    if decode_obstacle and (prefill_obstacle or not fleet.limits.get("prefill")):
        also = f" On prefill, {prefill_obstacle}." if prefill_obstacle else ""
        raise UnschedulableError(f"No worker can compute this request. On decode, {decode_obstacle}.{also}")
    if any(demand.tokens > limits.load for role in ("prefill", "decode") for limits in fleet.limits.get(role, ())):
        demand = replace(demand, unsplittable="the prompt nearly fills a worker's KV cache", hashes=lambda _: ())
    if demand.rank is not None:
        decodes = _of_rank(decodes, demand.rank)
    if fleet.mixed:
        decodes = _one_kind(decodes)
        fitting = [worker for worker in prefills if all(worker.member.fits(other.member) for other in decodes)]
        if prefills and not fitting:
            prefill_obstacle = "no worker fits decode until the update is done"
        prefills = _one_kind(fitting)
    costs = Costs(demand, fleet)
    costs.count_encoding()

    def route(plan: PromptPlan, reason: str, receiver: WorkerState | None = None) -> Route:
        hand_off = costs.hand_off(receiver) if receiver else 0.0
        first_token, work = costs.encoding.seconds + plan.seconds + hand_off, costs.encoding.work + plan.work + hand_off
        return Route(split != "never", plan, receiver or plan.worker, reason, first_token, work, split == "auto")

    # A session's turn may rather wait for the worker that has its history, and its cost includes that wait.
    suits = costs.can_stream if demand.turn is None else lambda _: True
    if not decodes:
        reason = f"on decode, {decode_obstacle}" if decode_obstacle else "no decode worker is ready"
        return route(_best(costs, prefills, suits), reason) if prefills else None
    if split == "never":
        return route(_best(costs, decodes, suits), "routing.split is never")
    if demand.unsplittable:
        return route(_best(costs, decodes, suits), demand.unsplittable)
    if not prefills:
        reason = f"on prefill, {prefill_obstacle}" if prefill_obstacle else "no prefill worker is ready"
        return route(_best(costs, decodes, suits), reason)
    if split == "auto" and (with_session := _with_its_session(costs, demand, prefills, decodes)):
        return route(*with_session)
    on_prefill, receiver = _best(costs, prefills, costs.has_room), costs.best_receiver(decodes)
    if split == "always":
        return route(on_prefill, "routing.split is always", receiver)
    if whole := _whole(costs, demand, on_prefill, receiver, prefills, decodes):
        return route(*whole)
    return route(on_prefill, "the prompt would stall other streams on decode", receiver)


def _with_its_session(
    costs: Costs, demand: Demand, prefills: Sequence[WorkerState], decodes: Sequence[WorkerState]
) -> tuple[PromptPlan, str] | None:
    """Returns the one worker, of either role, that should run a session's turn, or None if roles should decide.

    A hand-off would leave the history on two devices, and the next turn would need another.
    """
    if (turn := demand.turn) is None:
        return None
    plan = min(map(costs.best, (decodes, prefills)), key=lambda plan: plan.cost)
    is_late, _ = plan.cost
    has_history = costs.has_history(plan.worker) and (plan.cached or plan.worker.member.cache is None)
    if has_history and (turn.sessions_dominate or not is_late):
        return plan, "this worker has the session's history"
    return (plan, "sessions are most of the traffic, and each stays on one worker") if turn.sessions_dominate else None


def _whole(
    costs: Costs,
    demand: Demand,
    on_prefill: PromptPlan,
    receiver: WorkerState,
    prefills: Sequence[WorkerState],
    decodes: Sequence[WorkerState],
) -> tuple[PromptPlan, str] | None:
    """Returns where and why the request should run on one worker, or None if it should be split.

    A role is only a preference, so that worker may be a prefill worker.
    """
    if not costs.can_stream(receiver):  # if the best decode worker cannot, no other can
        keepers = [worker for worker in prefills if costs.can_stream(worker)]
        if keepers:
            return costs.best(keepers), "no decode worker has room for another stream"
    on_decode = _best(costs, decodes, costs.can_stream)
    if reason := _not_worth_a_hop(on_decode, demand):
        return on_decode, reason
    if not costs.can_stream(on_decode.worker):
        return None
    with_hop = on_prefill.seconds + costs.hand_off(receiver)
    if idle := [worker for worker in decodes if not (worker.streams_beside or worker.tokens or worker.embeddings)]:
        on_idle = costs.best(idle)
        if on_idle.seconds <= _NOISE_FACTOR * with_hop and on_idle.cached >= on_decode.cached:
            return on_idle, "a decode worker was idle"
    if on_decode.seconds < with_hop and runs_in_step(on_decode):
        return on_decode, "other ranks of its gang were computing prompts anyway"
    # On a gang, the prompt slows the streams of all ranks. That is worth it only if the request is then in time.
    helps = costs.in_time(on_decode.seconds) if on_decode.worker.gang else on_decode.seconds < with_hop
    if not costs.in_time(with_hop) and helps:
        return on_decode, "the first token would be late through prefill"
    return None


def _best(costs: Costs, workers: Sequence[WorkerState], suits: Callable[[WorkerState], bool]) -> PromptPlan:
    """Returns the best plan among the workers for which `suits` is true, or among all workers if there are none."""
    return costs.best([*filter(suits, workers)] or workers)


def choose_receiver(demand: Demand, route: Route, fleet: Snapshot) -> WorkerState:
    """Chooses the decode worker again after prefill, since the load may have changed since the route was chosen."""
    prefill, first_choice = route.prompt.worker.member, route.decode.member
    able, _ = _able(demand, "decode", fleet)
    able = able if demand.rank is None else _of_rank(able, demand.rank)
    alike = [w for w in able if w.member.settings == first_choice.settings and w.member.fits(prefill)]
    alike = [w for w in alike if w.member.id != prefill.id]  # the prefill worker may have become a decode worker since
    return Costs(replace(demand, media={}), fleet).best_receiver(alike) if alike else route.decode


def pinned(demand: Demand, pin: Pin, fleet: Snapshot) -> Route | None:
    """Returns the route that the pin asks for, or None if one of its workers is not ready.

    A prefix is loaded only from the pool that the pin names.
    """
    ready = {worker.member.id: worker for workers in fleet.workers.values() for worker in workers}
    if not ready.keys() >= set(pin.workers):
        return None
    for worker in filter(None, (pin.prefill, pin.decode)):
        if obstacle := demand.obstacle(ready[worker].member.limits):
            raise UnschedulableError(f"On {worker}, {obstacle}.")
    computing = ready[pin.prefill or pin.decode]
    plan = PromptPlan(computing, 0, None, 0, pin.prefix)
    if pin.pool and (pool := fleet.pools.get(pin.pool)) and (spec := computing.member.cache):
        pooled = fleet.index.match(spec, demand.hashes(spec.hashing), pin.prefix).tokens.get(pool.holder, 0)
        plan = PromptPlan(computing, pooled, pool.address if pooled else None, pooled, pin.prefix)
    if demand.unsplittable and pin.prefill:
        return Route(bool(pin.encoder), replace(plan, worker=ready[pin.decode]), ready[pin.decode], demand.unsplittable)
    return Route(bool(pin.encoder), plan, ready[pin.decode], PINNED)


def choose_encoder(item: Item, fleet: Snapshot) -> WorkerState | None:
    """The encoder with the least work ahead of it, or None if none that can take the item is ready."""
    able, _ = _able(Demand(item.stop - item.start, items=[item]), "encoder", fleet)
    return min(able, key=lambda w: (encoding_backlog(w), w.recent), default=None)


def encodes_sooner(item: Item, worker: WorkerState, encoder: WorkerState, own: Burden, targets: Targets) -> bool:
    """Whether the worker that computes the prompt should encode the item too, since the encoder would be late.

    `own` is this request's part of that worker's load. Encoding cannot be chunked, so on a worker with streams the item
    must fit within the ITL target.
    """
    if (worker.member.node, worker.member.devices) == (encoder.member.node, encoder.member.devices):
        return False  # they share a device, so the worker would only slow the encoder down
    if "media" in encoder.speeds.guessed:
        return False  # the default speed suits a CPU, and would make any GPU or NPU encoder seem late
    speeds, streams = worker.speeds, worker.jobs - own.jobs
    on_encoder_s = encoding_backlog(encoder) + item.embeddings * encoder.speeds.encoding
    work = item.embeddings * speeds.embedding
    if worker.streams_beside > own.jobs and work > speeds.room(targets.token_gap, streams, worker.context):
        return False
    on_worker_s = (backlog(worker) - own.tokens * speeds.token - own.pairs * speeds.pair + work) * stretch(
        worker, targets.token_gap
    )
    return on_encoder_s > PLANNED_SHARE * targets.first_token and _NOISE_FACTOR * on_worker_s < on_encoder_s


def _able(demand: Demand, role: Role, fleet: Snapshot) -> tuple[Sequence[WorkerState], str | None]:
    """Returns the role's ready workers whose limits allow the request, and an obstacle or None.

    The obstacle says which limit the request exceeds. It is given only if no worker of the role could ever compute the
    request, including those that are not ready yet.
    """
    kinds = fleet.limits.get(role, ())
    obstacles = {limits: obstacle for limits in kinds if (obstacle := demand.obstacle(limits))}
    if not obstacles:
        return fleet.workers[role], None
    able = [worker for worker in fleet.workers[role] if worker.member.limits not in obstacles]
    if len(obstacles) < len(kinds):
        return able, None
    return able, min(obstacles.values())  # any would do, but each request should be told the same one


def _of_rank(workers: Sequence[WorkerState], rank: int) -> Sequence[WorkerState]:
    """The workers of the data-parallel rank that a client has asked for, or all while none of those is ready."""
    return [worker for worker in workers if worker.member.rank == rank] or workers


def _one_kind(workers: Sequence[WorkerState]) -> Sequence[WorkerState]:
    """Returns the workers that have the same settings and weights as the least loaded worker.

    During a rollout a role has several kinds of worker, and `Costs` can compare only workers of one kind.
    """
    if not workers:
        return workers
    idlest = min(workers, key=waiting).member
    return [w for w in workers if (w.member.settings, w.member.weights) == (idlest.settings, idlest.weights)]


def _not_worth_a_hop(plan: PromptPlan, demand: Demand) -> str | None:
    """Why the decode worker of this plan should compute the prompt itself, or None if prefill should."""
    spec, speeds = plan.worker.member.cache, plan.worker.speeds
    uncached = demand.tokens - plan.cached
    hand_off = (uncached * spec.token_bytes + spec.state_bytes) * speeds.link if spec else 0.0
    partial_block = spec.block if spec and plan.cached else 0  # even a full hit can leave a block uncached
    is_long = uncached > SHORT_PROMPT + partial_block
    if is_long and uncached * speeds.token > speeds.step + hand_off:
        return None
    return "most of the prompt is cached" if plan.cached > uncached else "the prompt is too short to be worth a hop"
