"""One rank's part in the prefix cache: it copies pages between its cache and the node's pool, in the background."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass

import numpy as np
import torch
from msgspec.structs import asdict, replace

from ray_epd.connectors import messages as m
from ray_epd.connectors.device.memory import Memory
from ray_epd.connectors.device.page_copier import Moved, PageCopier, Pages
from ray_epd.connectors.device.streams import SideStream, mark
from ray_epd.connectors.layout.copies import Ints
from ray_epd.connectors.layout.layout import Layout
from ray_epd.connectors.layout.page_format import PageFormat, Share
from ray_epd.connectors.layout.planes import Cache
from ray_epd.connectors.ranks.kv_reader import outcome
from ray_epd.connectors.rpc.rank_link import RankLink
from ray_epd.connectors.rpc.wire import Caller, UnknownMessageError, expect

_Direction = Callable[[Share, Pages, torch.Event | None], Future[Moved]]  # the copier's `load` or `save`


@dataclass(frozen=True)
class Blocks:
    """Block `ids[i]` of cache group `groups[i]`, for each i."""

    groups: Ints
    ids: Ints


@dataclass(frozen=True)
class _ComputedBlocks:
    blocks: Blocks
    kernels: torch.Event | None  # a copy of the blocks may start once this event has completed


class PrefixRank:
    """Saves and loads one rank's prefixes. Call the public methods on the model's thread; none waits for a copy."""

    def __init__(self, worker: m.Address, ranks: int, layout: Layout, caches: Iterable[Cache]) -> None:
        self._cache = Memory(caches)
        # A save needs its blocks, from `save`, and their offsets in the pool, from the worker's WritePages message.
        # Either may come first.
        self._saves: dict[str, asyncio.Future[_ComputedBlocks]] = defaultdict(asyncio.Future)
        self._saved: list[str] = []  # appended to by the link's thread, emptied by the model's
        self._loads: dict[str, Future[bool]] = {}
        self._copier = PageCopier(self._cache)
        self._worker = RankLink(worker, self._handle, SideStream(self._cache.device).enter)
        self._share = self._worker.start(self._introduce(m.JoinPrefixRanks(m.Rank(layout, ""), ranks)))

    def save(self, save: str, blocks: Blocks) -> None:
        """Offers blocks for the pool; the worker says where they go. Call it once the step that fills them is queued.

        Nothing here keeps the blocks from being reused during the copy. The worker asks the scheduler afterwards, and
        commits the pages to the pool only if no block was reused.
        """

        async def offer(computed: _ComputedBlocks) -> None:
            self._saves[save].set_result(computed)

        self._worker.start(offer(_ComputedBlocks(blocks, mark(self._cache.device))))

    def load(
        self, job: str, tokens: int, blocks: Blocks, path: str, offsets: Sequence[int], compare_bytes: bool = False
    ) -> None:
        """Starts to fill the blocks from these offsets of the pool at `path`, where the worker has leased the pages.

        The blocks may not be read or reused until `take_loaded` has reported the job.
        """

        async def load(computed: _ComputedBlocks) -> bool:
            pages = _pages(blocks, path, offsets)
            copied = await self._copy(f"The prefix of job {job}", self._copier.load, computed, pages, compare_bytes)
            loaded = m.PrefixLoaded(job=job, tokens=tokens, **asdict(copied))
            await self._worker.link.call(loaded, timeout=None)
            return loaded.error is None

        self._loads[job] = self._worker.start(load(_ComputedBlocks(blocks, mark(self._cache.device))))

    def take_saved(self) -> list[str]:
        """Returns the saves that have succeeded or failed since the last call. Their blocks are no longer read."""
        return [self._saved.pop() for _ in range(len(self._saved))]

    def take_loaded(self) -> dict[str, bool]:
        """Returns whether the prefix arrived, for each load that has ended since the last call.

        A load that is reported here writes nothing more, even if it failed.
        """
        return {job: self._loads.pop(job).result() for job, load in list(self._loads.items()) if load.done()}

    async def _introduce(self, rank: m.JoinPrefixRanks) -> Share:
        """Waits until all of the engine's ranks have joined, and returns this rank's part of each page."""
        ranks = expect(m.RankList, await self._worker.link.call(rank, timeout=None)).ranks
        return PageFormat([other.layout for other in ranks]).share(rank.rank.layout)

    async def _handle(self, write: m.Message, _: Caller) -> m.Copied:
        if not isinstance(write, m.WritePages):
            raise UnknownMessageError(write)
        computed = await self._saves[write.save]
        try:
            what, pages = f"The pages of save {write.save}", _pages(computed.blocks, write.path, write.offsets)
            return await self._copy(what, self._copier.save, computed, pages, write.compare_bytes)
        finally:
            del self._saves[write.save]
            self._saved.append(write.save)

    async def _copy(
        self, what: str, direction: _Direction, computed: _ComputedBlocks, pages: Pages, compare_bytes: bool
    ) -> m.Copied:
        """Runs a save or a load, and with `compare_bytes` checks the result.

        The check is left out of the reported seconds, since those are used to measure the speed of copies.
        """
        moved = Moved()

        async def copy() -> int:
            nonlocal moved
            share = await asyncio.wrap_future(self._share)
            moved = await asyncio.wrap_future(direction(share, pages, computed.kernels))
            return moved.nbytes

        async def compare() -> int:
            await asyncio.wrap_future(self._copier.compare(self._share.result(), pages))
            return 0

        copied = await outcome(what, copy())
        copied = replace(copied, waited=copied.seconds - moved.seconds)
        if compare_bytes and not copied.error:
            return replace(copied, error=(await outcome(what, compare())).error)
        return copied


def _pages(blocks: Blocks, path: str, offsets: Sequence[int | None]) -> Pages:
    """Leaves out the blocks that have no offset in the pool."""
    chosen = [index for index, offset in enumerate(offsets) if offset is not None]
    places = np.array([offsets[index] for index in chosen], np.int64)
    return Pages(blocks.groups[chosen], blocks.ids[chosen], path, places)
