"""A list of copies between addresses: what the planner makes, and what transports carry out."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]


class TransferError(Exception):
    """A transfer failed. Unless this is an UnsettledError, nothing writes to its targets any more."""


class UnsettledError(TransferError):
    """A transfer failed, and may still write to its targets. Reuse them only after the transport's `settled`."""


@dataclass(frozen=True)
class Copies:
    """Copy `size[i]` bytes from address `source[i]` to address `target[i]`. Each i is called a piece."""

    source: Ints
    target: Ints
    size: Ints

    @property
    def nbytes(self) -> int:
        return int(self.size.sum())

    def __len__(self) -> int:
        return len(self.size)

    def __getitem__(self, index: slice | Ints | NDArray[np.bool_]) -> "Copies":
        return Copies(self.source[index], self.target[index], self.size[index])

    @staticmethod
    def join(parts: Sequence["Copies"]) -> "Copies":
        """Concatenates the lists, and merges no pieces. There must be at least one list."""
        if len(parts) == 1:
            return parts[0]
        return Copies(*(np.concatenate([getattr(p, name) for p in parts]) for name in ("source", "target", "size")))

    def merged(self) -> "Copies":
        """Returns the same copies sorted by target, merging pieces that are contiguous in both source and target."""
        return self[np.argsort(self.target, kind="stable")].joined()

    def joined(self) -> "Copies":
        """Returns the same copies in the same order, merging consecutive pieces that are contiguous on both sides."""
        size = self.size
        if not len(size):
            return self
        starts = run_starts((np.diff(self.source) == size[:-1]) & (np.diff(self.target) == size[:-1]))
        return Copies(self.source[starts], self.target[starts], np.add.reduceat(size, starts))

    def reversed(self) -> "Copies":
        """The same pieces in the same order, copied in the other direction."""
        return Copies(self.target, self.source, self.size)

    def packed(self, address: int) -> Ints:
        """Returns the address of each piece if all are packed back to back, starting at `address`."""
        return address + np.cumsum(self.size) - self.size

    def chunks(self, limit: int) -> Iterator["Copies"]:
        """Splits the list into lists of `limit` bytes and a shorter last one. A piece on a boundary is cut there."""
        starts = self.packed(0)
        for low in range(0, self.nbytes, limit):
            high = low + limit
            part = slice(np.searchsorted(starts, low, "right") - 1, np.searchsorted(starts, high))
            skip = np.maximum(low - starts[part], 0)  # what earlier chunks have taken of the first piece
            size = np.minimum(self.size[part], high - starts[part]) - skip
            yield Copies(self.source[part] + skip, self.target[part] + skip, size)


def run_starts(continues: NDArray[np.bool_]) -> Ints:
    """Returns the index at which each run of items starts. `continues[i]` says that item i + 1 continues item i."""
    return np.flatnonzero(np.concatenate(([True], ~continues)))
