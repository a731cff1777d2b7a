"""Which workers serve a request, and whether it is split. Pure functions of a snapshot; `cost.py` has the formula."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ray_epd.app.routing.cost import Costs
from ray_epd.app.routing.route import Demand, PromptPlan, Route
from ray_epd.app.routing.snapshot import Snapshot, WorkerState
from ray_epd.configs.schema import Role, Split
from ray_epd.connectors.messages.engine_limits import Item

SHORT_PROMPT = 32  # tokens; computing so few on decode costs no more than one of its steps
PINNED = "epd verify chose the route"


class UnschedulableError(Exception):
    """No worker could ever compute the request. The message is for the client."""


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
    """The quickest route, or None if no worker that can compute the request is ready. It books nothing.

    Raises UnschedulableError if no such worker is to be expected either. Even after a hand-off, decode must be able to
    compute the prompt, since it starts over if it is preempted.
    """
    prefills, prefill_obstacle = _able(demand, "prefill", fleet)
    decodes, decode_obstacle = _able(demand, "decode", fleet)
    if decode_obstacle and (prefill_obstacle or not fleet.limits.get("prefill")):
        on_prefill = f" On prefill, {prefill_obstacle}." if prefill_obstacle else ""
        raise UnschedulableError(f"No worker can compute this request. On decode, {decode_obstacle}.{on_prefill}")
    if any(demand.tokens > limits.load for role in ("prefill", "decode") for limits in fleet.limits.get(role, ())):
        demand = replace(demand, unsplittable="the prompt nearly fills a worker's KV cache", hashes=lambda _: ())
    costs = Costs(demand, fleet)

    def unsplit(plan: PromptPlan, reason: str) -> Route:
        return Route(split != "never", plan, plan.worker, reason)

    if not decodes:
        reason = f"on decode, {decode_obstacle}" if decode_obstacle else "no decode worker is ready"
        return unsplit(costs.best(prefills), reason) if prefills else None
    if split == "never":
        return unsplit(costs.best(decodes), "routing.split is never")
    if demand.unsplittable:
        return unsplit(costs.best(decodes), demand.unsplittable)
    if not prefills:
        reason = f"on prefill, {prefill_obstacle}" if prefill_obstacle else "no prefill worker is ready"
        return unsplit(costs.best(decodes), reason)
    if split == "auto":
        on_decode = costs.best(decodes)
        if reason_to_stay := _not_worth_a_hop(on_decode, demand):
            return unsplit(on_decode, reason_to_stay)
    reason = "routing.split is always" if split == "always" else "the prompt would stall other streams on decode"
    return Route(True, costs.best(prefills), costs.best_receiver(decodes), reason)


def pinned(demand: Demand, pin: Pin, fleet: Snapshot) -> Route | None:
    """The pin's route, or None unless all its workers are ready. It loads only from the pin's pool, at any cost."""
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
    return min(able, key=lambda w: (w.tokens * w.speeds.token, w.jobs, w.recent), default=None)


def _able(demand: Demand, role: Role, fleet: Snapshot) -> tuple[Sequence[WorkerState], str | None]:
    """The role's ready workers that can compute the request, and the obstacle if none ever could, ready or not."""
    kinds = fleet.limits.get(role, ())
    obstacles = {limits: obstacle for limits in kinds if (obstacle := demand.obstacle(limits))}
    if not obstacles:
        return fleet.workers[role], None
    able = [worker for worker in fleet.workers[role] if worker.member.limits not in obstacles]
    if len(obstacles) < len(kinds):
        return able, None
    return able, min(obstacles.values())  # any would do, but each request should be told the same one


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
