"""One proxy's index of which workers and pools hold which KV blocks and embeddings. It does no I/O.

Each *holder*, be it a worker or a pool, is one bit of an integer, and each key maps to the bits of those who hold it.
So one walk along a prompt answers for all holders. With three of them, and full attention:

    block   who holds it   who holds it and all before it
      0        1 1 1                  1 1 1
      1        1 0 1                  1 0 1
      2        1 1 0                  1 0 0       so from the left, they could resume after 3, 1 and 2 blocks

The right column is a `_Rows`. Keys have the form `table/digest`, with the digest shortened to its *brief* form by
`connectors/layout/prefix_keys.py`. That module also defines *dense* (full attention) and *sparse* KV cache groups.

No call walks the whole index, since it lives on the proxy's event loop. A holder that is cleared is only marked as
*stale*, which hides its bit from every answer. A *sweep* then takes the bit out of the entries, a few at a time.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, repeat, takewhile
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ray_epd.connectors.layout.prefix_keys import CacheSpec, Group, brief

_SWEPT_AT_ONCE = 512  # entries, in one call of `sweep`
_SWEPT_WITH_UPDATE = 64  # entries, and one more for each that the update adds
_WORD = np.dtype("<u8")
_Rows = NDArray[np.uint64]  # a row for each block of a prompt, and a column for each 64 holders


@dataclass(frozen=True)
class Match:
    tokens: dict[int, int]  # by holder's bit: the longest prefix that it could resume from, if it has any
    shared: int = 0  # the longest prefix whose dense KV any holder has, even without the sparse state to resume there


class CacheIndex:
    def __init__(self) -> None:
        self._tables: dict[str, dict[str, bytes]] = defaultdict(dict)  # table, then digest, to holders' bits
        self._holders = 0  # the bits that are taken
        self._filled = 0  # those that have been given a key since they were last cleared
        self._stale = 0  # those that have been cleared, but may still be set in entries
        self._width = _WORD.itemsize  # bytes of an entry; entries of equal width join into an array
        self._narrowest = self._width  # the smallest entry's width; it lags until a sweep has padded the older entries
        self._sweep = self._walk()  # it starts when it is first advanced

    def join(self) -> int:
        """Returns a new holder's bit, which is its name in all other calls."""
        holder = _lowest(~(self._holders | self._stale))
        self._holders |= holder
        if holder.bit_length() > 8 * self._width:
            self._width += _WORD.itemsize
        return holder

    def leave(self, holder: int) -> None:
        """Forgets the holder. Once its bit has been swept, `join` may give it to another."""
        self.clear(holder)
        self._holders &= ~holder

    def clear(self, holder: int) -> None:
        """Forgets all of the holder's keys at once. The holder keeps its bit.

        Before the holder's next `update`, call `sweep` until it returns False.
        """
        self._stale |= holder & self._filled
        self._filled &= ~holder

    def sweep(self, holder: int) -> bool:
        """Does a little of the work that `clear` has left, and returns whether the holder needs more calls.

        One sweep serves all stale holders. So only calls for the stale holder with the lowest bit do any work, and
        calls for the others just check whether it is done.
        """
        if holder == _lowest(self._stale & self._holders):
            self._advance(_SWEPT_AT_ONCE)
        return bool(holder & self._stale)

    def update(self, holder: int, held: Collection[str], gone: Iterable[str]) -> None:
        """Records the keys that a holder has added and evicted.

        It also sweeps a little, since nobody calls `sweep` for a holder that has left.
        """
        while holder & self._stale:  # only if the caller has not swept
            self._advance(_SWEPT_AT_ONCE)
        self._advance(_SWEPT_WITH_UPDATE + len(held))
        if held:
            self._filled |= holder
        for key in held:
            name, _, digest = key.rpartition("/")
            table = self._tables[name]
            table[digest] = (_number(table.get(digest, b"")) | holder).to_bytes(self._width, "little")
        for key in gone:
            name, _, digest = key.rpartition("/")
            if others := _number(self._tables[name].pop(digest, b"")) & ~holder:
                self._tables[name][digest] = others.to_bytes(self._width, "little")

    def holders(self, key: str) -> int:
        """Returns the bits of all holders of this key, which may be in its full or its brief form."""
        name, _, digest = brief(key).rpartition("/")
        return _number(self._tables[name].get(digest, b"")) & ~self._stale

    def match(self, spec: CacheSpec, hashes: Sequence[str], limit: int) -> Match:
        """Each holder's longest prefix of at most `limit` tokens, for a prompt with these brief hashes.

        To resume after a block, a holder needs what every KV cache group needs there. So the groups' rows are ANDed,
        and each group is looked up only as far as some holder could still resume. Dense groups come first,
        since `Match.shared` is the result for those groups alone.
        """
        hashes_per_block = spec.block // spec.hashing.unit
        blocks, shared = min(limit // spec.block, len(hashes) // hashes_per_block), 0
        usable: _Rows | None = None  # who could resume after each block
        for group in (*spec.dense, *spec.sparse):
            stride = spec.block // group.block  # of the group's rows, only those on a common block's edge count
            rows = self._rows(spec, group, hashes[: blocks * hashes_per_block])[stride - 1 :: stride]
            usable = rows if usable is None else usable[: len(rows)] & rows
            nonzero_words = np.flatnonzero(usable != 0)
            # nobody can resume; if the group is sparse, the dense KV in `shared` still exists
            if not len(nonzero_words):
                return Match({}, shared if group.window else 0)
            blocks = int(nonzero_words[-1]) // usable.shape[1] + 1  # up to the last row that has any bit
            if group.window is None:
                shared = blocks * spec.block
        assert usable is not None
        return Match(_longest(usable, spec.block), shared)

    def _rows(self, spec: CacheSpec, group: Group, hashes: Sequence[str]) -> _Rows:
        """Returns a row for each of the group's blocks, with the holders that could resume after that block.

        In a dense group, a holder needs every block up to there. In a sparse group, it needs the last `window` blocks.
        """
        table, blocks = self._tables[spec.table(group)], spec.blocks(group, hashes)
        if group.window is None:
            until_first_miss = takewhile(bool, map(table.get, blocks))
            return np.bitwise_and.accumulate(self._array(until_first_miss))
        nobody = bytes(self._width)
        rows = self._array(map(table.get, blocks, repeat(nobody))).copy()
        covered = 1  # how many blocks each row is the AND of; each pass doubles this, up to the window
        while step := min(covered, group.window - covered):
            rows[step:] &= rows[:-step]
            covered += step
        return rows

    def _array(self, entries: Iterable[Any]) -> _Rows:
        """The entries as rows, without the stale bits."""
        if self._narrowest < self._width:
            entries = map(bytes.ljust, entries, repeat(self._width), repeat(b"\0"))
        rows = np.frombuffer(b"".join(entries), _WORD).reshape(-1, self._width // _WORD.itemsize)
        return rows & ~np.frombuffer(self._stale.to_bytes(self._width, "little"), _WORD) if self._stale else rows

    def _advance(self, entries: int) -> None:
        """Sweeps up to `entries` entries, if any need it. When one sweep has ended, the next call starts another."""
        if (self._stale or self._narrowest < self._width) and sum(islice(self._sweep, entries)) < entries:
            self._sweep = self._walk()

    def _walk(self) -> Iterator[bool]:
        """Clears the bits that are stale at its start. It yields after each entry, so tables may change meanwhile."""
        stale, width = self._stale, self._width
        for table in list(self._tables.values()):
            digests = list(table)
            while digests:
                bits = table.get(digest := digests.pop(), b"")
                if not (others := _number(bits) & ~stale):
                    table.pop(digest, None)
                elif others != _number(bits) or len(bits) < width:
                    table[digest] = others.to_bytes(self._width, "little")
                yield True
        self._stale &= ~stale
        self._narrowest = width


def _lowest(bits: int) -> int:
    return bits & -bits


def _number(bits: bytes) -> int:
    return int.from_bytes(bits, "little")


def _longest(usable: _Rows, block: int) -> dict[int, int]:
    """Returns each holder's prefix length in tokens, which ends at the last row that has its bit."""
    last = np.bitwise_or.accumulate(usable[::-1])  # going backwards, a bit stays set once it has been seen
    last[1:] ^= last[:-1]  # now it is set only where it was first seen, which is its holder's last row
    words = np.flatnonzero(last != 0)  # NumPy searches booleans several times faster
    # Only the few words with a bit are unpacked. A bit's place gives its holder, and its word's place the row.
    bits = np.unpackbits(last.ravel()[words].view(np.uint8), bitorder="little").view(bool)
    word, bit = np.divmod(np.flatnonzero(bits), 64)
    row, column = np.divmod(words[word], last.shape[1])
    holders, tokens = (64 * column + bit).tolist(), ((len(last) - row) * block).tolist()
    return {1 << holder: length for holder, length in zip(holders, tokens, strict=True)}
