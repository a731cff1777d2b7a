"""Turns two layouts and two block tables into a list of copies. Pure: NumPy is all it needs.

All pages of a plane have the same form, so planning has two steps. `Planner._match_planes` finds, once, the copies that
would take the source's page 0 to the target's page 0. `Planner.plan` then shifts those to the pages that a request's
block tables name. Planes with the same paging and page stride form a *lane*, and are shifted together. See
`layout.py` for the words plane, page and row.

For example, take one plane with blocks of 4 tokens, in which a head has 8 bytes of each page. The source rank holds
heads 0 and 1, and the target rank only head 1:

    source, page stride 16    1000     1008     1016     1024     1032
                              | head 0 | head 1 | head 0 | head 1 | ...
                              '---- page 0 -----'---- page 1 -----'

    target, page stride 8     5000     5008     5016
                              | head 1 | head 1 | ...
                              ' page 0 ' page 1 '

The copy for page 0 is thus 8 bytes from 1008 to 5000. A prompt of 12 tokens has the block table (2, 5, 6) at the source
and (0, 3, 4) at the target, which has cached the first 4 tokens. So the plan for tokens 4 to 12 is:

    block   tokens   pages     from                   to                    bytes
    1       4-7      5 -> 3    1008 + 5 * 16 = 1088   5000 + 3 * 8 = 5024   8
    2       8-11     6 -> 4    1008 + 6 * 16 = 1104   5000 + 4 * 8 = 5032   8

If the target held both heads, each copy would fill its page on both sides. Pages 5, 6 and 3, 4 are neighbours, so the
plan would then be one copy of 32 bytes.
"""

from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from math import gcd

import numpy as np

from ray_epd.connectors.layout.copies import Copies, Ints, run_starts
from ray_epd.connectors.layout.layout import NO_PAGE, Layout, Paging, Plane, Tables

_SAME_TP = "use the same `tensor_parallel_size` for prefill and decode"


class UnmappableError(Exception):
    """The source does not hold what the target needs in a form that can be copied."""


@dataclass(frozen=True)
class _Lane:
    """Pairs of planes that agree in these fields have the same page offsets, so they are planned together."""

    source_rank: int
    source: Paging
    target: Paging
    source_stride: int
    target_stride: int


