"""Where one rank keeps its KV cache, in bytes and addresses, whatever the platform.

A *plane* is one layer's cache, or one part of it (K, V, a piece of recurrent state). A *page* is what one block of the
scheduler occupies in a plane. Inside a page, each head's bytes lie in rows of `row_bytes`:

    address + page * page_stride + head * head_stride + row_offsets[row]

Head-major pages have one row, token-major pages one row for each token, and a page that is made of several kernel
blocks has that many times more.
"""

from dataclasses import dataclass

NO_PAGE = -1  # in a block table: slid out of the window, or a state that is not kept

Tables = tuple[tuple[int, ...], ...]  # a request's block table for each cache group


@dataclass(frozen=True)
class Paging:
    """How a block table finds the page of block g, the request's g-th run of `block_size` tokens.

    With decode context parallelism one table entry spans `span` blocks. A rank then holds either the tokens of its
    `shard`, dealt out in turns of `interleave`, or (`shard` is None) all of them, in `span` pages for each entry.
    """

    group: int
    block_size: int
    span: int = 1
    shard: int | None = None
    interleave: int = 1

    @property
    def deals_whole_blocks(self) -> bool:
        return self.shard is None or self.interleave == self.block_size


@dataclass(frozen=True)
class Plane:
    name: str
    form: str  # the type and order of the elements within a head; bytes are only copied between equal forms
    paging: Paging
    address: int
    page_stride: int
    first_head: int  # among the heads of the whole model
    heads: int
    head_stride: int
    row_bytes: int
    rows: tuple[tuple[int, int], ...] = ()  # nested (count, stride) pairs that give row_offsets


@dataclass(frozen=True)
class Layout:
    rank: int
    planes: tuple[Plane, ...]
