"""Holds the KV that p2p's put modes prefetch before decode has pages for it, in the device buffer or the pool."""

import asyncio
from collections.abc import Mapping
from contextlib import ExitStack
from uuid import uuid4

import numpy as np
import torch

from ray_epd.connectors import messages as m
from ray_epd.connectors.device import crossing
from ray_epd.connectors.device.memory import Memory
from ray_epd.connectors.device.pool_map import PoolMap
from ray_epd.connectors.layout.copies import Copies, TransferError
from ray_epd.connectors.pool.allocator import Allocator
from ray_epd.connectors.rpc.wire import Peers
from ray_epd.connectors.transports.p2p import P2P


class Spool:
    """A local copy of parts of the prefill ranks' memory. Like a transport, `read` takes addresses in those ranks.

    `room` must stay reserved from `fill` until `drain` has returned. Use the spool on a RankLink's event loop, whose
    threads have the rank's device set.
    """

    def __init__(
        self, room: torch.Tensor, parts: Mapping[str, Copies], cache: Memory, *, compare_bytes: bool = False
    ) -> None:
        self.memory, self._cache, self._compare_bytes = Memory([room]), cache, compare_bytes
        # By endpoint: the copies from that rank's addresses, which are sorted, to addresses in `room`.
        self.parts: dict[str, Copies] = {}
        address = room.data_ptr()
        for endpoint, part in parts.items():
            self.parts[endpoint] = Copies(part.source, part.packed(address), part.size)
            address += part.nbytes
        self._reads: list[asyncio.Future[None]] = []
        self._draining = False

    async def fill(self, transport: P2P) -> None:
        """Fetches the parts. Do not read them unless prefill has confirmed afterwards that it still held its pages."""
        for endpoint, part in self.parts.items():
            await transport.read(endpoint, part, self.memory)

    async def read(self, endpoint: str, copies: Copies) -> None:
        """Carries out copies that were planned from `endpoint` to the cache, but takes the bytes from the spool."""
        if self._draining:
            raise TransferError("the prefetched KV has been given up")
        part = self.parts[endpoint]
        index = np.searchsorted(part.source, copies.source, "right") - 1  # the spooled piece that contains each copy
        offset = copies.source - part.source[index]
        if (index < 0).any() or (offset + copies.size > part.size[index]).any():
            raise TransferError("decode needs a page that prefill did not send")
        local = Copies(part.target[index] + offset, copies.target, copies.size)
        self._reads.append(asyncio.ensure_future(asyncio.to_thread(self._copy, local)))
        await asyncio.shield(self._reads[-1])  # a cancelled read still has its thread, for which `drain` must wait

    def _copy(self, local: Copies) -> None:
        crossing.copy(self.memory, self._cache, [local])
        if self._compare_bytes:
            crossing.compare(self.memory, self._cache, [local])

    async def drain(self) -> None:
        """Waits for the reads that have been started, and refuses later ones."""
        self._draining = True
        await asyncio.gather(*self._reads, return_exceptions=True)


class SpoolRoom:
    """Finds room for spools: in this rank's buffer if the node's connector grants it, or else in the pool.

    The connector only counts the buffer's bytes. We allocate the offsets, so a connector that restarts and loses its
    counts cannot cause two spools to overlap.
    """

    def __init__(self, buffer: torch.Tensor) -> None:
        self._buffer, self._name = buffer, uuid4().hex
        self._allocator = Allocator(buffer.numel())
        self._pools, self._pool = Peers(watched=False), PoolMap()

    async def take(self, held: ExitStack, pool: m.Address, nbytes: int) -> torch.Tensor | None:
        """Returns `nbytes` that are the caller's until `held` closes, or None if buffer and pool are both full."""
        offset = self._allocator.allocate(nbytes)
        with ExitStack() as on_device:
            if offset is not None:
                on_device.callback(self._allocator.free, offset)
            capacity = 0 if offset is None else self._buffer.numel()  # with 0, the connector can only offer the pool
            credit = m.Credit(self._name, capacity, nbytes)
            grant = await held.enter_context(await self._pools.open(pool, credit)).next()
            if isinstance(grant, m.Granted) and offset is not None:
                held.push(on_device.pop_all())  # the buffer's bytes are now freed with `held`, not on leaving here
                return self._buffer.narrow(0, offset, nbytes)
        if not isinstance(grant, m.Extent):
            return None
        return self._pool.open(grant.path).narrow(0, grant.offset, nbytes)
