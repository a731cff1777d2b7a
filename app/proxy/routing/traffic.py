"""Measures the traffic through one proxy, for the autoscaler and `epd profile`. It adds no work per token.

A low-priority request (`priority` above 0) only fills idle time, so it does not count as demand for more workers.
"""

import time
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from hashlib import blake2b
from itertools import groupby
from statistics import median_low
from typing import Protocol

from ray_epd.app.proxy.routing import targets
from ray_epd.app.proxy.routing.route import Demand, Route
from ray_epd.app.proxy.routing.snapshot import Snapshot
from ray_epd.configs.schema import TargetsConfig
from ray_epd.connectors import messages as m
from ray_epd.connectors.messages.traffic import HASH_BYTES, TRACE_BLOCK, Traffic
from ray_epd.connectors.step_time import SHARED_TERMS

_SENT_KEPT = 20_000


class Answering(Protocol):
    @property
    def sent(self) -> int: ...


@dataclass(eq=False, slots=True)
class Metered:
    """The meter's record of one sequence that has not ended yet."""

    request: Answering
    is_demand: bool
    at: float
    routed: tuple[Demand, Route] | None = None  # the demand and the route of its first attempt
    session: str = ""
    counted: int = 0  # output tokens that are already in the sums


class TrafficMeter:
    def __init__(self) -> None:
        self.recent: deque[m.Sent] = deque(maxlen=_SENT_KEPT)
        self._sums: Counter[str] = Counter()  # by the fields of `Traffic`
        self._ttft_targets_s = 0.0
        self._open: dict[Metered, None] = {}
        self._handled = Counter(requests=0, items=0, tokens=0)

    @contextmanager
    def following(self, request: Answering, priority: int, waited: float) -> Iterator[Metered]:
        """Meters one sequence during the block. `waited` is the seconds since the request arrived."""
        self._open[entry := Metered(request, priority <= 0, time.time() - waited)] = None
        try:
            yield entry
        finally:
            del self._open[entry]
            if entry.routed:
                self._count_answer(entry)
                self._sums["ended"] += entry.is_demand
                self.recent.append(_sizes(entry, *entry.routed))

    def routed(self, entry: Metered, demand: Demand, route: Route, first_token: float, fleet: Snapshot) -> None:
        entry.routed, cached = (demand, route), route.prompt.cached
        self._handled["requests"] += 1
        self._handled["items"] += len({item.whole for item in demand.items})
        if entry.is_demand:
            new = [i.embeddings for i in demand.items if i.stop > cached and not fleet.embedding_holders(i.key)]
            sums, tokens = self._sums, demand.tokens - cached
            sums["requests"] += 1
            sums["items"] += len(new)
            sums["embeddings"] += sum(new)
            sums["tokens"] += tokens
            sums["pairs"] += tokens * (demand.tokens + cached) // 2
            self._ttft_targets_s += first_token

    def judged(self, *, within: bool) -> None:
        self._sums["judged"] += 1
        self._sums["missed"] += not within

    def since_last(self) -> Traffic:
        """Returns the traffic since the last call, and resets the sums."""
        self._count_answers()
        waiting = sum(entry.is_demand and not entry.request.sent for entry in self._open)
        traffic = Traffic(**self._sums, first_token=self._ttft_targets_s, waiting=waiting)
        self._sums, self._ttft_targets_s = Counter(), 0.0
        return traffic

    def take(self, fleet: Snapshot, configured: TargetsConfig) -> m.TrafficSample:
        speeds = {role: typical([w.speeds for w in workers]) for role, workers in fleet.workers.items() if workers}
        return m.TrafficSample(self.since_last(), speeds, targets.of(Demand(0), configured, fleet).token_gap)

    def handled(self) -> tuple[int, ...]:
        """Returns the totals of requests, media items and output tokens since the proxy started, of any priority."""
        self._count_answers()
        return tuple(self._handled.values())

    def _count_answers(self) -> None:
        for entry in self._open:
            self._count_answer(entry)

    def _count_answer(self, entry: Metered) -> None:
        if entry.routed and (new := entry.request.sent - entry.counted):
            self._handled["tokens"] += new
            if entry.is_demand:
                self._sums["generated"] += new
                self._sums["context"] += new * (entry.routed[0].tokens + entry.counted + new // 2)
            entry.counted += new


def typical(speeds: list[m.Speeds]) -> m.Speeds:
    """Returns a typical step-time model for several workers.

    For each kind of work, it takes the terms of the median worker among those that have measured that kind.
    """
    found = speeds[0]
    if len(speeds) > 1:
        for part, (main, *_) in SHARED_TERMS.items():
            if measured := {getattr(one, main): one for one in speeds if part not in one.guessed}:
                found = found.taking([part], measured[median_low(measured)])
    return found


def _sizes(entry: Metered, demand: Demand, route: Route) -> m.Sent:
    images = [list(tiles) for _, tiles in groupby(demand.items, key=lambda item: item.tile_of or item.start)]
    sizes = tuple(sum(tile.embeddings for tile in tiles) for tiles in images)
    hashes = b""
    if demand.tokens >= TRACE_BLOCK and (spec := route.prompt.worker.member.cache):
        unit, known = spec.hashing.unit, demand.hashes(spec.hashing)
        places = (-(-end // unit) - 1 for end in range(TRACE_BLOCK, demand.tokens + 1, TRACE_BLOCK))
        hashes = b"".join(
            known[place][-HASH_BYTES:].encode().rjust(HASH_BYTES) for place in places if place < len(known)
        )
    offsets = tuple(tiles[0].start for tiles in images)
    keys = tuple(blake2b(tiles[0].whole.encode(), digest_size=HASH_BYTES).digest() for tiles in images)
    seconds = time.time() - entry.at
    return m.Sent(
        entry.at, demand.tokens - sum(sizes), entry.counted, sizes, hashes, offsets, keys, seconds, entry.session
    )
