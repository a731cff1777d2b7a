"""Which workers serve a request, by the seconds that each would take. Pure functions of a snapshot."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import inf
from typing import NamedTuple

from ray_epd.app.routing.cache_index import CacheIndex, Match
from ray_epd.configs.schema import Role, Split
from ray_epd.connectors.layout.prefix_keys import CacheSpec, Hashing
from ray_epd.connectors.messages import Address, Member, Speeds
from ray_epd.connectors.messages.engine_limits import EngineLimits, Item

SHORT_PROMPT = 32  # tokens; computing so few on decode costs no more than one of its steps
PINNED = "epd verify chose the route"
_WORK = 16.0  # work counts more than waiting, since it also delays those who come later
_STREAM = 2.0  # steps that it costs to share a worker with one more stream
_RECENT = 0.002  # evens out the work when nobody is busy
_SLACK = 1.05  # of the mean of recent work; what is over it counts like new work


class UnschedulableError(Exception):
    """No worker could ever compute the request. The message is for the client."""


@dataclass(slots=True)
class WorkerState:
    """What one proxy knows of a worker. The load is that of all proxies."""

    member: Member
    holder: int = 0  # in the cache index
    speeds: Speeds = field(default_factory=Speeds)
    tokens: int = 0  # of prompts, still to be computed
    jobs: int = 0
    recent: float = 0.0  # seconds of prompts that it was given lately


@dataclass(frozen=True)
class PoolState:
    holder: int
    address: Address


@dataclass(frozen=True)
class Snapshot:
    workers: Mapping[Role, Sequence[WorkerState]]  # ready to serve; ties go to the earlier one
    pools: Mapping[str | None, PoolState]  # by node
    index: CacheIndex
    # The different limits among each role's workers, including those that are not in `workers` for the moment.
    limits: Mapping[Role, Collection[EngineLimits]] = field(default_factory=dict)


@dataclass(frozen=True)
class Demand:
    tokens: int
    media: Mapping[str, int] = field(default_factory=dict)  # the size of each embedding
    unsplittable: str | None = None  # why its prompt must be computed where it is decoded
    hashes: Callable[[Hashing], Sequence[str]] = lambda _: ()  # brief ones
    items: Sequence[Item] = ()  # all media, whether or not it can travel as embeddings
    sequence: int = 0  # tokens of prompt and answer, if the client has said how long the answer may be

    def obstacle(self, limits: EngineLimits) -> str | None:
        return limits.obstacle(self.tokens, self.sequence, self.items)


@dataclass(frozen=True)
class PromptPlan:
    """How one worker would get through the prompt."""

    worker: WorkerState
    cached: int  # tokens that it need not compute
    pool: Address | None  # where to look for those that its own cache lacks
    pooled: int  # the length of the prefix there
    shared: int  # the longest prefix that the fleet knows


@dataclass(frozen=True)
class Route:
    use_encoders: bool
    prompt: PromptPlan
    decode: WorkerState
    reason: str

    @property
    def prefill(self) -> WorkerState | None:
        return None if self.prompt.worker is self.decode else self.prompt.worker


@dataclass(frozen=True)
class Pin:
    """A route that `epd verify` asks for, by the ids of its workers."""

    decode: str  # the worker that answers, of either role
    prefill: str | None = None
    encoder: str | None = None  # without one, media travels as pixels
    prefix: int = 0  # tokens that it shares with another request; a hybrid model keeps its state there
    pool: str | None = None  # the node whose pool to load that prefix from

    @property
    def workers(self) -> tuple[str, ...]:
        return tuple(worker for worker in (self.encoder, self.prefill, self.decode) if worker)


def choose(demand: Demand, split: Split, fleet: Snapshot) -> Route | None:
    """None if no worker that can compute the request is ready. Raises UnschedulableError if there will be none.

    Even after a hand-off, decode must be able to compute the prompt, since it starts over if it is preempted.
    """
    (prefills, no_prefill), (decodes, no_decode) = _able(demand, "prefill", fleet), _able(demand, "decode", fleet)
    if no_decode and (no_prefill or not fleet.limits.get("prefill")):
        on_prefill = f" On prefill, {no_prefill}." if no_prefill else ""
        raise UnschedulableError(f"No worker can compute this request. On decode, {no_decode}.{on_prefill}")
    if any(demand.tokens > limits.load for role in ("prefill", "decode") for limits in fleet.limits.get(role, ())):
        demand = replace(demand, unsplittable="the prompt nearly fills a worker's KV cache", hashes=lambda _: ())
    costs = _Costs(demand, fleet)

    def whole(plan: PromptPlan, reason: str) -> Route:
        return Route(split != "never", plan, plan.worker, reason)

    if not decodes:
        reason = f"on decode, {no_decode}" if no_decode else "no decode worker is ready"
        return whole(costs.best(prefills), reason) if prefills else None
    if split == "never" or demand.unsplittable or not prefills:
        reason = f"on prefill, {no_prefill}" if no_prefill else "no prefill worker is ready"
        reason = "routing.split is never" if split == "never" else demand.unsplittable or reason
        return whole(costs.best(decodes), reason)
    if split == "auto" and (reason_to_stay := _not_worth_a_hop(plan := costs.best(decodes), demand)):
        return whole(plan, reason_to_stay)
    reason = "routing.split is always" if split == "always" else "the prompt would stall other streams on decode"
    return Route(True, costs.best(prefills), costs.best_receiver(decodes), reason)


def pinned(demand: Demand, pin: Pin, fleet: Snapshot) -> Route | None:
    """None unless all its workers are ready. It loads from no pool but the pin's, and from that whatever it costs."""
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
    """None if no encoder that can take the item is ready."""
    able, _ = _able(Demand(item.stop - item.start, items=[item]), "encoder", fleet)
    return min(able, key=lambda w: (w.tokens * w.speeds.token, w.jobs, w.recent), default=None)


