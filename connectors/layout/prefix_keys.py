"""How a prompt's prefix is cut into pages, and what they are called. Pure.

vLLM hashes each block together with all before it. A page's key is `namespace/group/hash`, where the namespace stands
for the form of its bytes. A *dense* group (full attention) needs every page of a prefix. A *sparse* one needs only the
last `window`: a sliding window's, or one of recurrent state.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from math import lcm

from msgspec import Struct

from ray_epd.connectors.records import Shape

BRIEF_DIGITS = 16  # vLLM's cache events carry 64 bits of a hash: enough to route by, though not to serve from


def brief(key: str) -> str:
    table, _, digest = key.rpartition("/")
    return f"{table}/{digest[-BRIEF_DIGITS:]}"


class Hashing(Struct, frozen=True):
    unit: int  # tokens
    algorithm: str
    lookahead: int = 0


class Group(Struct, frozen=True):
    index: int
    block: int  # tokens
    window: int | None  # in blocks; None if dense
    page_bytes: int = 0  # of all layers and heads


class Page(Struct, frozen=True, array_like=True):
    """Its keys lack the namespace, which an engine's scheduler does not know."""

    key: str
    parent: str | None  # the page without which this one is of no use
    group: int
    prefix: int  # the length of the prefix whose reuse it serves


class CacheSpec(Struct, frozen=True, dict=True, cache_hash=True):
    hashing: Hashing
    groups: tuple[Group, ...]
    namespace: str = ""
    pooled: bool = False  # it saves to the pool, and loads from it

    @cached_property
    def block(self) -> int:
        """Prefixes end on multiples of this."""
        return lcm(*(group.block for group in self.groups))

    @cached_property
    def dense(self) -> tuple[Group, ...]:
        return tuple(group for group in self.groups if group.window is None)

    @cached_property
    def sparse(self) -> tuple[Group, ...]:
        return tuple(group for group in self.groups if group.window is not None)

    @cached_property
    def token_bytes(self) -> float:
        return sum(group.page_bytes / group.block for group in self.dense)

    @cached_property
    def state_bytes(self) -> int:
        return sum(group.page_bytes * (group.window or 0) for group in self.sparse)

    def table(self, group: Group) -> str:
        return f"{self.namespace}/{group.index}"

    def blocks(self, group: Group, hashes: Sequence[str]) -> Sequence[str]:
        stride = group.block // self.hashing.unit
        return hashes[stride - 1 :: stride]

    def keys(self, hashes: Sequence[str], tokens: int) -> list[str]:
        """The pages of a prefix, and the next of each group, since a draft model looks one block ahead."""
        keys: list[str] = []
        for group in self.groups:
            table, end = self.table(group), tokens // group.block
            start = 0 if group.window is None else max(0, end - group.window)
            keys += (f"{table}/{digest}" for digest in self.blocks(group, hashes)[start : end + 1])
        return keys

    def page(self, group: Group, end: int, prompt: int, digest: Callable[[int], str]) -> Page:
        """The page that ends at token `end`. `digest` gives the hash of the prefix of any length."""
        base = group if group.window is None else next(iter(self.dense), None)
        base_end = base and (end - group.block if base is group else end - end % base.block)
        parent = f"{base.index}/{digest(base_end)}" if base and base_end else None
        return Page(f"{group.index}/{digest(end)}", parent, group.index, max(end, prompt) if base is group else end)

    def shapes(self, pages: Sequence[Page], token_seconds: float) -> dict[str, Shape]:
        """What the pool must know of each page. All pages of a prefix are worth the same, as all are needed."""
        sizes, shapes = {group.index: group.page_bytes for group in self.groups}, {}
        for page in pages:
            worth = page.prefix * token_seconds / (page.prefix * self.token_bytes + self.state_bytes)
            parent = page.parent and f"{self.namespace}/{page.parent}"
            shapes[f"{self.namespace}/{page.key}"] = Shape("uint8", (), sizes[page.group], worth, parent)
        return shapes
