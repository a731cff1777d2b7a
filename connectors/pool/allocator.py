"""Hands out parts of a fixed range of bytes."""

from bisect import bisect_left, insort
from collections.abc import Iterator

_ALIGNMENT = 64
_RUNS = 16


class Allocator:
    """Best fit, so that pages of one size reuse each other's room."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.used = 0
        self._taken: dict[int, int] = {}  # start: end
        self._gaps: list[tuple[int, int]] = []  # sorted (size, start), never adjacent
        self._gap_end: dict[int, int] = {}
        self._gap_start: dict[int, int] = {}
        self._open(0, capacity)

    def allocate(self, nbytes: int) -> int | None:
        size = max(1, -(-nbytes // _ALIGNMENT)) * _ALIGNMENT
        if (index := bisect_left(self._gaps, (size, 0))) == len(self._gaps):
            return None
        start = self._gaps[index][1]
        self._open(start + size, self._close(start))
        self._taken[start] = start + size
        self.used += size
        return start

    def free(self, start: int) -> None:
        end = self._taken.pop(start)
        self.used -= end - start
        if end in self._gap_end:
            end = self._close(end)
        if start in self._gap_start:
            self._close(start := self._gap_start[start])
        self._open(start, end)

    def runs(self, nbytes: int) -> Iterator[list[int]]:
        """The starts of the pieces, free or taken, that make up `nbytes` from each of the largest gaps on."""
        for _, start in self._gaps[: -_RUNS - 1 : -1]:
            run, end = [], start
            while end - start < nbytes and end < self.capacity:
                run.append(end)
                end = self._taken.get(end) or self._gap_end[end]
            if end - start >= nbytes:
                yield run

    def is_taken(self, start: int) -> bool:
        return start in self._taken

    def take_gap(self, start: int) -> None:
        self._taken[start] = self._close(start)
        self.used += self._taken[start] - start

    def _open(self, start: int, end: int) -> None:
        if start < end:
            insort(self._gaps, (end - start, start))
            self._gap_end[start], self._gap_start[end] = end, start

    def _close(self, start: int) -> int:
        end = self._gap_end.pop(start)
        del self._gap_start[end], self._gaps[bisect_left(self._gaps, (end - start, start))]
        return end