def _able(demand: Demand, role: Role, fleet: Snapshot) -> tuple[Sequence[WorkerState], str | None]:
    """The role's ready workers that can compute the request. If none can, ready or not, also the reason."""
    kinds = fleet.limits.get(role, ())
    obstacles = {limits: obstacle for limits in kinds if (obstacle := demand.obstacle(limits))}
    if not obstacles:
        return fleet.workers[role], None
    able = [worker for worker in fleet.workers[role] if worker.member.limits not in obstacles]
    return able, min(obstacles.values()) if len(obstacles) == len(kinds) else None


def _not_worth_a_hop(plan: PromptPlan, demand: Demand) -> str | None:
    spec, speeds, rest = plan.worker.member.cache, plan.worker.speeds, demand.tokens - plan.cached
    hand_off = (rest * spec.token_bytes + spec.state_bytes) * speeds.link if spec else 0.0
    if (
        rest > SHORT_PROMPT + (spec.block if spec and plan.cached else 0)
        and rest * speeds.token > speeds.step + hand_off
    ):
        return None
    return "most of the prompt is cached" if plan.cached > rest else "the prompt is too short to be worth a hop"


def _waiting(worker: WorkerState) -> float:
    speeds = worker.speeds
    return worker.tokens * speeds.token + _STREAM * worker.jobs * speeds.step + _RECENT * worker.recent


class _Offer(NamedTuple):
    """What the pools have for the workers of one node."""

    near: int  # tokens, in the node's own pool
    far: int  # in the pool that has most
    far_pool: Address | None
    media_bytes: int  # of embeddings that only other nodes have


_NO_POOL = _Offer(0, 0, None, 0)


class _Costs:
    def __init__(self, demand: Demand, fleet: Snapshot) -> None:
        self._demand, self._fleet = demand, fleet
        self._matches: dict[tuple[CacheSpec, int], Match] = {}
        self._media_bytes = dict.fromkeys(fleet.pools, 0)
        for key, nbytes in demand.media.items():
            if holders := fleet.index.holders(key):
                for node, pool in fleet.pools.items():
                    self._media_bytes[node] += 0 if holders & pool.holder else nbytes

    def best(self, workers: Sequence[WorkerState]) -> PromptPlan:
        """For workers of one role, which are all alike."""
        spec = workers[0].member.cache
        match, tokens, lowest = self._match(workers[0].member), self._demand.tokens, inf
        token_bytes, state_bytes = (spec.token_bytes, spec.state_bytes) if spec else (0.0, 0)
        offers = self._offers(match if spec and spec.pooled else Match({}))
        fair = _SLACK * sum([worker.recent for worker in workers]) / len(workers)
        for worker in workers:
            speeds, (near, far, far_pool, media_bytes) = worker.speeds, offers.get(worker.member.node, _NO_POOL)
            cached = local = match.tokens.get(worker.holder, 0)
            work = (tokens - local) * speeds.token
            if near > local:
                load = ((near - local) * token_bytes + state_bytes) * speeds.copy + (tokens - near) * speeds.token
                if load < work:
                    work, cached = load, near
            if far > near and far > local:
                load = ((far - near) * token_bytes + state_bytes) * speeds.link + (tokens - far) * speeds.token
                if (load := load + ((far - local) * token_bytes + state_bytes) * speeds.copy) < work:
                    work, cached = load, far
            work += media_bytes * speeds.link + (worker.recent - fair if worker.recent > fair else 0)
            if (cost := _waiting(worker) + _WORK * work) < lowest:
                lowest, best = cost, (worker, cached, local, near, far_pool)

        worker, cached, local, near, far_pool = best
        if cached > max(local, near):
            return PromptPlan(worker, cached, far_pool, cached, match.shared)
        # Also when its own cache has as much: the pool then learns of the use, and covers for news that came late.
        if near and (near * token_bytes + state_bytes) * worker.speeds.copy < near * worker.speeds.token:
            return PromptPlan(worker, cached, self._fleet.pools[worker.member.node].address, near, match.shared)
        return PromptPlan(worker, cached, None, 0, match.shared)

    def best_receiver(self, workers: Sequence[WorkerState]) -> WorkerState:
        spec = workers[0].member.cache
        cached, token_bytes = self._match(workers[0].member).tokens, spec.token_bytes if spec else 0.0

        def cost(w: WorkerState) -> float:
            hand_off = (self._demand.tokens - cached.get(w.holder, 0)) * token_bytes * w.speeds.link
            return hand_off + _waiting(w)

        return min(workers, key=cost)

    def _match(self, worker: Member) -> Match:
        """The last token is always computed, and prefill's prompt ends one token early."""
        if (spec := worker.cache) is None:
            return Match({})
        limit = max(0, self._demand.tokens - 1 - (worker.role == "prefill")) // spec.block * spec.block
        if (spec, limit) not in self._matches:
            self._matches[spec, limit] = self._fleet.index.match(spec, self._demand.hashes(spec.hashing), limit)
        return self._matches[spec, limit]

    def _offers(self, match: Match) -> dict[str | None, _Offer]:
        pools = self._fleet.pools
        near = {node: match.tokens.get(pool.holder, 0) for node, pool in pools.items()}
        far = max(near, key=near.__getitem__, default=None)
        return {node: _Offer(near[node], near[far], pools[far].address, self._media_bytes[node]) for node in pools}
