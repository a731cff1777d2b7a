"""The real KV and prefix ranks, with the world's loop for their threads and doubles for what moves their bytes."""

import asyncio
import mmap
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch

from ray_epd.connectors import messages as m
from ray_epd.connectors.device.page_copier import Moved
from ray_epd.connectors.layout.copies import Copies, TransferError, UnsettledError
from ray_epd.connectors.ranks.kv_rank import KVRank
from ray_epd.connectors.ranks.kv_reader import KVReader
from ray_epd.connectors.ranks.prefix_rank import PrefixRank
from ray_epd.connectors.ranks.spool import SpoolRoom
from ray_epd.connectors.rpc.wire import dial


def bytes_at(memory, address, size):
    """A view of some bytes of an array. They must lie within it."""
    start = address - memory.ctypes.data
    assert 0 <= start <= len(memory) - size, "a copy reaches outside its memory"
    return memory[start : start + size]


def map_pool(path):
    with Path(path).open("r+b") as file:
        return np.frombuffer(mmap.mmap(file.fileno(), 0), np.uint8)


class Transport:
    """Copies piece by piece between arrays of bytes. Some reads fail, at the cluster's `failure_rate`."""

    def __init__(self, cluster, process, endpoint, memory=None):
        self.cluster, self.world, self.process = cluster, cluster.world, process
        self.endpoint, self.memory = endpoint, memory
        cluster.transports[endpoint] = self

    def _begin(self, endpoint):
        """Returns the peer's memory, and whether this read is to fail."""
        source = self.cluster.transports[endpoint]
        if source.process.dead:
            raise TransferError("refused")
        return source.memory, self.world.rng.random() < self.cluster.failure_rate

    async def _copy(self, source, copies, target, delay=0):
        for origin, place, size in zip(copies.source, copies.target, copies.size, strict=True):
            await asyncio.sleep(delay * self.world.rng.random() + self.world.latency())
            bytes_at(target, place, size)[:] = bytes_at(source, origin, size)


class Mooncake(Transport):
    """A read that fails or is cancelled goes on writing for a while."""

    name = "simulated"

    def __init__(self, *args):
        super().__init__(*args)
        self._reads = []

    def register(self, regions):
        pass

    async def read(self, endpoint, copies):
        source, failing = self._begin(endpoint)
        copy = asyncio.create_task(self._copy(source, copies, self.memory, 2 if failing else 0))
        self._reads.append((copy, set(copies.target)))
        if failing:
            raise UnsettledError("timed out")
        await asyncio.shield(copy)

    async def settled(self, copies):
        if reads := [copy for copy, targets in self._reads if not targets.isdisjoint(copies.target)]:
            await asyncio.wait(reads)


class P2P(Transport):
    """A read that fails has written some of its pieces, and writes no more."""

    name = "p2p"

    async def read(self, endpoint, copies, into=None):
        source, failing = self._begin(endpoint)
        target = into.at(*next(iter(into.regions.items()))).numpy() if into else self.memory
        await self._copy(source, copies[: len(copies) // 2] if failing else copies, target)
        if failing:
            raise TransferError("the channel broke")

    async def settled(self, copies):
        pass


class PageCopier:
    """Copies between a cache and a pool, each piece at a time of its own."""

    def __init__(self, process, cache):
        self.process, self.cache = process, cache

    def save(self, share, pages, _):
        return asyncio.create_task(self._copy(share, pages, to_pool=True))

    def load(self, share, pages, _):
        return asyncio.create_task(self._copy(share, pages, to_pool=False))

    async def _copy(self, share, pages, to_pool):
        if not len(pages.blocks):
            return Moved()
        pool = map_pool(pages.path)
        copies = Copies.join(list(share.batches(pages.groups, pages.blocks, pool.ctypes.data + pages.offsets, 1)))
        for block, page, size in zip(copies.source, copies.target, copies.size, strict=True):
            await asyncio.sleep(self.process.world.latency())
            ours, theirs = bytes_at(self.cache, block, size), bytes_at(pool, page, size)
            (theirs if to_pool else ours)[:] = ours if to_pool else theirs
        return Moved(copies.nbytes)


async def _rank_link(worker, handler):
    return SimpleNamespace(link=await dial(worker, handler, watched=False), start=asyncio.create_task)


class LoopKVRank(KVRank):
    def __init__(self, layout, cache, transport, spool_bytes):
        self._cache, self._loads, self._spools = cache, {}, {}
        self._layout, self._p2p, self._reader = layout, transport, KVReader(layout, transport)
        self._room = SpoolRoom(torch.empty(spool_bytes, dtype=torch.uint8))
        self._room._pool = SimpleNamespace(open=lambda path: torch.from_numpy(map_pool(path)))

    async def join(self, worker):
        self._worker = await _rank_link(worker, self._handle)
        await self.call(m.Rank(self._layout, self._p2p.endpoint))

    def call(self, message, timeout=None):
        return self._worker.link.call(message, timeout)

    def arrival(self, load):
        self.start(load)
        return self._loads.pop(load.job)

    def holdings(self):
        return len(self._spools) + self._room._allocator.used + len(self._reader._settling)


class LoopPrefixRank(PrefixRank):
    def __init__(self, layout, cache, copier):
        self._layout, self._cache, self._copier = layout, cache, copier
        self._saves, self._saved, self._loads = defaultdict(asyncio.Future), [], {}

    async def join(self, worker, ranks):
        self._worker = await _rank_link(worker, self._handle)
        self._share = asyncio.create_task(self._introduce(m.JoinPrefixRanks(m.Rank(self._layout, ""), ranks)))
        await self._share

    def arrival(self, job, *what):
        self.load(job, *what)
        return self._loads.pop(job)

    def holdings(self):
        return len(self._saves)
