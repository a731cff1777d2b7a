"""One rank's part in the prefix cache: it copies pages between its cache and the node's pool, beside the steps."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass

import numpy as np
import torch

from ray_epd.connectors import messages as m
from ray_epd.connectors.device.memory import Memory
from ray_epd.connectors.device.page_copier import PageCopier, Pages
from ray_epd.connectors.device.streams import SideStream, mark
from ray_epd.connectors.layout.copies import Ints
from ray_epd.connectors.layout.layout import Layout
from ray_epd.connectors.layout.page_format import PageFormat, Share
from ray_epd.connectors.layout.planes import Cache
from ray_epd.connectors.ranks.kv_reader import report
from ray_epd.connectors.rpc.rank_link import RankLink
from ray_epd.connectors.rpc.wire import Caller, expect


@dataclass(frozen=True)
class Blocks:
    groups: Ints
    ids: Ints


@dataclass(frozen=True)
class _ComputedBlocks:
    blocks: Blocks
    kernels: torch.Event | None


class PrefixRank:
    def __init__(self, worker: m.Address, engine: int, ranks: int, layout: Layout, caches: Iterable[Cache]) -> None:
        self._cache = Memory(caches)
        self._saves: dict[str, asyncio.Future[_ComputedBlocks]] = defaultdict(asyncio.Future)
        self._saved: list[str] = []
        self._loads: dict[str, Future[bool]] = {}
        self._copier = PageCopier(self._cache)
        self._worker = RankLink(worker, self._handle, SideStream(self._cache.device).enter)
        self._share = self._worker.start(self._introduce(m.JoinPrefixRanks(m.Rank(engine, layout, ""), ranks)))

    def save(self, save: str, blocks: Blocks) -> None:
        """Call once the step that fills the blocks is queued. The worker says where they go."""

        async def offer(computed: _ComputedBlocks) -> None:
            self._saves[save].set_result(computed)

        self._worker.start(offer(_ComputedBlocks(blocks, mark(self._cache.device))))

    def load(self, job: str, tokens: int, blocks: Blocks, path: str, offsets: Sequence[int]) -> None:
        async def load(computed: _ComputedBlocks) -> bool:
            loaded = await self._copy(job, tokens, computed, path, offsets)
            await self._worker.link.call(loaded, timeout=None)
            return loaded.error is None

        self._loads[job] = self._worker.start(load(_ComputedBlocks(blocks, mark(self._cache.device))))

    def take_saved(self) -> list[str]:
        return [self._saved.pop() for _ in range(len(self._saved))]

    def take_loaded(self) -> dict[str, bool]:
        return {job: self._loads.pop(job).result() for job, load in list(self._loads.items()) if load.done()}

    async def _introduce(self, rank: m.JoinPrefixRanks) -> Share:
        ranks = expect(m.RankList, await self._worker.link.call(rank, timeout=None)).ranks
        return PageFormat([other.layout for other in ranks]).share(rank.rank.layout)

    async def _handle(self, message: m.Message, _: Caller) -> m.Message:
        write = expect(m.WritePages, message)
        computed = await self._saves[write.id]
        try:
            return await self._copy(write.id, 0, computed, write.path, write.offsets)
        finally:
            del self._saves[write.id]
            self._saved.append(write.id)

    async def _copy(
        self, name: str, tokens: int, computed: _ComputedBlocks, path: str, offsets: Sequence[int | None]
    ) -> m.Loaded:
        """Loads so many tokens, or saves if there are none. Blocks without an offset are left out."""

        async def copy() -> int:
            chosen = [index for index, offset in enumerate(offsets) if offset is not None]
            places = np.array([offsets[index] for index in chosen], np.int64)
            pages = Pages(computed.blocks.groups[chosen], computed.blocks.ids[chosen], path, places)
            start = self._copier.load if tokens else self._copier.save
            return await asyncio.wrap_future(start(await asyncio.wrap_future(self._share), pages, computed.kernels))

        return await report(name, m.POOL, tokens, copy())
