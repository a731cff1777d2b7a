"""What a request would cost on each worker, in seconds of its step-time model. Pure. `policy.py` decides from it.

The worker that computes the prompt is the one with the lowest cost. Workers that would meet the TTFT target go first.

    cost = waiting + _WORK_WEIGHT * work

*Waiting* is the work that the worker already has. *Work* is what this request adds: computing the uncached part of the
prompt, loading the rest, and fetching embeddings from other nodes. If a worker has recently had more than its share of
work, the excess counts as work too. If every worker would miss the TTFT target, *waiting* is instead the predicted time
until the prompt is computed. For a worker that only receives KV, the cost is waiting plus the hand-off.

A session's turn is balanced by memory instead of by recent work, and only if it leaves the worker that it was on.

The ranks of a gang are compared like any workers, but each step of one is a step of all.
"""

from collections.abc import Sequence
from dataclasses import replace
from math import inf
from typing import NamedTuple

from ray_epd.app.proxy.routing.cache_index import Match
from ray_epd.app.proxy.routing.route import Demand, PromptPlan, Targets
from ray_epd.app.proxy.routing.snapshot import Gang, Snapshot, WorkerState
from ray_epd.connectors.layout.prefix_keys import CacheSpec
from ray_epd.connectors.messages import Address, Member
from ray_epd.connectors.step_time import EFFICIENT_STEP, GAP_SHARE

_WORK_WEIGHT = 16.0  # work counts more than waiting, since it also delays those who come later
_RECENT_WEIGHT = 0.002  # the weight of recent work in `waiting`; so small that it only breaks ties among idle workers
# A worker's fair share of recent work, relative to the mean. Any excess adds to its cost, so that the requests for a
# popular prefix spread over several workers.
_FAIR_SHARE = 1.05
# The share of the TTFT target that a route's predicted time may use. The rest is a margin for prediction errors.
PLANNED_SHARE = 0.5
_ASSUMED_ANSWER_TOKENS = 256  # for how soon a stream will leave room to another


class _Offer(NamedTuple):
    """A prefix of the prompt that a node's pool could give its workers."""

    tokens: int
    source: Address  # that pool, or the one of another node from which it would fetch
    link_bytes: float = 0.0  # that would cross from that node
    disk_s: float = 0.0  # for the source to read what only its disk has


class _NodeOffers(NamedTuple):
    near: int  # tokens of the prompt that are in the node's pool now
    offers: Sequence[_Offer]
    media_bytes: int  # of embeddings that only other nodes have


_NO_POOL, _NO_MATCH = _NodeOffers(0, (), 0), Match({})


class Encoding(NamedTuple):
    work: float  # the seconds that it would take on idle encoders
    seconds: float


