"""Where KV waits that was sent before decode had pages for it: in the device buffer, or else in the node's pool."""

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
    """A copy of parts of the source ranks' memory. Reading it looks like reading them.

    Use it on the loop of a RankLink, whose threads have the device.
    """

    def __init__(self, room: torch.Tensor, parts: Mapping[str, Copies], cache: Memory) -> None:
        self._memory, self._cache = Memory([room]), cache
        self._parts: dict[str, Copies] = {}
        address = room.data_ptr()
        for endpoint, part in parts.items():
            self._parts[endpoint] = Copies(part.source, part.packed(address), part.size)
            address += part.nbytes
        self._reads: list[asyncio.Future[int]] = []

    async def fill(self, transport: P2P) -> None:
        for endpoint, part in self._parts.items():
            await transport.read(endpoint, part, self._memory)

    async def read(self, endpoint: str, copies: Copies) -> None:
        part = self._parts[endpoint]
        index = np.searchsorted(part.source, copies.source, "right") - 1
        offset = copies.source - part.source[index]
        if (index < 0).any() or (offset + copies.size > part.size[index]).any():
            raise TransferError("decode needs a page that prefill did not send")
        local = Copies(part.target[index] + offset, copies.target, copies.size)
        self._reads.append(asyncio.ensure_future(asyncio.to_thread(crossing.copy, self._memory, self._cache, [local])))
        await self._reads[-1]

    async def drain(self) -> None:
        await asyncio.gather(*self._reads, return_exceptions=True)


class SpoolRoom:
    """The connector grants the credit. Offsets are our own, so a restarted connector cannot hand one out twice."""

    def __init__(self, buffer: torch.Tensor) -> None:
        self._buffer, self._name = buffer, uuid4().hex
        self._allocator = Allocator(buffer.numel())
        self._pools, self._pool = Peers(watched=False), PoolMap()

    async def take(self, held: ExitStack, pool: m.Address, nbytes: int) -> torch.Tensor | None:
        """`nbytes` that are ours until `held` closes, or None if buffer and pool are full."""
        offset = self._allocator.allocate(nbytes)
        with ExitStack() as on_device:
            if offset is not None:
                on_device.callback(self._allocator.free, offset)
            credit = m.Credit(self._name, 0 if offset is None else self._buffer.numel(), nbytes)
            grant = await held.enter_context(await self._pools.open(pool, credit)).next()
            if isinstance(grant, m.Granted) and offset is not None:
                held.push(on_device.pop_all())
                return self._buffer.narrow(0, offset, nbytes)
        if not isinstance(grant, m.Extent):
            return None
        return self._pool.open(grant.path).narrow(0, grant.offset, nbytes)
