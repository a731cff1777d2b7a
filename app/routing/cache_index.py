"""Who holds which blocks and embeddings, as far as one proxy has heard. Pure.

Each holder, be it a worker or a pool, is one bit, so one walk along a prompt answers for all of them.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import repeat, takewhile
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ray_epd.connectors.layout.prefix_keys import CacheSpec, Group, brief

_WORD = np.dtype("<u8")
_Rows = NDArray[np.uint64]  # for each block of a prompt, the words of its holders' bits


@dataclass(frozen=True)
class Match:
    tokens: dict[int, int]  # by holder: the longest prefix that it could resume from
    shared: int = 0  # the longest prefix that anybody has KV of, with or without the state after it


class CacheIndex:
    def __init__(self) -> None:
        self._tables: dict[str, dict[str, bytes]] = defaultdict(dict)
        self._holders = 0
        self._width = _WORD.itemsize  # of every entry, so that entries join into an array

    def join(self) -> int:
        holder = ~self._holders & (self._holders + 1)  # the lowest free bit
        self._holders |= holder
        if holder.bit_length() > 8 * self._width:
            self._width += _WORD.itemsize
            for table in self._tables.values():
                table.update({digest: bits.ljust(self._width, b"\0") for digest, bits in table.items()})
        return holder

    def leave(self, holder: int) -> None:
        self.clear(holder)
        self._holders &= ~holder

    def clear(self, holder: int) -> None:
        for name, table in self._tables.items():
            self.update(holder, (), [f"{name}/{digest}" for digest, bits in table.items() if _number(bits) & holder])

    def update(self, holder: int, held: Iterable[str], gone: Iterable[str]) -> None:
        for key in held:
            name, _, digest = key.rpartition("/")
            table = self._tables[name]
            table[digest] = (_number(table.get(digest, b"")) | holder).to_bytes(self._width, "little")
        for key in gone:
            name, _, digest = key.rpartition("/")
            if others := _number(self._tables[name].pop(digest, b"")) & ~holder:
                self._tables[name][digest] = others.to_bytes(self._width, "little")

    def holders(self, key: str) -> int:
        name, _, digest = brief(key).rpartition("/")
        return _number(self._tables[name].get(digest, b""))

    def match(self, spec: CacheSpec, hashes: Sequence[str], limit: int) -> Match:
        """Among prefixes of at most `limit` tokens. The hashes are brief ones."""
        hashes_per_block = spec.block // spec.hashing.unit
        blocks, shared = min(limit // spec.block, len(hashes) // hashes_per_block), 0
        usable: _Rows | None = None  # who could resume after each block
        for group in (*spec.dense, *spec.sparse):
            stride = spec.block // group.block
            rows = self._rows(spec, group, hashes[: blocks * hashes_per_block])[stride - 1 :: stride]
            usable = rows if usable is None else usable[: len(rows)] & rows
            if not len(in_use := np.flatnonzero(usable != 0)):
                return Match({}, shared if group.window else 0)
            blocks = int(in_use[-1]) // usable.shape[1] + 1
            if group.window is None:
                shared = blocks * spec.block
        assert usable is not None
        return Match(_longest(usable, spec.block), shared)

    def _rows(self, spec: CacheSpec, group: Group, hashes: Sequence[str]) -> _Rows:
        """Who has all that this group needs at the end of each of its blocks."""
        table, blocks = self._tables[spec.table(group)], spec.blocks(group, hashes)
        if group.window is None:
            return np.bitwise_and.accumulate(self._array(takewhile(bool, map(table.get, blocks))))
        rows, covered = self._array(map(table.get, blocks, repeat(bytes(self._width)))).copy(), 1
        while step := min(covered, group.window - covered):
            rows[step:] &= rows[:-step]
            covered += step
        return rows

    def _array(self, entries: Iterable[Any]) -> _Rows:
        return np.frombuffer(b"".join(entries), _WORD).reshape(-1, self._width // _WORD.itemsize)


def _number(bits: bytes) -> int:
    return int.from_bytes(bits, "little")


def _longest(usable: _Rows, block: int) -> dict[int, int]:
    """By holder, the tokens up to the last row that has its bit."""
    last = np.bitwise_or.accumulate(usable[::-1])
    last[1:] ^= last[:-1]
    words = np.flatnonzero(last != 0)  # NumPy searches booleans several times faster
    bits = np.unpackbits(last.ravel()[words].view(np.uint8), bitorder="little").view(bool)
    word, bit = np.divmod(np.flatnonzero(bits), 64)
    row, column = np.divmod(words[word], last.shape[1])
    holders, tokens = (64 * column + bit).tolist(), ((len(last) - row) * block).tolist()
    return {1 << holder: length for holder, length in zip(holders, tokens, strict=True)}
