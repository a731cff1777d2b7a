"""Hands out parts of a fixed range of bytes."""

from bisect import bisect_left, insort
from collections.abc import Iterator

_ALIGNMENT = 64
_MOST_RUNS = 16  # `runs` tries at most this many of the largest free gaps as starting points


class Allocator:
    """A best-fit allocator, so that pages of one size reuse each other's space. It only computes offsets."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.used = 0
        self._taken: dict[int, int] = {}  # start: end
        self._gaps: list[tuple[int, int]] = []  # sorted (size, start), never adjacent
        self._gap_end: dict[int, int] = {}  # by the gap's start
        self._gap_start: dict[int, int] = {}  # by the gap's end
        self._add_gap(0, capacity)

    def allocate(self, nbytes: int) -> int | None:
        """Takes `nbytes`, rounded up to the alignment, and returns their start. None if no gap is large enough."""
        size = max(1, -(-nbytes // _ALIGNMENT)) * _ALIGNMENT
        if (index := bisect_left(self._gaps, (size, 0))) == len(self._gaps):
            return None
        start = self._gaps[index][1]
        gap_end = self._remove_gap(start)
        self._add_gap(start + size, gap_end)
        self._taken[start] = start + size
        self.used += size
        return start

    def free(self, start: int) -> None:
        """Gives back the piece at `start`, which the very next `allocate` may hand out. Adjacent gaps become one."""
        end = self._taken.pop(start)
        self.used -= end - start
        if end in self._gap_end:
            end = self._remove_gap(end)
        if start in self._gap_start:
            start = self._gap_start[start]
            self._remove_gap(start)
        self._add_gap(start, end)

    def runs(self, nbytes: int) -> Iterator[list[int]]:
        """Yields contiguous ranges of at least `nbytes` that could be cleared to make one free gap.

        Each range begins at one of the largest gaps, and is given as the offsets of its consecutive pieces, free or
        taken.
        """
        for _, start in reversed(self._gaps[-_MOST_RUNS:]):
            run, end = [], start
            while end - start < nbytes and end < self.capacity:
                run.append(end)
                end = self._taken.get(end) or self._gap_end[end]
            if end - start >= nbytes:
                yield run

    def is_taken(self, start: int) -> bool:
        return start in self._taken

    def take_gap(self, start: int) -> None:
        """Takes the whole gap at `start`, as if it had been allocated."""
        self._taken[start] = self._remove_gap(start)
        self.used += self._taken[start] - start

    def _add_gap(self, start: int, end: int) -> None:
        if start < end:
            insort(self._gaps, (end - start, start))
            self._gap_end[start], self._gap_start[end] = end, start

    def _remove_gap(self, start: int) -> int:
        """Returns the gap's end."""
        end = self._gap_end.pop(start)
        del self._gap_start[end], self._gaps[bisect_left(self._gaps, (end - start, start))]
        return end
