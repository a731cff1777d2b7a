"""How a block's KV lies in the pool: each plane of its group with all the model's heads, whoever computed it. Pure.

A plane lies head after head. But where its heads take turns in small pieces, as in token-major pages, it keeps that
order, row after row: sorting such pieces by head would take several times as long as copying them.
"""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from ray_epd.connectors.layout.copies import Copies, Ints
from ray_epd.connectors.layout.layout import Layout, Plane
from ray_epd.connectors.layout.planner import addresses, head_bytes

_PAGES_AT_ONCE = 256
_SLICE_GRAIN = 4096
_SMALL_ROW = 2048


class PageFormat:
    """Engines share pages exactly if their namespaces are equal."""

    def __init__(self, ranks: Sequence[Layout]) -> None:
        heads: dict[tuple[object, ...], int] = defaultdict(int)
        self._heads = heads  # of the whole model
        planes = [_whole(plane) for layout in ranks for plane in layout.planes]
        for plane in planes:
            heads[_identity(plane)] = max(heads[_identity(plane)], plane.first_head + plane.heads)
        self.page_bytes: Counter[int] = Counter()  # by group
        self._starts: dict[tuple[object, ...], int] = {}
        for plane in sorted(planes, key=lambda plane: repr(_identity(plane))):
            if _identity(plane) not in self._starts:
                self._starts[_identity(plane)] = self.page_bytes[plane.paging.group]
                self.page_bytes[plane.paging.group] += heads[_identity(plane)] * head_bytes(plane)
        self.namespace = hashlib.sha256(repr((self._starts, self.page_bytes)).encode()).hexdigest()[:12]

    def share(self, rank: Layout) -> "Share":
        parts: dict[tuple[int, int], list[Copies]] = defaultdict(list)
        for plane in map(_whole, rank.planes):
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
        """The copies from these blocks of the cache to the pages at these addresses, about `limit` bytes at a time.

        A batch is the same slice of many pages, not a few whole pages. So it touches few layers, each of which costs
        a kernel of its own on a device.
        """
        for (group, stride), first in self._first_page.items():
            ours = np.flatnonzero(groups == group)
            for start in range(0, len(ours), _PAGES_AT_ONCE):
                some = ours[start : start + _PAGES_AT_ONCE]
                for part in first.chunks(max(1, limit // len(some) // _SLICE_GRAIN) * _SLICE_GRAIN):
                    source = np.add.outer(blocks[some] * stride, part.source).ravel()
                    yield Copies(source, np.add.outer(pages[some], part.target).ravel(), np.tile(part.size, len(some)))


def _whole(plane: Plane) -> Plane:
    """A plane that has several pages for each block, as one that has a single page with more rows."""
    span = plane.paging.span if plane.paging.shard is None else 1
    return replace(plane, page_stride=plane.page_stride * span, rows=((span, plane.page_stride), *plane.rows))


def _keeps_rows(plane: Plane) -> bool:
    take_turns = plane.heads > 1 and plane.head_stride == plane.row_bytes < head_bytes(plane)
    return take_turns and plane.row_bytes < _SMALL_ROW


def _identity(plane: Plane) -> tuple[object, ...]:
    paging = plane.paging
    dealt = (paging.span, paging.shard, paging.interleave) if paging.span > 1 else ()
    order = plane.row_bytes if _keeps_rows(plane) else "by head"
    return paging.group, plane.name, plane.form, paging.block_size, dealt, head_bytes(plane), order
