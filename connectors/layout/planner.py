"""Turns two layouts and two block tables into a list of copies. Pure: NumPy is all it needs."""

from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from math import gcd

import numpy as np

from ray_epd.connectors.layout.copies import Copies, Ints, run_starts
from ray_epd.connectors.layout.layout import NO_PAGE, Layout, Paging, Plane, Tables


class UnmappableError(Exception):
    """The source does not hold what the target needs in a form that can be copied."""


@dataclass(frozen=True)
class _Lane:
    """What planes must share for one look-up of the block tables to serve them all."""

    source_rank: int
    source: Paging
    target: Paging
    source_stride: int
    target_stride: int


class Planner:
    """Plans copies from all ranks of one engine to one rank of another.

    Where several source ranks hold the same bytes, `turn` picks one, so that requests spread over them.
    Raises UnmappableError, naming the setting to change, if the layouts do not fit. A transport that sends each piece
    on its own is not `gathering`, and layouts that would have it move each token apart do not fit it.
    """

    def __init__(self, sources: Sequence[Layout], target: Layout, gathering: bool = True) -> None:
        self._target, self._gathering = target, gathering
        self._holders: dict[str, list[tuple[int, Plane]]] = defaultdict(list)
        for layout in sources:
            for plane in layout.planes:
                self._holders[plane.name].append((layout.rank, plane))
        self._replicas = 1
        self._lanes = {0: self._pair(0)}

    def plan(
        self, source: Tables, target: Tables, start: int, end: int, turn: int = 0, groups: Container[int] | None = None
    ) -> dict[int, Copies]:
        """The copies, by source rank, that fill the target's pages for tokens `start` to `end`. Pages move whole."""
        source_tables, target_tables = _arrays(source), _arrays(target)
        parts: dict[int, list[Copies]] = defaultdict(list)
        for lane, first_page in self._lanes_of(turn).items():
            if start >= end or (groups is not None and lane.source.group not in groups):
                continue
            blocks = _blocks(lane, start, end)
            to_pages = _pages(lane.target, target_tables, blocks)
            live = to_pages != NO_PAGE
            from_pages = _pages(lane.source, source_tables, blocks[live])
            if (from_pages == NO_PAGE).any():
                raise UnmappableError("the source no longer holds a page that the target needs")
            if live.any():
                parts[lane.source_rank] += _repeat(lane, first_page, from_pages, to_pages[live])
        return {rank: Copies.join(copies) for rank, copies in parts.items()}

    def outline(self, source: Tables, end: int, turn: int = 0) -> dict[int, Copies]:
        """Every source byte that a plan with this `end` and `turn` could read, as sorted copies onto themselves."""
        tables = _arrays(source)
        parts: dict[int, list[Copies]] = defaultdict(list)
        for lane, first_page in self._lanes_of(turn).items():
            pages = _pages(lane.source, tables, _blocks(lane, 0, end))
            if len(pages := pages[pages != NO_PAGE]):
                parts[lane.source_rank] += (
                    Copies(c.source, c.source, c.size) for c in _repeat(lane, first_page, pages, pages)
                )
        return {rank: Copies.join(copies).merged() for rank, copies in parts.items()}

    def _lanes_of(self, turn: int) -> dict[_Lane, Copies]:
        turn %= self._replicas
        if turn not in self._lanes:
            self._lanes[turn] = self._pair(turn)
        return self._lanes[turn]

    def _pair(self, turn: int) -> dict[_Lane, Copies]:
        """For each lane, the copies that would take page 0 to page 0."""
        pieces: dict[_Lane, list[Copies]] = defaultdict(list)
        for target in self._target.planes:
            holders = self._holders.get(target.name)
            if not holders:
                raise UnmappableError(f"prefill has no cache for {target.name}: give it the same `speculative_config`")
            _check(holders[0][1], target)
            for (rank, source), heads in self._choose(holders, target, turn).items():
                lane = _Lane(rank, source.paging, target.paging, source.page_stride, target.page_stride)
                size = gcd(source.row_bytes, target.row_bytes)
                starts = addresses(source, heads, size)
                copies = Copies(starts, addresses(target, heads, size), np.full_like(starts, size))
                if not self._gathering:
                    _refuse_token_by_token(source, target, copies)
                pieces[lane].append(copies)
        return {lane: Copies.join(copies).merged() for lane, copies in pieces.items()}

    def _choose(self, holders: list[tuple[int, Plane]], target: Plane, turn: int) -> dict[tuple[int, Plane], list[int]]:
        """One holder for each of the target's heads in each of the source's shards."""
        paging = holders[0][1].paging
        chosen: dict[tuple[int, Plane], list[int]] = defaultdict(list)
        for shard in [None] if paging.shard is None else range(paging.span):
            for head in range(target.first_head, target.first_head + target.heads):
                replicas = [
                    (rank, plane)
                    for rank, plane in holders
                    if plane.paging.shard == shard and 0 <= head - plane.first_head < plane.heads
                ]
                if not replicas:
                    raise UnmappableError(f"no prefill rank holds head {head} of {target.name}: {_SAME_TP}")
                self._replicas = max(self._replicas, len(replicas))
                chosen[replicas[(turn + self._target.rank) % len(replicas)]].append(head)
        return chosen