class Costs:
    """Compares workers for one request. Each method takes workers of one role and one cache layout."""

    def __init__(self, demand: Demand, fleet: Snapshot) -> None:
        self._demand, self._fleet = demand, fleet
        self._matches: dict[tuple[CacheSpec, int], Match] = {}
        self._gang_steps: dict[Gang, float] = {}  # the seconds of each gang's step
        self._itl_target_s = demand.targets.token_gap
        self.encoding = Encoding(0.0, 0.0)
        self._media_bytes = dict.fromkeys(fleet.pools, 0)
        for key, nbytes in demand.media.items():
            if holders := fleet.embedding_holders(key):
                for node, pool in fleet.pools.items():
                    self._media_bytes[node] += 0 if holders & pool.holders else nbytes

    def count_encoding(self) -> None:
        """Sets `encoding`, the time to encode the items that no pool has. Without encoders, decode encodes them."""
        workers, holders = self._fleet.workers, self._fleet.embedding_holders
        unknown = {i.key: i.embeddings for i in self._demand.items if not holders(i.key)}.values()
        if unknown and (encoders := workers["encoder"] or workers["decode"][:1] or workers["prefill"][:1]):
            idlest = min(encoders, key=encoding_backlog)
            work = idlest.speeds.encoding * max(*unknown, sum(unknown) / len(encoders))
            self.encoding = Encoding(work, encoding_backlog(idlest) + work)

    def in_time(self, seconds: float) -> bool:
        """Whether a prompt that takes `seconds` after its media are encoded meets the TTFT target with a margin."""
        return seconds <= PLANNED_SHARE * (self._demand.targets.first_token - self.encoding.seconds)

    def has_room(self, worker: WorkerState) -> bool:
        """Whether the request's prompt fits into what is free of the worker's KV cache."""
        return worker.has_room_for(self._demand.tokens)

    def can_stream(self, worker: WorkerState) -> bool:
        """Whether one more stream would start on the worker at once, and all its streams would meet the ITL target."""
        step = worker.speeds.step_seconds(worker.jobs + 1, worker.context + self._demand.tokens)
        if gang := worker.gang:
            if gang not in self._gang_steps:
                self._gang_steps[gang] = max(rank.speeds.step_seconds(rank.jobs, rank.context) for rank in gang.ranks)
            step = max(step, self._gang_steps[gang])
        meets_itl = step <= GAP_SHARE * self._itl_target_s or not worker.streams_beside
        return meets_itl and worker.jobs < worker.member.limits.streams and self.has_room(worker)

    def hand_off(self, worker: WorkerState) -> float:
        """Seconds from the end of prefill to the first token on `worker`. Only the KV that it lacks is transferred."""
        spec, speeds = worker.member.cache, worker.speeds
        missing = self._demand.tokens - self._match(worker.member).tokens.get(worker.holder, 0)
        copy = (missing * spec.token_bytes + spec.state_bytes) * speeds.link if spec else 0.0
        return copy + speeds.step_seconds(worker.jobs + 1, worker.context + self._demand.tokens)

    def best(self, workers: Sequence[WorkerState]) -> PromptPlan:
        """Returns the plan for the worker on which the prompt costs least, with what that worker should load.

        Prefixes of the prompt may lie in several places, and each worker takes the quickest way:

            tokens      0 ......... local ......... near ......... far ......... end
            own cache   |    free     |  compute                                  |
            near pool   |    free     |  copy        |  compute                   |
            far pool    |    free     |  copy        |  link + copy |  compute    |

        A *copy* goes from the node's pool to the device. The *link* brings pages from another node into that pool.
        Either pool's disk may have a longer prefix still, and then adds the time to read what its pool lacks.
        The loop is not split into functions, because it runs for every worker at every request and must be fast.
        """
        spec, tokens = workers[0].member.cache, self._demand.tokens
        match = self._match(workers[0].member)
        token_bytes, state_bytes = (spec.token_bytes, spec.state_bytes) if spec else (0.0, 0)
        by_node = self._offers(match if spec and spec.pooled else _NO_MATCH, token_bytes, state_bytes)
        fair = _FAIR_SHARE * sum([worker.recent for worker in workers]) / len(workers)
        lowest, by_memory = (True, inf), self._demand.turn is not None
        for worker in workers:
            speeds = worker.speeds
            _, offers, media_bytes = by_node.get(worker.member.node, _NO_POOL)
            local = match.tokens.get(worker.holder, 0)
            work, taken = speeds.prompt_seconds(tokens, local), None
            for offer in offers:
                offered, _, link_bytes, disk_s = offer
                if offered > local:
                    load = ((offered - local) * token_bytes + state_bytes) * speeds.copy + link_bytes * speeds.link
                    if (with_offer := disk_s + load + speeds.prompt_seconds(tokens, offered)) < work:
                        work, taken = with_offer, offer
            excess = self._crowding(worker) if by_memory else worker.recent - fair if worker.recent > fair else 0
            work += media_bytes * speeds.link
            slowdown, late_s = stretch(worker, self._itl_target_s), worker.late_ms / 1000
            seconds = (max(0.0, backlog(worker) - late_s) + work) * slowdown + speeds.step
            seconds += self._wait_for_room(worker) if by_memory else 0.0
            if is_late := not self.in_time(seconds):
                seconds += late_s * slowdown
            # A late prompt lets others pass. In a gang, one rank has such a prompt for tens of seconds.
            ahead = seconds if is_late else waiting(worker) - (late_s if worker.gang else 0.0)
            if (cost := (is_late, ahead + _WORK_WEIGHT * (work + excess))) < lowest:
                lowest, best, best_offer, times = cost, worker, taken, (work + speeds.step, seconds)
        plan = self._plan(best, best_offer, match, by_node.get(best.member.node, _NO_POOL).near)
        return replace(plan, work=times[0], seconds=times[1], cost=lowest)

    def best_receiver(self, workers: Sequence[WorkerState]) -> WorkerState:
        """The decode worker for a prompt that prefill computes. If all are full, it is the least full."""
        if roomy := [worker for worker in workers if self.can_stream(worker)] or [*filter(self.has_room, workers)]:
            best = min(roomy, key=lambda worker: self.hand_off(worker) + waiting(worker))
            # Among equally loaded workers, `recent` and the noise in their speeds must not outweigh a cached history.
            as_free = (
                worker
                for worker in (best, *roomy)
                if worker.jobs <= best.jobs and worker.context <= best.context and backlog(worker) <= backlog(best)
            )
            return next(filter(self._has_most_of_the_prompt, as_free), best)
        return min(workers, key=lambda worker: worker.cache_used + worker.reserved / max(1, worker.member.kv_tokens))

    def has_history(self, worker: WorkerState) -> bool:
        """Whether the session's history is on this worker. It may have moved there through another proxy."""
        turn = self._demand.turn
        return self._has_most_of_the_prompt(worker) or (turn is not None and worker.member.id == turn.home)

    def _has_most_of_the_prompt(self, worker: WorkerState) -> bool:
        return 2 * self._match(worker.member).tokens.get(worker.holder, 0) > self._demand.tokens

    def _wait_for_room(self, worker: WorkerState) -> float:
        """The seconds until enough of the worker's streams will have ended for it to take this one."""
        if self.can_stream(worker) or not worker.jobs:
            return 0.0
        streams = 1 + max(0.0, worker.excess_tokens(self._demand.tokens)) * worker.jobs / max(1, worker.context)
        streams += max(0, worker.jobs - worker.member.limits.streams)
        return streams * _ASSUMED_ANSWER_TOKENS * worker.speeds.step_seconds(worker.jobs, worker.context) / worker.jobs

    def _crowding(self, worker: WorkerState) -> float:
        """The seconds of other sessions' work that a session would displace, by moving to a worker fuller than most."""
        turn, tokens = self._demand.turn, self._demand.tokens
        assert turn is not None
        if self.has_history(worker):
            return 0.0
        if turn.home and worker.member.cache is None:  # no index says so, but its home has its history
            return worker.speeds.prompt_seconds(tokens)
        everyone = self._fleet.generators
        least = min(turn.active_tokens.get(other.member.id, 0) / (other.member.kv_tokens or 1) for other in everyone)
        excess = turn.active_tokens.get(worker.member.id, 0) / (worker.member.kv_tokens or 1) - least
        return excess * worker.speeds.prompt_seconds(tokens)

    def _plan(self, worker: WorkerState, taken: _Offer | None, match: Match, near: int) -> PromptPlan:
        """Returns the chosen worker's plan, which names the pool, if any, from which it loads a prefix."""
        if taken:
            return PromptPlan(worker, taken.tokens, taken.source, taken.tokens, match.shared, on_disk=taken.disk_s > 0)
        spec, speeds, cached = worker.member.cache, worker.speeds, match.tokens.get(worker.holder, 0)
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

    def _offers(self, match: Match, token_bytes: float, state_bytes: int) -> dict[str | None, _NodeOffers]:
        """Returns what each node can get: from its own pool and disk, and from the pool and the disk that have most."""
        pools, pooled, stored = self._fleet.pools, dict[str | None, _Offer](), dict[str | None, _Offer]()
        for node, pool in pools.items():
            if in_pool := match.tokens.get(pool.holder, 0):
                pooled[node] = _Offer(in_pool, pool.address)
            if pool.disk and (tokens := match.tokens.get(pool.disk.holder, 0)) > in_pool:
                byte_s, backlog_s = pool.disk.speed
                disk_s = backlog_s + ((tokens - in_pool) * token_bytes + state_bytes) * byte_s
                stored[node] = _Offer(tokens, pool.address, disk_s=disk_s)
        longest = [max(own.values(), key=lambda o: (o.tokens, -o.disk_s)) for own in (pooled, stored) if own]
        found = {}
        for node, pool in pools.items():
            offers = [own[node] for own in (pooled, stored) if node in own]
            near = pooled[node].tokens if node in pooled else 0
            for tokens, source, _, disk_s in longest:
                if tokens > near and source != pool.address:
                    offers.append(_Offer(tokens, source, (tokens - near) * token_bytes + state_bytes, disk_s))
            found[node] = _NodeOffers(near, offers, self._media_bytes[node])
        return found


