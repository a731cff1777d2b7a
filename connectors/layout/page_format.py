"""How one block's KV is arranged in a page of the pool. This module only computes addresses.

A page holds each plane of the block's cache group with all of the model's heads, so engines that split the heads
differently can share it. Each rank copies only its own part, its `Share`.

Within a plane, the page is head-major: it has one head after another. The exception is a plane whose heads alternate in
small rows, as in token-major caches. Such a plane keeps its order, since sorting its rows by head would take several
times as long as copying them.
"""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from ray_epd.connectors.layout.copies import Copies, Ints
from ray_epd.connectors.layout.layout import Layout, Plane
from ray_epd.connectors.layout.planner import addresses, head_bytes

_PAGES_AT_ONCE = 256  # the most pages in one batch
_SLICE_GRAIN_BYTES = 4096  # a batch takes a multiple of this many bytes from each page
_SMALL_ROW = 2048  # bytes; shorter rows are not sorted by head


class PageFormat:
    """The arrangement of an engine's pages, from the layouts of all its ranks.

    `namespace` is a digest of the arrangement. Two engines can read each other's pages if their namespaces match.
    """

    def __init__(self, ranks: Sequence[Layout]) -> None:
        planes = [_one_page_per_entry(plane) for layout in ranks for plane in layout.planes]
        self._heads: dict[tuple[object, ...], int] = defaultdict(int)  # each plane's head count, over all ranks
        for plane in planes:
            identity = _identity(plane)
            self._heads[identity] = max(self._heads[identity], plane.first_head + plane.heads)
        self.page_bytes: Counter[int] = Counter()  # by group
        self._starts: dict[tuple[object, ...], int] = {}  # each plane's offset in its group's page
        for plane in sorted(planes, key=lambda plane: repr(_identity(plane))):
            identity, group = _identity(plane), plane.paging.group
            if identity not in self._starts:
                self._starts[identity] = self.page_bytes[group]
                self.page_bytes[group] += self._heads[identity] * head_bytes(plane)
        self.namespace = hashlib.sha256(repr((self._starts, self.page_bytes)).encode()).hexdigest()[:12]

    def share(self, rank: Layout) -> "Share":
        parts: dict[tuple[int, int], list[Copies]] = defaultdict(list)
        for plane in map(_one_page_per_entry, rank.planes):
            parts[plane.paging.group, plane.page_stride].append(self._first_page(plane))
        return Share({lane: Copies.join(copies).merged() for lane, copies in parts.items()})

    def _first_page(self, plane: Plane) -> Copies:
        """The copies of this plane's block 0 to a page at address 0."""
        start = self._starts[_identity(plane)]
        if _keeps_rows(plane):  # a piece is one row of all the rank's heads
            pieces = addresses(plane, [plane.first_head], plane.row_bytes)
            size, step = plane.heads * plane.row_bytes, self._heads[_identity(plane)] * plane.row_bytes
            start += plane.first_head * plane.row_bytes
        else:
            pieces = addresses(plane, range(plane.first_head, plane.first_head + plane.heads), plane.row_bytes)
            size = step = plane.row_bytes
            start += plane.first_head * head_bytes(plane)
        return Copies(pieces, start + np.arange(len(pieces)) * step, np.full_like(pieces, size))


class Share:
    """One rank's part of each page."""

    def __init__(self, first_page: dict[tuple[int, int], Copies]) -> None:
        """Takes the copies of block 0 to a page at address 0, by group and page stride."""
        self._first_page = {lane: copies[np.argsort(copies.source)] for lane, copies in first_page.items()}

    def batches(self, groups: Ints, blocks: Ints, pages: Ints, limit: int) -> Iterator[Copies]:
        """Yields the copies from this rank's cache to the pool, about `limit` bytes at a time.

        Block `blocks[i]` of cache group `groups[i]` goes to the page at address `pages[i]`. A batch is the same slice
        of many pages, not a few whole pages. So it touches few layers, each of which costs a kernel of its own on a
        device.
        """
        for (group, stride), first in self._first_page.items():
            ours = np.flatnonzero(groups == group)
            for start in range(0, len(ours), _PAGES_AT_ONCE):
                some = ours[start : start + _PAGES_AT_ONCE]
                slice_bytes = max(1, limit // len(some) // _SLICE_GRAIN_BYTES) * _SLICE_GRAIN_BYTES
                for part in first.chunks(slice_bytes):
                    source = np.add.outer(blocks[some] * stride, part.source).ravel()
                    target = np.add.outer(pages[some], part.target).ravel()
                    yield Copies(source, target, np.tile(part.size, len(some)))


def _one_page_per_entry(plane: Plane) -> Plane:
    """Describes a plane that has `span` pages for each table entry as having one page with more rows."""
    span = plane.paging.span if plane.paging.shard is None else 1
    return replace(plane, page_stride=plane.page_stride * span, rows=((span, plane.page_stride), *plane.rows))


def _keeps_rows(plane: Plane) -> bool:
    """Whether the plane's heads alternate in rows so small that the pool keeps them in that order."""
    take_turns = plane.heads > 1 and plane.head_stride == plane.row_bytes < head_bytes(plane)
    return take_turns and plane.row_bytes < _SMALL_ROW


def _identity(plane: Plane) -> tuple[object, ...]:
    """Returns a key that is equal for the planes, of any rank, whose heads go into the same part of a page."""
    paging = plane.paging
    dealt = (paging.span, paging.shard, paging.interleave) if paging.span > 1 else ()
    order = plane.row_bytes if _keeps_rows(plane) else "by head"
    return paging.group, plane.name, plane.form, paging.block_size, dealt, head_bytes(plane), order
