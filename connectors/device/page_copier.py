"""Copies blocks of one rank's KV cache to pages of the node's pool, and back, while the model keeps running."""

import time
from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ray_epd.connectors.device import crossing
from ray_epd.connectors.device.memory import Memory
from ray_epd.connectors.device.pool_map import PoolMap
from ray_epd.connectors.device.streams import SideStream, wait
from ray_epd.connectors.layout.copies import Copies, Ints
from ray_epd.connectors.layout.page_format import Share


@dataclass(frozen=True)
class Pages:
    """Block `blocks[i]` of cache group `groups[i]` belongs at `offsets[i]` of the pool that `path` opens."""

    groups: Ints
    blocks: Ints
    path: str
    offsets: Ints


class Moved(NamedTuple):
    nbytes: int = 0
    seconds: float = 0.0  # the time of the copy itself, without the wait for the model's kernels or earlier copies


class PageCopier:
    """Runs saves and loads in the background. Create it on the model's thread.

    Saves and loads each have their own stream and thread, so no load waits for a save. A copy starts when the event
    `after` has completed. Keep the pool's pages leased until the copy's future is done; from then on neither cache nor
    pool is touched, even if the copy failed.
    """

    def __init__(self, cache: Memory) -> None:
        self._cache, self._pool = cache, PoolMap()
        self._saver, self._loader = SideStream(cache.device).thread(), SideStream(cache.device).thread()

    def save(self, share: Share, pages: Pages, after: torch.Event | None) -> Future[Moved]:
        return self._saver.submit(self._copy, share, pages, after, to_pool=True)

    def load(self, share: Share, pages: Pages, after: torch.Event | None) -> Future[Moved]:
        return self._loader.submit(self._copy, share, pages, after, to_pool=False)

    def compare(self, share: Share, pages: Pages) -> Future[None]:
        """Checks a save or a load. The future raises TransferError if the blocks differ from the pool's pages."""
        return self._loader.submit(self._compare, share, pages)

    def _compare(self, share: Share, pages: Pages) -> None:
        if len(pages.blocks):
            pool = self._pool.open(pages.path)
            crossing.compare(self._cache, Memory([pool]), _batches(share, pages, pool))

    def _copy(self, share: Share, pages: Pages, after: torch.Event | None, *, to_pool: bool) -> Moved:
        if not len(pages.blocks):
            return Moved()
        wait(after)
        pool = self._pool.open(pages.path)
        began, batches = time.monotonic(), _batches(share, pages, pool)
        if to_pool:
            nbytes = crossing.copy(self._cache, Memory([pool]), batches)
        else:
            nbytes = crossing.copy(Memory([pool]), self._cache, (batch.reversed() for batch in batches))
        return Moved(nbytes, time.monotonic() - began)


def _batches(share: Share, pages: Pages, pool: torch.Tensor) -> Iterable[Copies]:
    """The copies from the cache to the pool."""
    return share.batches(pages.groups, pages.blocks, pool.data_ptr() + pages.offsets, crossing.CHUNK_BYTES)
