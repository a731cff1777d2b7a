"""How a prompt's prefix is cut into pages, and what their cache keys are. This module does no I/O.

vLLM hashes each block together with all before it. A page's key is `namespace/group/hash`, where the namespace stands
for the model and the form of its bytes, and the group is one of vLLM's KV cache groups. To reuse a prefix, a *dense*
group (full attention) needs every page of it. A *sparse* group needs only the last `window` pages: those of a sliding
window, or the one with a recurrent state.
"""

import hashlib
from collections.abc import Callable, Sequence
from functools import cached_property
from math import lcm

from msgspec import Struct

from ray_epd.connectors.records import Shape

# How many hex digits of a hash vLLM's cache events carry. 64 bits are enough for routing, but not for serving KV.
BRIEF_DIGITS = 16


def embedding_key(item: str, weights: str) -> str:
    """Returns the pool's key for a media item's embedding.

    `weights` is the fingerprint of the model's weights. It is empty for a model on a hub.
    """
    return hashlib.sha256(f"{weights}/{item}".encode()).hexdigest()[: len(item)] if weights else item


def brief(key: str) -> str:
    """Shortens a key's hash to the digits that vLLM's cache events carry."""
    table, _, digest = key.rpartition("/")
    return f"{table}/{digest[-BRIEF_DIGITS:]}"


class Hashing(Struct, frozen=True):
    """How an engine hashes a prompt, so that a proxy can compute the same hashes."""

    unit: int  # there is one hash for every so many tokens
    algorithm: str
    lookahead: int = 0  # vLLM's `num_hash_lookahead_tokens`


class Group(Struct, frozen=True):
    index: int
    block: int  # tokens
    window: int | None  # in blocks; None if dense
    page_bytes: int = 0  # of all layers and heads


class Page(Struct, frozen=True, array_like=True):
    """A page that an engine is saving. `key` and `parent` lack the namespace, which its scheduler does not know."""

    key: str
    parent: str | None  # the key of the page that must also be cached for this one to be usable
    group: int
    prefix: int  # the length in tokens of the prefix that this page helps to reuse


class CacheSpec(Struct, frozen=True, dict=True, cache_hash=True):
    """How one engine caches prefixes.

    In every method, `hashes` is the list of a prompt's hashes, with one hash for every `hashing.unit` tokens.
    """

    hashing: Hashing
    groups: tuple[Group, ...]
    namespace: str = ""
    pooled: bool = False  # the engine saves prefixes to the pool, and loads them from it

    @cached_property
    def block(self) -> int:
        """The number of tokens that the length of every cached prefix is a multiple of."""
        return lcm(*(group.block for group in self.groups))

    @cached_property
    def dense(self) -> tuple[Group, ...]:
        return tuple(group for group in self.groups if group.window is None)

    @cached_property
    def sparse(self) -> tuple[Group, ...]:
        return tuple(group for group in self.groups if group.window is not None)

    @cached_property
    def token_bytes(self) -> float:
        """The bytes that each token of a prefix takes in the dense groups."""
        return sum(group.page_bytes / group.block for group in self.dense)

    @cached_property
    def state_bytes(self) -> int:
        """The bytes that a prefix takes in the sparse groups, once it fills their windows."""
        return sum(group.page_bytes * (group.window or 0) for group in self.sparse)

    def table(self, group: Group) -> str:
        """Returns the `namespace/group` with which the keys of this group's pages start."""
        return f"{self.namespace}/{group.index}"

    def blocks(self, group: Group, hashes: Sequence[str]) -> Sequence[str]:
        """The hash of each of the group's whole blocks, which is that of the block's last unit."""
        stride = group.block // self.hashing.unit
        return hashes[stride - 1 :: stride]

    def keys(self, hashes: Sequence[str], tokens: int) -> list[str]:
        """The keys of the pages needed to reuse `tokens` tokens, and the key of the next page in each group.

        The extra key is included because a draft model looks one block ahead.
        """
        keys: list[str] = []
        for group in self.groups:
            table, end = self.table(group), tokens // group.block
            start = 0 if group.window is None else max(0, end - group.window)
            keys += (f"{table}/{digest}" for digest in self.blocks(group, hashes)[start : end + 1])
        return keys

    def page(self, group: Group, end: int, prompt: int, digest: Callable[[int], str]) -> Page:
        """Describes the page that ends at token `end`, in a request whose prompt has `prompt` tokens.

        `digest(n)` gives the hash of the first n tokens. A dense page's parent is the page before it. A sparse page's
        parent is the first dense group's last whole page up to `end`. It has no parent if there is no dense group.
        """

        def key(of: Group, tokens: int) -> str:
            return f"{of.index}/{digest(tokens)}"

        if group.window is None:
            parent_end = end - group.block
            parent = key(group, parent_end) if parent_end else None
            return Page(key(group, end), parent, group.index, prefix=max(end, prompt))
        parent_end = end - end % self.dense[0].block if self.dense else 0
        parent = key(self.dense[0], parent_end) if parent_end else None
        return Page(key(group, end), parent, group.index, prefix=end)

    def shapes(self, pages: Sequence[Page], token_seconds: float) -> dict[str, Shape]:
        """Returns what the pool must know of each page, by its full key.

        A page's `worth` is the compute time that it saves per byte: the time to compute its whole prefix, at
        `token_seconds` a token, divided by the bytes of that prefix. All pages of a prefix are worth the same, since
        all are needed to reuse it.
        """
        sizes, shapes = {group.index: group.page_bytes for group in self.groups}, {}
        for page in pages:
            worth = page.prefix * token_seconds / (page.prefix * self.token_bytes + self.state_bytes)
            parent = page.parent and f"{self.namespace}/{page.parent}"
            shapes[f"{self.namespace}/{page.key}"] = Shape("uint8", (), sizes[page.group], worth, parent)
        return shapes