class Planner:
    """Plans copies from all ranks of one engine (the sources) to one rank of another (the target).

    Where several source ranks hold the same bytes, a plan's `turn` picks one of them. It may be any number; vary it
    between requests to spread the reads.
    """

    def __init__(self, sources: Sequence[Layout], target: Layout, gathering: bool = True) -> None:
        """Raises UnmappableError, naming the setting to change, if the layouts do not fit.

        `gathering` says that the transport packs small pieces before it sends them, as p2p does. Without that, layouts
        that would need a copy for each token do not fit either.
        """
        self._target, self._gathering = target, gathering
        self._holders: dict[str, list[tuple[int, Plane]]] = defaultdict(list)
        for layout in sources:
            for plane in layout.planes:
                self._holders[plane.name].append((layout.rank, plane))
        self._replicas = 1  # the largest number of source ranks with the same head; set by `_choose_holders`
        self._lanes_by_turn = {0: self._match_planes(0)}

    def plan(
        self, source: Tables, target: Tables, start: int, end: int, turn: int = 0, groups: Container[int] | None = None
    ) -> dict[int, Copies]:
        """Returns the copies, by source rank, that fill the target's pages for tokens `start` up to `end`.

        Pages move whole, so one that has only some of its tokens in the range is overwritten entirely. Blocks that the
        target's table marks NO_PAGE are left out, as are cache groups outside `groups`, if that is given. Raises
        UnmappableError if the source lacks a page that the target needs.
        """
        source_tables, target_tables = _arrays(source), _arrays(target)
        parts: dict[int, list[Copies]] = defaultdict(list)
        for lane, page_0_copies in self._lanes_of(turn).items():
            if start >= end or (groups is not None and lane.source.group not in groups):
                continue
            blocks = _wanted_blocks(lane, start, end)
            to_pages = _pages_of(lane.target, target_tables, blocks)
            live = to_pages != NO_PAGE
            from_pages = _pages_of(lane.source, source_tables, blocks[live])
            if (from_pages == NO_PAGE).any():
                raise UnmappableError("the source no longer holds a page that the target needs")
            if live.any():
                parts[lane.source_rank] += _shift_to_pages(lane, page_0_copies, from_pages, to_pages[live])
        return {rank: Copies.join(copies) for rank, copies in parts.items()}

    def outline(self, source: Tables, end: int, turn: int = 0) -> dict[int, Copies]:
        """Returns, by source rank, every byte that a plan with this `end` and `turn` could read.

        It needs no target table, so KV can be fetched before the target has pages for it. The pieces are sorted by
        address, and each has its own source as its target.
        """
        tables = _arrays(source)
        parts: dict[int, list[Copies]] = defaultdict(list)
        for lane, page_0_copies in self._lanes_of(turn).items():
            pages = _pages_of(lane.source, tables, _wanted_blocks(lane, 0, end))
            pages = pages[pages != NO_PAGE]
            if len(pages):
                for copies in _shift_to_pages(lane, page_0_copies, pages, pages):
                    parts[lane.source_rank].append(Copies(copies.source, copies.source, copies.size))
        return {rank: Copies.join(copies).merged() for rank, copies in parts.items()}

    def _lanes_of(self, turn: int) -> dict[_Lane, Copies]:
        turn %= self._replicas
        if turn not in self._lanes_by_turn:
            self._lanes_by_turn[turn] = self._match_planes(turn)
        return self._lanes_by_turn[turn]

    def _match_planes(self, turn: int) -> dict[_Lane, Copies]:
        """Returns, for each lane, the copies that would take the source's page 0 to the target's page 0."""
        pieces: dict[_Lane, list[Copies]] = defaultdict(list)
        for target in self._target.planes:
            holders = self._holders.get(target.name)
            if not holders:
                raise UnmappableError(f"prefill has no cache for {target.name}: give it the same `speculative_config`")
            _check_fit(holders[0][1], target)
            for (rank, source), heads in self._choose_holders(holders, target, turn).items():
                lane = _Lane(rank, source.paging, target.paging, source.page_stride, target.page_stride)
                size = gcd(source.row_bytes, target.row_bytes)  # pieces of this size are contiguous on both sides
                starts = addresses(source, heads, size)
                copies = Copies(starts, addresses(target, heads, size), np.full_like(starts, size))
                if not self._gathering:
                    _refuse_token_by_token(source, target, copies)
                pieces[lane].append(copies)
        return {lane: Copies.join(copies).merged() for lane, copies in pieces.items()}

    def _choose_holders(
        self, holders: list[tuple[int, Plane]], target: Plane, turn: int
    ) -> dict[tuple[int, Plane], list[int]]:
        """Returns which of the target's heads to read from each (source rank, plane).

        A head is read from one of the ranks that hold it. If the source spreads its tokens over shards, it is read from
        one rank of each shard.
        """
        paging = holders[0][1].paging
        chosen: dict[tuple[int, Plane], list[int]] = defaultdict(list)
        shards = [None] if paging.shard is None else range(paging.span)
        for shard in shards:
            for head in range(target.first_head, target.first_head + target.heads):
                replicas = [
                    (rank, plane)
                    for rank, plane in holders
                    if plane.paging.shard == shard and 0 <= head - plane.first_head < plane.heads
                ]
                if not replicas:
                    raise UnmappableError(f"no prefill rank holds head {head} of {target.name}: {_SAME_TP}")
                self._replicas = max(self._replicas, len(replicas))
                # Adding the target's rank makes different target ranks read from different replicas.
                holder = replicas[(turn + self._target.rank) % len(replicas)]
                chosen[holder].append(head)
        return chosen


def _check_fit(source: Plane, target: Plane) -> None:
    """Raises UnmappableError unless a block has the same tokens, in the same form, in both planes."""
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
            "`VLLM_KV_CACHE_LAYOUT`, `speculative_config`, `tensor_parallel_size` and kind of device for both, and "
            "leave `enable_kv_nz` off"
        )
    both_sharded = theirs.shard is not None and ours.shard is not None
    dealt_alike = both_sharded and theirs.span == ours.span and theirs.interleave == ours.interleave
    if not (dealt_alike or (theirs.deals_whole_blocks and ours.deals_whole_blocks)):
        raise UnmappableError(
            "prefill and decode spread tokens over ranks differently: set "
            f"`engine.cp_kv_cache_interleave_size: {ours.block_size}`, or the same `decode_context_parallel_size`"
        )


