"""A node's pool with the production book-keeping, but no data. A copy from another node is simulated as a delay."""

import asyncio
import logging
import mmap
import os
from collections.abc import Mapping
from contextlib import AsyncExitStack
from typing import cast

from ray_epd.actors.worker.embeddings import Embeddings, Encoded
from ray_epd.app.planner.simulator.simulation_config import Disk
from ray_epd.app.planner.simulator.timed.disk import TimedDisk
from ray_epd.app.planner.simulator.timed.proxy import SEEN_ONCE, ChatReference
from ray_epd.connectors import messages as m
from ray_epd.connectors.layout.copies import Copies
from ray_epd.connectors.pool.disk import tier
from ray_epd.connectors.pool.pool import Entry, Pool
from ray_epd.connectors.pool.server import PoolServer
from ray_epd.connectors.rpc.wire import Peers, expect
from ray_epd.connectors.transports.mooncake import Mooncake

_EXTENT = m.Extent(path=os.devnull, offset=0, shape=m.Shape("uint8", (), 0, 0.0), endpoint=None, address=0)
_UNCLAIMED, _FOUND = m.Claimed(None), m.Extents({SEEN_ONCE: _EXTENT})


class _TimedTransport:
    endpoint = "simulated"

    def __init__(self, byte_seconds: float) -> None:
        self._byte_seconds = byte_seconds

    def register(self, regions: object) -> None:
        pass

    async def read(self, endpoint: str, copies: Copies) -> None:
        await asyncio.sleep(copies.nbytes * self._byte_seconds)

    async def settled(self, copies: Copies) -> None:
        pass


class TimedPool(PoolServer):
    def __init__(self, node: str, capacity: int, byte_seconds: float, disk: Disk | None = None) -> None:
        super().__init__(mmap.PAGESIZE, cast(Mooncake, _TimedTransport(byte_seconds)))
        self.node, self._pool = node, Pool(capacity)
        self.disk = disk and TimedDisk(disk)
        if disk and (storage := self.disk):
            logging.getLogger(tier.__name__).disabled = True  # a simulated disk's troubles show in the results
            self.add_disk(lambda _: storage, disk.size)

    @staticmethod
    def at_once(message: m.Message) -> m.Message | None:
        """Answers a claim or lease of a single-use image directly, or returns None for any other message.

        A claim keeps other requests from encoding the same image, and a lease keeps its embedding from being evicted.
        No other request has a single-use image, so the pool need not track either.
        """
        if type(message) is m.Claim and message.key.startswith(SEEN_ONCE):
            return _UNCLAIMED
        if type(message) is m.Lease and message.keys and message.keys[0].startswith(SEEN_ONCE):
            return _FOUND
        return None

    def _extent(self, entry: Entry) -> m.Extent:
        """Returns an extent in the null device, since workers open the path but read nothing."""
        endpoint = _TimedTransport.endpoint
        return m.Extent(
            path=os.devnull, offset=entry.offset, shape=entry.shape, endpoint=endpoint, address=entry.offset
        )


class TimedEmbeddings(Embeddings):
    """Simulates the time to copy embeddings. An embedding takes room in the pool only if its image repeats."""

    def __init__(self, speeds: m.Speeds, pool: m.Address) -> None:
        self._speeds, self._pool_address, self._peers = speeds, pool, Peers()

    async def borrow(self, held: AsyncExitStack, job: m.Job) -> dict[str, m.Extent]:
        """Sleeps once for all copies: into a pool, across nodes if needed, and onto the device."""
        if job.borrow and not job.kv:
            sizes, copy, link = cast(ChatReference, job.request).chat.demand.media, self._speeds.copy, self._speeds.link
            await asyncio.sleep(
                sum(sizes[k] * (2 * copy + link * (at != self._pool_address)) for k, at in job.borrow.items())
            )
        return dict.fromkeys(job.borrow, _EXTENT)

    async def computed(self, job: m.Job) -> dict[str, Encoded]:
        return {}

    async def publish(
        self, held: AsyncExitStack, job: m.Job, computed: Mapping[str, Encoded], seconds: float
    ) -> m.Published:
        sizes = cast(ChatReference, job.request).chat.demand.media
        published = {key: sizes[key] for key in job.publish.values()}
        ticket = f"{job.id}/images"  # the bare job id is taken: it is the ticket under which the job's prefix is saved
        worth = max(seconds, 1e-3) / sum(published.values())
        if kept := {
            key: m.Shape("uint8", (n,), n, worth) for key, n in published.items() if not key.startswith(SEEN_ONCE)
        }:
            call = held.enter_context(await self._peers.open(self._pool_address, m.Reserve(ticket, kept, job.attempt)))
            room = expect(m.Extents, await call.next(timeout=None)).found
            await self._peers.call(self._pool_address, m.Commit(ticket))
            published = {key: nbytes for key, nbytes in published.items() if key in room or key not in kept}
        return m.Published(published)

    async def forget(self, job: m.Job) -> None:
        pass