_SAME_TP = "use the same `tensor_parallel_size` for prefill and decode"


def _check(source: Plane, target: Plane) -> None:
    ours, theirs = target.paging, source.paging
    if theirs.block_size != ours.block_size:
        raise UnmappableError(
            f"prefill has blocks of {theirs.block_size} tokens and decode of {ours.block_size}: "
            f"set `engine.block_size: {max(theirs.block_size, ours.block_size)}` for both"
        )
    if source.form != target.form or head_bytes(source) != head_bytes(target):
        raise UnmappableError(
            f"{target.name} is stored as {source.form} ({head_bytes(source)} bytes a head) on prefill and as "
            f"{target.form} ({head_bytes(target)}) on decode: use the same `kv_cache_dtype`, attention backend, "
            "`speculative_config` and `tensor_parallel_size` for both, and leave `enable_kv_nz` off"
        )
    dealt_alike = None not in (theirs.shard, ours.shard) and (theirs.span, theirs.interleave) == (
        ours.span,
        ours.interleave,
    )
    if not (dealt_alike or (theirs.deals_whole_blocks and ours.deals_whole_blocks)):
        raise UnmappableError(
            "prefill and decode spread tokens over ranks differently: set "
            f"`engine.cp_kv_cache_interleave_size: {ours.block_size}`, or the same `decode_context_parallel_size`"
        )


def _refuse_token_by_token(source: Plane, target: Plane, page: Copies) -> None:
    """Token-major pages that hold different heads would make half a million pieces of a prompt of 4,096 tokens."""
    unlike = (source.heads, source.rows) != (target.heads, target.rows)
    if unlike and len(page.merged()) >= target.paging.block_size:
        raise UnmappableError(
            f"Mooncake would copy {target.name} token by token, since prefill and decode keep its heads differently: "
            f"{_SAME_TP}, or set `transfer.backend: p2p`, which gathers the pieces on the device"
        )


def _arrays(tables: Tables) -> list[Ints]:
    return [np.array(table, np.int64) for table in tables]


def head_bytes(plane: Plane) -> int:
    return plane.row_bytes * int(np.prod([count for count, _ in plane.rows]))


def addresses(plane: Plane, heads: Sequence[int], size: int) -> Ints:
    """The address in page 0 of every `size` bytes of these heads, in order of content."""
    found = plane.address + (np.array(heads, np.int64) - plane.first_head) * plane.head_stride
    for count, stride in (*plane.rows, (plane.row_bytes // size, size)):
        found = np.add.outer(found, np.arange(count) * stride).ravel()
    return found


def _blocks(lane: _Lane, start: int, end: int) -> Ints:
    """The blocks that both ranks hold and that have a token in the range."""
    size, span = lane.target.block_size, lane.target.span
    blocks = np.arange(-(-end // (size * span)) * span)
    turn = size if lane.target.deals_whole_blocks else lane.target.interleave
    first_token = blocks // span * span * size + blocks % span * turn
    turns_before_start = np.maximum(0, -((first_token + turn - 1 - start) // (turn * span)))
    wanted = (turns_before_start < size // turn) & (first_token + turns_before_start * turn * span < end)
    for paging in (lane.source, lane.target):
        if paging.shard is not None:
            wanted &= blocks % paging.span == paging.shard
    return np.flatnonzero(wanted)


def _pages(paging: Paging, tables: list[Ints], blocks: Ints) -> Ints:
    entries = tables[paging.group][blocks // paging.span]
    if paging.shard is not None:
        return entries
    return np.where(entries == NO_PAGE, NO_PAGE, entries * paging.span + blocks % paging.span)


def _repeat(lane: _Lane, first_page: Copies, from_pages: Ints, to_pages: Ints) -> Iterator[Copies]:
    """Repeats the copies of page 0 for each pair of pages. Pieces that fill their page extend over adjacent pages."""
    fills = (first_page.size == lane.source_stride) & (first_page.size == lane.target_stride)
    runs = run_starts((np.diff(from_pages) == 1) & (np.diff(to_pages) == 1))
    for mask, starts in ((fills, runs), (~fills, np.arange(len(to_pages)))):
        if mask.any():
            yield Copies(
                np.add.outer(first_page.source[mask], from_pages[starts] * lane.source_stride).ravel(),
                np.add.outer(first_page.target[mask], to_pages[starts] * lane.target_stride).ravel(),
                np.multiply.outer(first_page.size[mask], np.diff(starts, append=len(to_pages))).ravel(),
            )
