"""Who holds which blocks and embeddings, as far as one proxy has heard. Pure.

Each *holder*, be it a worker or a pool, is one bit of an integer, and each key maps to the bits of those who hold it.
So one walk along a prompt answers for all holders. With three of them, and full attention:

    block   who holds it   who holds it and all before it
      0        1 1 1                  1 1 1
      1        1 0 1                  1 0 1
      2        1 1 0                  1 0 0       so from the left, they could resume after 3, 1 and 2 blocks

The right column is a `_Rows`. Keys are the brief ones of `connectors/layout/prefix_keys.py`: `table/digest`.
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
_Rows = NDArray[np.uint64]  # a row for each block of a prompt, and a column for each 64 holders


@dataclass(frozen=True)
class Match:
    tokens: dict[int, int]  # by holder's bit: the longest prefix that it could resume from, if it has any
    shared: int = 0  # the longest prefix that anybody has KV of, with or without the state after it


class CacheIndex:
    def __init__(self) -> None:
        self._tables: dict[str, dict[str, bytes]] = defaultdict(dict)  # table, then digest, to holders' bits
        self._holders = 0  # the bits that are taken
        self._width = _WORD.itemsize  # bytes of every entry; they are equal, so that entries join into an array

    def join(self) -> int:
        """Returns a new holder's bit, which is its name in all other calls."""
        holder = ~self._holders & (self._holders + 1)  # the lowest free bit
        self._holders |= holder
        if holder.bit_length() > 8 * self._width:
            self._width += _WORD.itemsize
            for table in self._tables.values():
                table.update({digest: bits.ljust(self._width, b"\0") for digest, bits in table.items()})
        return holder

    def leave(self, holder: int) -> None:
        """Forgets the holder. The next `join` may give its bit to another."""
        self.clear(holder)
        self._holders &= ~holder

    def clear(self, holder: int) -> None:
        """Forgets all that the holder has, but not the holder. It walks the whole index."""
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
        """The bits of all who hold this key, which may be a full one."""
        name, _, digest = brief(key).rpartition("/")
        return _number(self._tables[name].get(digest, b""))

    def match(self, spec: CacheSpec, hashes: Sequence[str], limit: int) -> Match:
        """Each holder's longest prefix of at most `limit` tokens, for a prompt with these brief hashes.

        To resume after a block, a holder needs what every KV cache group needs there. So the groups' rows are ANDed,
        and each group is looked up only as far as somebody is still in the running. Dense groups come first,
        since what they alone allow is `Match.shared`.
        """
        hashes_per_block = spec.block // spec.hashing.unit
        blocks, shared = min(limit // spec.block, len(hashes) // hashes_per_block), 0
        usable: _Rows | None = None  # who could resume after each block
        for group in (*spec.dense, *spec.sparse):
            stride = spec.block // group.block  # of the group's rows, only those on a common block's edge count
            rows = self._rows(spec, group, hashes[: blocks * hashes_per_block])[stride - 1 :: stride]
            usable = rows if usable is None else usable[: len(rows)] & rows
            nonzero_words = np.flatnonzero(usable != 0)
            if not len(nonzero_words):  # in a dense group, nobody has any KV; in a sparse one, only states are lacking
                return Match({}, shared if group.window else 0)
            blocks = int(nonzero_words[-1]) // usable.shape[1] + 1  # up to the last row that has any bit
            if group.window is None:
                shared = blocks * spec.block
        assert usable is not None
        return Match(_longest(usable, spec.block), shared)

    def _rows(self, spec: CacheSpec, group: Group, hashes: Sequence[str]) -> _Rows:
        """For each of the group's blocks, who has all that the group needs to resume after it.

        That is every block up to there in a dense group, and the last `window` of them in a sparse one.
        """
        table, blocks = self._tables[spec.table(group)], spec.blocks(group, hashes)
        if group.window is None:
            until_first_miss = takewhile(bool, map(table.get, blocks))
            return np.bitwise_and.accumulate(self._array(until_first_miss))
        nobody = bytes(self._width)
        rows = self._array(map(table.get, blocks, repeat(nobody))).copy()
        covered = 1  # each row is the AND of so many blocks; a pass doubles that, until it is the window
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
    last = np.bitwise_or.accumulate(usable[::-1])  # going backwards, a bit stays set once it has been seen
    last[1:] ^= last[:-1]  # now it is set only where it was first seen, which is its holder's last row
    words = np.flatnonzero(last != 0)  # NumPy searches booleans several times faster
    # Only the few words with a bit are unpacked. A bit's place gives its holder, and its word's place the row.
    bits = np.unpackbits(last.ravel()[words].view(np.uint8), bitorder="little").view(bool)
    word, bit = np.divmod(np.flatnonzero(bits), 64)
    row, column = np.divmod(words[word], last.shape[1])
    holders, tokens = (64 * column + bit).tolist(), ((len(last) - row) * block).tolist()
    return {1 << holder: length for holder, length in zip(holders, tokens, strict=True)}
