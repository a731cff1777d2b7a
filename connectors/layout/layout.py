"""Where one rank keeps its KV cache, in bytes and addresses, whatever the platform.

A *plane* is one layer's cache, or one part of it (K, V, a piece of recurrent state). A *page* is what one block of the
scheduler occupies in a plane. Inside a page, each head's bytes lie in rows of `row_bytes`:

    address + page * page_stride + head * head_stride + row_offsets[row]

In a head-major page each head has one row, and in a token-major page it has one row for each token. If a page is made
of several of the attention kernel's blocks, each of those blocks has its own rows.
"""

from dataclasses import dataclass

NO_PAGE = -1  # in a block table: the block has left a sliding window, or its recurrent state is not kept

Tables = tuple[tuple[int, ...], ...]  # a request's block table for each cache group


@dataclass(frozen=True)
class Paging:
    """How a plane's pages are found in a request's block table. Usually entry b is the page of block b.

    With decode context parallelism, one entry stands for `span` blocks. Either their tokens are distributed round-robin
    over `span` ranks, `interleave` tokens at a time, and this rank keeps those of its `shard` in one page. Or `shard`
    is None, and this rank keeps all of them, in `span` consecutive pages. `planner._wanted_blocks` has a diagram.
    """

    group: int  # vLLM's KV cache group, which selects the block table
    block_size: int  # in tokens
    span: int = 1
    shard: int | None = None
    interleave: int = 1

    @property
    def deals_whole_blocks(self) -> bool:
        """Whether each page holds consecutive tokens."""
        return self.shard is None or self.interleave == self.block_size


@dataclass(frozen=True)
class Plane:
    name: str  # the same in every rank and engine that holds this part of this layer
    form: str  # the type and order of the elements within a head; bytes are only copied between equal forms
    paging: Paging
    address: int  # the address of page 0
    page_stride: int
    first_head: int  # the index of this rank's first head among the heads of the whole model
    heads: int
    head_stride: int
    row_bytes: int
    rows: tuple[tuple[int, int], ...] = ()  # nested (count, stride) pairs that give row_offsets, outermost first


@dataclass(frozen=True)
class Layout:
    rank: int
    planes: tuple[Plane, ...]
