"""What a request would cost on each worker, in seconds of its step-time model. Pure. `policy.py` decides from it.

The worker that computes the prompt is the one with the lowest cost. Workers that would meet the TTFT target go first.

    cost = waiting + _WORK_WEIGHT * work

*Waiting* is the work that the worker already has. *Work* is what this request adds: computing the uncached part of the
prompt, loading the rest, and fetching embeddings from other nodes. If a worker has recently had more than its share of
work, the excess counts as work too. If every worker would miss the TTFT target, *waiting* is instead the predicted time
until the prompt is computed. For a worker that only receives KV, the cost is waiting plus the hand-off.
"""

from collections.abc import Sequence
from dataclasses import replace
from math import inf
from typing import NamedTuple

from ray_epd.app.proxy.routing.cache_index import Match
from ray_epd.app.proxy.routing.route import Demand, PromptPlan
from ray_epd.app.proxy.routing.snapshot import Snapshot, WorkerState
from ray_epd.connectors.layout.prefix_keys import CacheSpec
from ray_epd.connectors.messages import Address, Member
from ray_epd.connectors.step_time import GAP_SHARE

_WORK_WEIGHT = 16.0  # work counts more than waiting, since it also delays those who come later
_RECENT_WEIGHT = 0.002  # the weight of recent work in `waiting`; so small that it only breaks ties among idle workers
# A worker's fair share of recent work, relative to the mean. Any excess adds to its cost, so that the requests for a
# popular prefix spread over several workers.
_FAIR_SHARE = 1.05
# The share of the TTFT target that a route's predicted time may use. The rest is a margin for prediction errors.
PLANNED_SHARE = 0.5
_MAX_CACHE_SHARE = 0.95  # how far routing fills a KV cache; the rest is for running streams to grow into


class _Offer(NamedTuple):
    """What the pools have for the workers of one node."""

    near: int  # tokens of the prompt, in the node's own pool
    far: int  # tokens of the prompt, in the pool with the longest prefix
    far_pool: Address | None
    media_bytes: int  # of embeddings that only other nodes have


_NO_POOL, _NO_MATCH = _Offer(0, 0, None, 0), Match({})


class Encoding(NamedTuple):
    work: float  # the seconds that it would take on idle encoders
    seconds: float


