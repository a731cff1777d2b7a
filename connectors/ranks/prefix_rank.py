"""One rank's part in the prefix cache: it copies pages between its cache and the node's pool, beside the steps."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass

import numpy as np
import torch
from msgspec.structs import asdict

from ray_epd.connectors import messages as m
from ray_epd.connectors.device.memory import Memory
from ray_epd.connectors.device.page_copier import PageCopier, Pages
from ray_epd.connectors.device.streams import SideStream, mark
from ray_epd.connectors.layout.copies import Ints
from ray_epd.connectors.layout.layout import Layout
from ray_epd.connectors.layout.page_format import PageFormat, Share
from ray_epd.connectors.layout.planes import Cache
from ray_epd.connectors.ranks.kv_reader import outcome
from ray_epd.connectors.rpc.rank_link import RankLink
from ray_epd.connectors.rpc.wire import Caller, UnknownMessageError, expect

_Direction = Callable[[Share, Pages, torch.Event | None], Future[int]]  # the copier's `load` or `save`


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
            copied = await outcome(f"The prefix of job {job}", self._copy(self._copier.load, computed, path, offsets))
            loaded = m.PrefixLoaded(job=job, tokens=tokens, **asdict(copied))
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

    async def _handle(self, write: m.Message, _: Caller) -> m.Copied:
        if not isinstance(write, m.WritePages):
            raise UnknownMessageError(write)
        computed = await self._saves[write.save]
        try:
            copy = self._copy(self._copier.save, computed, write.path, write.offsets)
            return await outcome(f"The pages of save {write.save}", copy)
        finally:
            del self._saves[write.save]
            self._saved.append(write.save)

    async def _copy(
        self, direction: _Direction, computed: _ComputedBlocks, path: str, offsets: Sequence[int | None]
    ) -> int:
        """Leaves out the blocks that have no offset in the pool. Returns the bytes copied."""
        chosen = [index for index, offset in enumerate(offsets) if offset is not None]
        places = np.array([offsets[index] for index in chosen], np.int64)
        pages = Pages(computed.blocks.groups[chosen], computed.blocks.ids[chosen], path, places)
        share = await asyncio.wrap_future(self._share)
        return await asyncio.wrap_future(direction(share, pages, computed.kernels))
