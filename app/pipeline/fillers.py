"""Holds back requests with a `priority` above 0, so that decode always has room for others.

The workers' queues let an urgent prompt pass, but a stream that has begun keeps its place, its KV and its part of each
step. So such requests may fill only most of each of the three.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from ray_epd.app.pipeline.request import Request
from ray_epd.app.routing.load import FleetView
from ray_epd.connectors.messages.speeds import GAP_SHARE

_MOST = 0.85
_RECHECK_S = 0.02


class Fillers:
    def __init__(self, view: FleetView) -> None:
        self._view = view
        self._admitted: dict[int, Request] = {}
        self._line = asyncio.Lock()

    @asynccontextmanager
    async def admitted(self, request: Request, gap: float) -> AsyncIterator[None]:
        """Waits for room, in the order of arrival. One is always let in, so that none starves."""
        async with self._line:
            while self._admitted and not self._has_room(request, gap):
                await asyncio.sleep(_RECHECK_S)
        self._admitted[id(request)] = request
        try:
            yield
        finally:
            del self._admitted[id(request)]

    def _has_room(self, request: Request, gap: float) -> bool:
        """Counts those that are on their way to decode as if they were there, spread evenly."""
        ready = self._view.snapshot().workers
        if not (workers := ready["decode"] or ready["prefill"]):
            return False
        coming = [other.demand.tokens for other in (request, *self._admitted.values()) if not other.sent]
        streams, tokens = sum(worker.jobs for worker in workers) + len(coming), sum(coming)
        context = sum(worker.context for worker in workers) + tokens
        cached = sum(worker.cache_used * worker.member.kv_tokens for worker in workers) + tokens
        speeds, count = workers[0].speeds, len(workers)
        longest_step = max(_MOST * GAP_SHARE * gap, 2 * speeds.step)  # a gap that no step can keep protects nobody
        return (
            streams <= _MOST * sum(worker.member.limits.streams for worker in workers)
            and cached <= _MOST * (sum(worker.member.kv_tokens for worker in workers) or float("inf"))
            and speeds.step_seconds(streams // count, context // count) <= longest_step
        )