class Costs:
    """Compares workers for one request. Each method takes workers of one role and one cache layout."""

    def __init__(self, demand: Demand, fleet: Snapshot) -> None:
        self._demand, self._fleet = demand, fleet
        self._matches: dict[tuple[CacheSpec, int], Match] = {}
        self._itl_target_s = demand.targets.token_gap
        self.encoding = Encoding(0.0, 0.0)
        self._media_bytes = dict.fromkeys(fleet.pools, 0)
        for key, nbytes in demand.media.items():
            if holders := fleet.embedding_holders(key):
                for node, pool in fleet.pools.items():
                    self._media_bytes[node] += 0 if holders & pool.holder else nbytes

    def count_encoding(self) -> None:
        """Sets `encoding`, the time to encode the items that no pool has. Without encoders, decode encodes them."""
        workers, holders = self._fleet.workers, self._fleet.embedding_holders
        unknown = {i.key: i.embeddings for i in self._demand.items if not holders(i.key)}.values()
        if unknown and (encoders := workers["encoder"] or workers["decode"][:1] or workers["prefill"][:1]):
            idlest = min(encoders, key=encoding_backlog)
            work = idlest.speeds.embedding * max(*unknown, sum(unknown) / len(encoders))
            self.encoding = Encoding(work, encoding_backlog(idlest) + work)

    def in_time(self, seconds: float) -> bool:
        """Whether a prompt that takes `seconds` after its media are encoded meets the TTFT target with a margin."""
        return seconds <= PLANNED_SHARE * (self._demand.targets.first_token - self.encoding.seconds)

    def has_room(self, worker: WorkerState) -> bool:
        """Whether the request's prompt fits into what is free of the worker's KV cache."""
        member = worker.member
        needed = (worker.reserved + self._demand.tokens) / member.kv_tokens if member.kv_tokens else 0.0
        return worker.cache_used + needed <= _MAX_CACHE_SHARE or not (worker.cache_used or worker.reserved)

    def can_stream(self, worker: WorkerState) -> bool:
        """Whether one more stream would start on the worker at once, and all its streams would meet the ITL target."""
        step = worker.speeds.step_seconds(worker.jobs + 1, worker.context + self._demand.tokens)
        meets_itl = step <= GAP_SHARE * self._itl_target_s or not worker.jobs
        return meets_itl and worker.jobs < worker.member.limits.streams and self.has_room(worker)

    def hand_off(self, worker: WorkerState) -> float:
        """Seconds from the end of prefill to the first token on `worker`. Only the KV that it lacks is transferred."""
        spec, speeds = worker.member.cache, worker.speeds
        missing = self._demand.tokens - self._match(worker.member).tokens.get(worker.holder, 0)
        copy = (missing * spec.token_bytes + spec.state_bytes) * speeds.link if spec else 0.0
        return copy + speeds.step_seconds(worker.jobs + 1, worker.context + self._demand.tokens)

    def best(self, workers: Sequence[WorkerState]) -> PromptPlan:
        """Returns the plan for the worker on which the prompt costs least, with what that worker should load.

        Prefixes of the prompt may lie in three places, and each worker takes the quickest of three ways:

            tokens      0 ......... local ......... near ......... far ......... end
            own cache   |    free     |  compute                                  |
            near pool   |    free     |  copy        |  compute                   |
            far pool    |    free     |  copy        |  link + copy |  compute    |

        A pool is considered only if it has a longer prefix than the caches above it in this table.
        A *copy* goes from the node's pool to the device. The *link* brings pages from another node into that pool.
        The loop is not split into functions, because it runs for every worker at every request and must be fast.
        """
        spec, tokens = workers[0].member.cache, self._demand.tokens
        match = self._match(workers[0].member)
        token_bytes, state_bytes = (spec.token_bytes, spec.state_bytes) if spec else (0.0, 0)
        offers = self._offers(match if spec and spec.pooled else _NO_MATCH)
        fair = _FAIR_SHARE * sum([worker.recent for worker in workers]) / len(workers)
        lowest = (True, inf)
        for worker in workers:
            speeds = worker.speeds
            near, far, _, media_bytes = offers.get(worker.member.node, _NO_POOL)
            local = match.tokens.get(worker.holder, 0)
            work, cached = speeds.prompt_seconds(tokens, local), local
            if near > local:
                copy = ((near - local) * token_bytes + state_bytes) * speeds.copy
                if (from_near := copy + speeds.prompt_seconds(tokens, near)) < work:
                    work, cached = from_near, near
            if far > near and far > local:
                link = ((far - near) * token_bytes + state_bytes) * speeds.link
                copy = ((far - local) * token_bytes + state_bytes) * speeds.copy
                if (from_far := link + speeds.prompt_seconds(tokens, far) + copy) < work:
                    work, cached = from_far, far
            excess = worker.recent - fair if worker.recent > fair else 0
            work += media_bytes * speeds.link
            seconds = (backlog(worker) + work) * stretch(worker, self._itl_target_s) + speeds.step
            is_late = not self.in_time(seconds)
            if (cost := (is_late, (seconds if is_late else waiting(worker)) + _WORK_WEIGHT * (work + excess))) < lowest:
                lowest, best, best_cached, times = cost, worker, cached, (work + speeds.step, seconds)
        plan = self._plan(best, best_cached, match, offers.get(best.member.node, _NO_POOL))
        return replace(plan, work=times[0], seconds=times[1])

    def best_receiver(self, workers: Sequence[WorkerState]) -> WorkerState:
        """The decode worker for a prompt that prefill computes. If all are full, it is the least full."""
        if roomy := [worker for worker in workers if self.can_stream(worker)] or [*filter(self.has_room, workers)]:
            return min(roomy, key=lambda worker: self.hand_off(worker) + waiting(worker))
        return min(workers, key=lambda worker: worker.cache_used + worker.reserved / max(1, worker.member.kv_tokens))

    def _plan(self, worker: WorkerState, cached: int, match: Match, offer: _Offer) -> PromptPlan:
        """Returns the chosen worker's plan, which names the pool, if any, from which it loads its `cached` tokens."""
        spec, speeds, near = worker.member.cache, worker.speeds, offer.near
        if cached > max(match.tokens.get(worker.holder, 0), near):
            return PromptPlan(worker, cached, offer.far_pool, cached, match.shared)
        # The node's pool is named even if the worker's own cache has as much. The pool then learns that the prefix is
        # in use, and can supply it if the worker has evicted it since its last report.
        if spec and near and (near * spec.token_bytes + spec.state_bytes) * speeds.copy < near * speeds.token:
            return PromptPlan(worker, cached, self._fleet.pools[worker.member.node].address, near, match.shared)
        return PromptPlan(worker, cached, None, 0, match.shared)

    def _match(self, worker: Member) -> Match:
        """Returns how much of the prompt each worker and pool holds, in the cache layout of this worker's role."""
        if (spec := worker.cache) is None or not self._demand.hashes(spec.hashing):
            return _NO_MATCH
        # An engine always computes its prompt's last token, and prefill is given the prompt without the last token.
        computed_anyway = 2 if worker.role == "prefill" else 1
        limit = max(0, self._demand.tokens - computed_anyway) // spec.block * spec.block
        if (spec, limit) not in self._matches:
            self._matches[spec, limit] = self._fleet.index.match(spec, self._demand.hashes(spec.hashing), limit)
        return self._matches[spec, limit]

    def _offers(self, match: Match) -> dict[str | None, _Offer]:
        """Returns what the pools offer to the workers of each node."""
        pools = self._fleet.pools
        pooled = {node: match.tokens.get(pool.holder, 0) for node, pool in pools.items()}
        fullest = max(pooled, key=pooled.__getitem__, default=None)
        return {
            node: _Offer(pooled[node], pooled[fullest], pools[fullest].address, self._media_bytes[node])
            for node in pools
        }


def encoding_backlog(worker: WorkerState) -> float:
    return worker.embeddings * worker.speeds.embedding


def backlog(worker: WorkerState) -> float:
    """Seconds of prompts and media that the worker has been given and has not computed."""
    return worker.tokens * worker.speeds.token + worker.embeddings * worker.speeds.embedding


def stretch(worker: WorkerState, gap: float) -> float:
    """How many times longer prompts take on this worker, since each of its steps also serves its streams."""
    if not worker.jobs:
        return 1.0
    speeds, jobs, context = worker.speeds, worker.jobs, worker.context
    return 1 + speeds.step_seconds(jobs, context) / speeds.room(gap, jobs, context)


def waiting(worker: WorkerState) -> float:
    """The worker's present load: its backlog, and one step's time for each of its streams."""
    streams = worker.jobs * worker.speeds.step_seconds(worker.jobs, worker.context)
    return backlog(worker) + streams + _RECENT_WEIGHT * worker.recent
