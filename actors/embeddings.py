"""A worker's traffic with the pool on its node. Every lease ends with the job's exit stack."""

import asyncio
import logging
import os
from contextlib import AsyncExitStack, suppress
from uuid import uuid4

from msgspec.structs import replace

from ray_epd.actors.ranks import Ranks
from ray_epd.connectors import messages as m
from ray_epd.connectors.wire import CallError, Link, Peers, expect

logger = logging.getLogger(__name__)

_FETCH_TIMEOUT_S = 30.0


class Embeddings:
    def __init__(self, ranks: Ranks, *, inline: bool) -> None:
        self._ranks, self._inline = ranks, inline
        self._pools = Peers(watched=False)  # an engine goes on reading while this process stalls

    async def borrow(self, held: AsyncExitStack, job: m.Job) -> dict[str, m.Extent]:
        """Those of the job's embeddings that could be had, readable even if the pool's actor dies."""
        if job.pool is None or not job.borrow:
            return {}
        extents = {}
        with suppress(CallError, OSError):
            pool = await self._pools.link(job.pool)
            leases = {
                key: held.enter_context(pool.open(m.Lease(key, None if source == job.pool else source)))
                for key, source in job.borrow.items()
            }
            fd = None
            for key, lease in leases.items():
                if isinstance(extent := await lease.next(_FETCH_TIMEOUT_S), m.Extent):
                    if fd is None:
                        held.callback(os.close, fd := os.open(extent.path, os.O_RDONLY))
                    data = os.pread(fd, extent.shape.nbytes, extent.offset) if self._inline else None
                    extents[key] = replace(extent, path=f"/proc/{os.getpid()}/fd/{fd}", data=data)
        return extents

    async def publish(self, held: AsyncExitStack, job: m.Job) -> m.Published:
        """Stores what the engine has computed for the job, as far as the pool has room."""
        sizes = {}
        for name, key in job.publish.items():
            for exporter in self._ranks.exporters:
                try:
                    if job.pool and isinstance(shape := await exporter.call(m.Inspect(name)), m.Shape):
                        await self._store(held, await self._pools.link(job.pool), exporter, name, key, shape)
                        sizes[key] = shape.nbytes
                        break
                except CallError as error:
                    logger.warning("An embedding was not stored, and will be computed again: %s", error)
        await self.forget(job)
        return m.Published(sizes)

    async def forget(self, job: m.Job) -> None:
        forget = m.Forget(tuple(job.publish))
        await asyncio.gather(*(exporter.call(forget, timeout=None) for exporter in self._ranks.exporters))

    async def _store(self, held: AsyncExitStack, pool: Link, rank: Link, name: str, key: str, shape: m.Shape) -> None:
        ticket = uuid4().hex
        extent = await held.enter_context(pool.open(m.Reserve(ticket, key, shape))).next()
        if not isinstance(extent, m.Extent):
            raise CallError(f"the pool has no room for {shape.nbytes} bytes; raise `transfer.pool_size`")
        with rank.open(m.Export(name, extent)) as export:
            try:
                expect(m.Extent, await export.next(timeout=None))
            except asyncio.CancelledError:
                await export.next(timeout=None)  # the room must stay ours until the rank has stopped writing
                raise
        await pool.call(m.Commit(ticket))
