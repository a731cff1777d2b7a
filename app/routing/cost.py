"""What a request would cost on each worker, in seconds. Pure. `policy.py` decides whether to split it.

For the worker that computes the prompt:

    cost = waiting + _WORK_WEIGHT * work

*Waiting* is what the worker has to do already. *Work* is what this request adds: computing the part of the prompt that
is not cached, loading the rest, and fetching embeddings from other nodes. A worker that has lately had more than its
share of work is charged the excess too. For a worker that only receives KV, the cost is waiting plus the hand-off.
"""

from collections.abc import Sequence
from math import inf
from typing import NamedTuple

from ray_epd.app.routing.cache_index import Match
from ray_epd.app.routing.route import Demand, PromptPlan
from ray_epd.app.routing.snapshot import Snapshot, WorkerState
from ray_epd.connectors.layout.prefix_keys import CacheSpec
from ray_epd.connectors.messages import Address, Member

_WORK_WEIGHT = 16.0  # work counts more than waiting, since it also delays those who come later
_STEPS_PER_JOB = 2.0  # what it costs to share a worker with one more open job
_RECENT_WEIGHT = 0.002  # so small that it only decides among idle workers, and evens out their work
_FAIR_SHARE = 1.05  # of the mean of recent work; a worker's excess counts as work, so a popular prefix gets spread


class _Offer(NamedTuple):
    """What the pools have for the workers of one node."""

    near: int  # tokens of the prompt, in the node's own pool
    far: int  # tokens of the prompt, in the pool that has most
    far_pool: Address | None
    media_bytes: int  # of embeddings that only other nodes have


_NO_POOL = _Offer(0, 0, None, 0)


class Costs:
    """Compares workers for one request. Each method takes one or more workers of one role, whose caches are alike."""

    def __init__(self, demand: Demand, fleet: Snapshot) -> None:
        self._demand, self._fleet = demand, fleet
        self._matches: dict[tuple[CacheSpec, int], Match] = {}
        self._media_bytes = dict.fromkeys(fleet.pools, 0)
        for key, nbytes in demand.media.items():
            if holders := fleet.index.holders(key):
                for node, pool in fleet.pools.items():
                    self._media_bytes[node] += 0 if holders & pool.holder else nbytes

    def best(self, workers: Sequence[WorkerState]) -> PromptPlan:
        """The worker on which the prompt costs least, and what it should load.

        Prefixes of the prompt may lie in three places, and each worker takes the quickest of three ways:

            tokens      0 ......... local ......... near ......... far ......... end
            own cache   |    free     |  compute                                  |
            near pool   |    free     |  copy        |  compute                   |
            far pool    |    free     |  copy        |  link + copy |  compute    |

        A pool's way is tried only if it has more than those to its left in this picture.
        A *copy* goes from the node's pool to the device. The *link* brings pages from another node into that pool.
        The loop is written out in one piece because it runs for every worker at every request.
        """
        spec, tokens = workers[0].member.cache, self._demand.tokens
        match = self._match(workers[0].member)
        token_bytes, state_bytes = (spec.token_bytes, spec.state_bytes) if spec else (0.0, 0)
        offers = self._offers(match if spec and spec.pooled else Match({}))
        fair = _FAIR_SHARE * sum([worker.recent for worker in workers]) / len(workers)
        lowest = inf
        for worker in workers:
            speeds = worker.speeds
            near, far, _, media_bytes = offers.get(worker.member.node, _NO_POOL)
            local = match.tokens.get(worker.holder, 0)
            work, cached = (tokens - local) * speeds.token, local
            if near > local:
                copy = ((near - local) * token_bytes + state_bytes) * speeds.copy
                if (from_near := copy + (tokens - near) * speeds.token) < work:
                    work, cached = from_near, near
            if far > near and far > local:
                link = ((far - near) * token_bytes + state_bytes) * speeds.link
                copy = ((far - local) * token_bytes + state_bytes) * speeds.copy
                if (from_far := link + (tokens - far) * speeds.token + copy) < work:
                    work, cached = from_far, far
            excess = worker.recent - fair if worker.recent > fair else 0
            work += media_bytes * speeds.link + excess
            if (cost := _waiting(worker) + _WORK_WEIGHT * work) < lowest:
                lowest, best, best_cached = cost, worker, cached
        return self._plan(best, best_cached, match, offers.get(best.member.node, _NO_POOL))

    def best_receiver(self, workers: Sequence[WorkerState]) -> WorkerState:
        """The decode worker for a prompt that prefill computes. Only the KV that it has not cached must travel."""
        spec = workers[0].member.cache
        cached, token_bytes = self._match(workers[0].member).tokens, spec.token_bytes if spec else 0.0

        def cost(worker: WorkerState) -> float:
            hand_off = (self._demand.tokens - cached.get(worker.holder, 0)) * token_bytes * worker.speeds.link
            return hand_off + _waiting(worker)

        return min(workers, key=cost)

    def _plan(self, worker: WorkerState, cached: int, match: Match, offer: _Offer) -> PromptPlan:
        """Names the pool, if any, from which the chosen worker gets its `cached` tokens."""
        spec, speeds, near = worker.member.cache, worker.speeds, offer.near
        if cached > max(match.tokens.get(worker.holder, 0), near):
            return PromptPlan(worker, cached, offer.far_pool, cached, match.shared)
        # The node's pool is named even if the worker's own cache has as much. The pool then learns that the prefix is
        # in use, and can stand in if the worker has evicted it since its last report.
        if spec and near and (near * spec.token_bytes + spec.state_bytes) * speeds.copy < near * speeds.token:
            return PromptPlan(worker, cached, self._fleet.pools[worker.member.node].address, near, match.shared)
        return PromptPlan(worker, cached, None, 0, match.shared)

    def _match(self, worker: Member) -> Match:
        """Who has how much of the prompt, in the form in which this worker's role caches it."""
        if (spec := worker.cache) is None:
            return Match({})
        # An engine always computes its prompt's last token, and prefill is given the prompt without the last token.
        computed_anyway = 2 if worker.role == "prefill" else 1
        limit = max(0, self._demand.tokens - computed_anyway) // spec.block * spec.block
        if (spec, limit) not in self._matches:
            self._matches[spec, limit] = self._fleet.index.match(spec, self._demand.hashes(spec.hashing), limit)
        return self._matches[spec, limit]

    def _offers(self, match: Match) -> dict[str | None, _Offer]:
        """By node."""
        pools = self._fleet.pools
        pooled = {node: match.tokens.get(pool.holder, 0) for node, pool in pools.items()}
        fullest = max(pooled, key=pooled.__getitem__, default=None)
        return {
            node: _Offer(pooled[node], pooled[fullest], pools[fullest].address, self._media_bytes[node])
            for node in pools
        }


def _waiting(worker: WorkerState) -> float:
    """Seconds by which the worker's present load would delay a new request."""
    speeds = worker.speeds
    return worker.tokens * speeds.token + _STEPS_PER_JOB * worker.jobs * speeds.step + _RECENT_WEIGHT * worker.recent
