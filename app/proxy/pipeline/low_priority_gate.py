"""Holds back low-priority requests (`priority` above 0), so that decode always has room for other requests.

A worker's queue lets an urgent prompt go first, but a running stream keeps its slot, its KV and its share of each step.
So a low-priority request is admitted only while decode's slots, KV cache and step time are all below `_MAX_SHARE` of
their limits.

Waiting requests are ordered by `actors/scheduling/queue.py`, like the jobs at a worker. Tenants share decode's stream
slots (*places*): a free one goes to the tenant that holds the fewest for its weight.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass

from ray_epd.actors.scheduling.queue import JobQueue, Waiter
from ray_epd.app.proxy.pipeline.deadline import Origin
from ray_epd.app.proxy.pipeline.request import Request
from ray_epd.app.proxy.routing.load import FleetView
from ray_epd.app.proxy.routing.snapshot import WorkerState
from ray_epd.connectors.messages import Member, Speeds
from ray_epd.connectors.step_time import GAP_SHARE

_MAX_SHARE = 0.85
_RECHECK_S = 0.02
_ASSUMED_OUTPUT_TOKENS = 256  # a request's estimated length, until it has ended


@dataclass(eq=False)
class _GatedRequest:
    request: Request
    gap: float  # its ITL target, in seconds
    until_end: ExitStack
    granted: asyncio.Future[None]


class LowPriorityGate:
    def __init__(self, view: FleetView) -> None:
        self._view = view
        self._queue: JobQueue[_GatedRequest] = JobQueue()
        self._admitted: dict[_GatedRequest, Request] = {}
        self._recheck: asyncio.TimerHandle | None = None

    @asynccontextmanager
    async def admitted(self, request: Request, gap: float, origin: Origin) -> AsyncIterator[None]:
        """Waits for the request's turn, and for room on decode.

        If no other low-priority request is running, it is admitted however full decode is.
        """
        with ExitStack() as until_end:
            gated = _GatedRequest(request, gap, until_end, asyncio.get_running_loop().create_future())
            workers = self._workers()
            speeds, places = (workers[0].speeds, _places(request, workers[0].member)) if workers else (Speeds(), 1)
            seconds = places * _ASSUMED_OUTPUT_TOKENS * speeds.step
            waiter = Waiter(
                gated, seconds, priority=origin.priority, tenant=origin.tenant, weight=origin.weight, places=places
            )
            until_end.callback(self._admit)
            until_end.callback(self._queue.discard, waiter)
            self._queue.add(waiter)
            self._admit()
            await gated.granted
            yield

    def _admit(self) -> None:
        """Admits waiting requests until the next one does not fit.

        The request that does not fit may be overtaken, but only by a tenant that has used less decode time than its
        own. So a large request cannot starve, and it holds up the others only once its tenant has used the least.
        """
        loop = asyncio.get_running_loop()
        if self._recheck:
            self._recheck.cancel()
        while self._queue:
            waiter = self._queue.next(loop.time())
            if not (fits := self._fits(waiter.value)):
                waiter = self._queue.next(loop.time(), by_places=False)
            if (gated := waiter.value).granted.cancelled():
                self._queue.discard(waiter)
            elif not (fits or self._fits(gated)):
                # poll, since nothing tells us when other streams end
                self._recheck = loop.call_later(_RECHECK_S, self._admit)
                return
            else:
                gated.until_end.callback(self._ended, waiter, loop.time(), self._queue.serve(waiter))
                self._admitted[gated] = gated.request
                gated.granted.set_result(None)

    def _fits(self, gated: _GatedRequest) -> bool:
        return not self._admitted or self._has_room(gated.request, gated.gap)

    def _ended(self, waiter: Waiter[_GatedRequest], began: float, charge: Callable[[float], None]) -> None:
        del self._admitted[waiter.value]
        charge(waiter.places * (asyncio.get_running_loop().time() - began))

    def _workers(self) -> Sequence[WorkerState]:
        ready = self._view.snapshot().workers
        return ready["decode"] or ready["prefill"]

    def _has_room(self, request: Request, gap: float) -> bool:
        """Returns whether decode has room for the request.

        Admitted requests that have no token yet count as if they were already spread evenly over the decode workers.
        """
        if not (workers := self._workers()):
            return False
        coming = [other.demand.tokens for other in (request, *self._admitted.values()) if not other.sent]
        streams, tokens = sum(worker.jobs for worker in workers) + len(coming), sum(coming)
        context = sum(worker.context for worker in workers) + tokens
        cached = sum(worker.cache_used * worker.member.kv_tokens for worker in workers) + tokens
        speeds, count = workers[0].speeds, len(workers)
        # A step may always take twice as long as an empty step. Otherwise an ITL target that even an idle worker misses
        # would hold requests back for nothing.
        longest_step = max(_MAX_SHARE * GAP_SHARE * gap, 2 * speeds.step)
        return (
            streams <= _MAX_SHARE * sum(worker.member.limits.streams for worker in workers)
            and cached <= _MAX_SHARE * (sum(worker.member.kv_tokens for worker in workers) or float("inf"))
            and speeds.step_seconds(streams // count, context // count) <= longest_step
        )


def _places(request: Request, worker: Member) -> int:
    """Returns how many streams the request counts as: several if its prompt exceeds one stream's share of the KV."""
    return max(1, round(request.demand.tokens * worker.limits.streams / worker.kv_tokens)) if worker.kv_tokens else 1