def _refuse_token_by_token(source: Plane, target: Plane, page: Copies) -> None:
    """Raises UnmappableError if the planes arrange their heads differently and need at least one copy per token.

    `page` has the copies of one page. The case arises between token-major pages with different heads, where a prompt of
    4,096 tokens can take half a million copies.
    """
    unlike = (source.heads, source.rows) != (target.heads, target.rows)
    if unlike and len(page.merged()) >= target.paging.block_size:
        raise UnmappableError(
            f"Mooncake would copy {target.name} token by token, since prefill and decode keep its heads differently: "
            f"{_SAME_TP}, or set `transfer.backend: p2p`, which gathers the pieces on the device"
        )


def _arrays(tables: Tables) -> list[Ints]:
    return [np.array(table, np.int64) for table in tables]


def head_bytes(plane: Plane) -> int:
    """The bytes that one head has in one page."""
    return plane.row_bytes * int(np.prod([count for count, _ in plane.rows]))


def addresses(plane: Plane, heads: Sequence[int], size: int) -> Ints:
    """Cuts these heads of page 0 into pieces of `size` bytes, and returns the address of each.

    `size` must divide `row_bytes`. The order is head by head and then row by row, wherever those lie in memory, so the
    results for two planes of the same form pair up index by index.
    """
    found = plane.address + (np.array(heads, np.int64) - plane.first_head) * plane.head_stride
    for count, stride in (*plane.rows, (plane.row_bytes // size, size)):
        found = np.add.outer(found, np.arange(count) * stride).ravel()
    return found


def _wanted_blocks(lane: _Lane, start: int, end: int) -> Ints:
    """Returns the numbers of the blocks that both ranks hold and that have a token from `start` up to `end`.

    Usually block b is simply the b-th `block_size` tokens. But decode context parallelism may deal the tokens of a
    table entry to its `span` blocks in shorter runs. With blocks of 4 tokens, a span of 2 and an interleave of 2:

        token    0  1  2  3  4  5  6  7 |  8  9 10 11 12 13 14 15
        block    0  0  1  1  0  0  1  1 |  2  2  3  3  2  2  3  3
                 table entry 0          |  table entry 1

    Tokens 6 up to 10 then lie in blocks 1 and 2. Shard 0 holds the even blocks, and shard 1 the odd ones.
    """
    size, span = lane.target.block_size, lane.target.span
    run = size if lane.target.deals_whole_blocks else lane.target.interleave  # consecutive tokens in one block
    period = run * span  # from the start of one of a block's runs to the start of its next
    entry_tokens = size * span
    entries = -(-end // entry_tokens)  # rounded up
    blocks = np.arange(entries * span)
    first_token = blocks // span * entry_tokens + blocks % span * run

    # Skip each block's runs that end before `start`. The block is wanted if its next run begins before `end`.
    last_of_first_run = first_token + run - 1
    skipped = np.maximum(0, -((last_of_first_run - start) // period))  # the distance in periods, rounded up
    wanted = (skipped < size // run) & (first_token + skipped * period < end)
    for paging in (lane.source, lane.target):
        if paging.shard is not None:
            wanted &= blocks % paging.span == paging.shard
    return np.flatnonzero(wanted)


def _pages_of(paging: Paging, tables: list[Ints], blocks: Ints) -> Ints:
    """Looks up the page of each block, or NO_PAGE. A rank that is not sharded has `span` pages for each entry."""
    entries = tables[paging.group][blocks // paging.span]
    if paging.shard is not None:
        return entries
    return np.where(entries == NO_PAGE, NO_PAGE, entries * paging.span + blocks % paging.span)


def _shift_to_pages(lane: _Lane, page_0_copies: Copies, from_pages: Ints, to_pages: Ints) -> Iterator[Copies]:
    """Yields the copies of page 0, shifted to each pair of pages.

    A piece that fills its page on both sides becomes one long copy for each run of pages that are neighbours on both
    sides. Any other piece is repeated for every page.
    """
    fills = (page_0_copies.size == lane.source_stride) & (page_0_copies.size == lane.target_stride)
    runs = run_starts((np.diff(from_pages) == 1) & (np.diff(to_pages) == 1))
    single_pages = np.arange(len(to_pages))
    for pieces, starts in ((fills, runs), (~fills, single_pages)):
        if pieces.any():
            pages_in_run = np.diff(starts, append=len(to_pages))
            yield Copies(
                np.add.outer(page_0_copies.source[pieces], from_pages[starts] * lane.source_stride).ravel(),
                np.add.outer(page_0_copies.target[pieces], to_pages[starts] * lane.target_stride).ravel(),
                np.multiply.outer(page_0_copies.size[pieces], pages_in_run).ravel(),
            )
