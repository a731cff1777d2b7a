"""A worker's traffic with the pool on its node, for embeddings. Every lease ends with the job's exit stack."""

import asyncio
import logging
import os
from contextlib import AsyncExitStack
from pathlib import Path
from uuid import uuid4

from msgspec.structs import replace

from ray_epd.actors.pool_access import PoolAccess
from ray_epd.actors.ranks import Ranks
from ray_epd.connectors import messages as m
from ray_epd.connectors.wire import CallError, Link, expect

logger = logging.getLogger(__name__)


class Embeddings:
    def __init__(self, ranks: Ranks, pools: PoolAccess, *, inline: bool) -> None:
        self._ranks, self._pools, self._inline = ranks, pools, inline

    async def borrow(self, held: AsyncExitStack, job: m.Job) -> dict[str, m.Extent]:
        """Those of the job's embeddings that could be had."""
        if job.pool is None or not job.borrow:
            return {}
        keys = {pool: [key for key in job.borrow if job.borrow[key] == pool] for pool in job.borrow.values()}
        extents = await self._pools.borrow(held, job.pool, keys, job.attempt)
        return {key: _with_data(extent) for key, extent in extents.items()} if self._inline else extents

    async def publish(self, held: AsyncExitStack, job: m.Job, seconds: float) -> m.Published:
        """Stores what the engine has computed for the job in so many seconds, as far as the pool has room."""
        sizes = {}
        for name, key in job.publish.items():
            for exporter in self._ranks.exporters:
                try:
                    if job.pool and isinstance(shape := await exporter.call(m.Inspect(name)), m.Shape):
                        shape = replace(shape, worth=max(seconds, 1e-3) / len(job.publish) / shape.nbytes)
                        reserve = m.Reserve(uuid4().hex, {key: shape}, job.attempt)
                        await self._store(held, job.pool, exporter, name, reserve)
                        sizes[key] = shape.nbytes
                        break
                except (CallError, OSError) as error:
                    logger.warning("An embedding was not stored, and will be computed again: %s", error)
        await self.forget(job)
        return m.Published(sizes)

    async def forget(self, job: m.Job) -> None:
        forget = m.Forget(tuple(job.publish))
        await asyncio.gather(*(exporter.call(forget, timeout=None) for exporter in self._ranks.exporters))

    async def _store(self, held: AsyncExitStack, address: m.Address, rank: Link, name: str, reserve: m.Reserve) -> None:
        pool, room = await self._pools.reserve(held, address, reserve)
        if not room:
            raise CallError("the pool has no room for it; raise `transfer.pool_size`")
        (extent,) = room.values()
        with rank.open(m.Export(name, extent)) as export:
            try:
                expect(m.Extent, await export.next(timeout=None))
            except asyncio.CancelledError:
                await export.next(timeout=None)  # the room must stay ours until the rank has stopped writing
                raise
        await pool.call(m.Commit(reserve.ticket))


def _with_data(extent: m.Extent) -> m.Extent:
    with Path(extent.path).open("rb") as pool:
        return replace(extent, data=os.pread(pool.fileno(), extent.shape.nbytes, extent.offset))