def encoding_backlog(worker: WorkerState) -> float:
    return worker.embeddings * worker.speeds.encoding


def backlog(worker: WorkerState) -> float:
    """Seconds of prompts and media that the worker has been given and has not computed."""
    speeds = worker.speeds
    return worker.tokens * speeds.token + worker.pairs * speeds.pair + worker.embeddings * speeds.embedding


def gang_gap(worker: WorkerState, targets: Targets) -> float:
    """Returns `Job.gang_gap`.

    That is the ITL target if the gang has streams, or may get one during a long chunk. Otherwise all its ranks cut
    their chunks to the same time, so that none waits for a rank that is deep in a long prompt.
    """
    if (gang := worker.gang) is None:
        return 0.0
    return targets.token_gap if gang.jobs or worker.member.role == "decode" else EFFICIENT_STEP * worker.speeds.step


def runs_in_step(plan: PromptPlan) -> bool:
    """Whether another rank of the worker's gang has prompts for at least as long, so that no step gets longer."""
    gang = plan.worker.gang
    return gang is not None and backlog(plan.worker) + plan.work <= max(map(backlog, gang.ranks))


def stretch(worker: WorkerState, gap: float) -> float:
    """How many times longer prompts take on this worker, since each of its steps also serves its streams."""
    if not worker.streams_beside:
        return 1.0
    speeds, jobs, context = worker.speeds, worker.jobs, worker.context
    return 1 + speeds.step_seconds(jobs, context) / speeds.room(gap, jobs, context)


def waiting(worker: WorkerState) -> float:
    """The worker's present load: its backlog, and one step's time for each of its streams.

    In a gang, a stream counts for more the longer it is. The fullest rank sets the step's time, and the measured times
    hardly show whether its streams or its KV do that.
    """
    streams, gang = float(worker.jobs), worker.gang
    if gang and gang.context:
        streams = (streams + gang.jobs * worker.context / gang.context) / 2
    step = worker.speeds.step_seconds(worker.jobs, worker.context)
    return backlog(worker) + streams * step + _RECENT_WEIGHT * worker.recent
