"""A list of copies between addresses: what the planner makes, and what transports carry out."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]


class TransferError(Exception):
    """The copies were not all made, and none will be made any more."""


class UnsettledError(TransferError):
    """The copies were not all made, and some may still be, until the transport has settled."""


@dataclass(frozen=True)
class Copies:
    """Copy `size[i]` bytes from address `source[i]` to address `target[i]`."""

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
        if len(parts) == 1:
            return parts[0]
        return Copies(*(np.concatenate([getattr(p, name) for p in parts]) for name in ("source", "target", "size")))

    def merged(self) -> "Copies":
        """The same bytes in order of target, with pieces that are adjacent on both sides made one."""
        return self[np.argsort(self.target, kind="stable")].joined()

    def joined(self) -> "Copies":
        """The same bytes in the same order, with neighbours that are adjacent on both sides made one."""
        if not len(size := self.size):
            return self
        starts = run_starts((np.diff(self.source) == size[:-1]) & (np.diff(self.target) == size[:-1]))
        return Copies(self.source[starts], self.target[starts], np.add.reduceat(size, starts))

    def reversed(self) -> "Copies":
        return Copies(self.target, self.source, self.size)

    def packed(self, address: int) -> Ints:
        """Where each piece starts when all lie back to back from `address` on."""
        return address + np.cumsum(self.size) - self.size

    def chunks(self, limit: int) -> Iterator["Copies"]:
        """Runs of `limit` bytes and a shorter last one. A piece that crosses a boundary is cut."""
        starts, total = self.packed(0), self.nbytes
        for low in range(0, total, limit):
            part = slice(np.searchsorted(starts, low, "right") - 1, np.searchsorted(starts, low + limit))
            skip = np.maximum(low - starts[part], 0)
            size = np.minimum(self.size[part], low + limit - starts[part]) - skip
            yield Copies(self.source[part] + skip, self.target[part] + skip, size)


def run_starts(continues: NDArray[np.bool_]) -> Ints:
    """Takes, for each item but the first, whether it continues the one before."""
    return np.flatnonzero(np.concatenate(([True], ~continues)))
