"""The book-keeping of a pool: which bytes hold what, who has leased it, and what goes first when room is needed."""

from bisect import bisect
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from ray_epd.connectors.messages import Shape

_ALIGNMENT = 64


class Allocator:
    """First fit over a fixed range of bytes."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.used = 0
        self._gaps = [(0, capacity)]  # sorted (start, end), never adjacent
        self._ends: dict[int, int] = {}

    def allocate(self, nbytes: int) -> int | None:
        size = max(1, -(-nbytes // _ALIGNMENT)) * _ALIGNMENT
        for index, (start, end) in enumerate(self._gaps):
            if end - start >= size:
                self._gaps[index : index + 1] = [(start + size, end)] if end - start > size else []
                self._ends[start] = start + size
                self.used += size
                return start
        return None

    def free(self, start: int) -> None:
        end = self._ends.pop(start)
        self.used -= end - start
        index = bisect(self._gaps, (start, end))
        if index < len(self._gaps) and self._gaps[index][0] == end:
            end = self._gaps.pop(index)[1]
        if index and self._gaps[index - 1][1] == start:
            index -= 1
            start = self._gaps.pop(index)[0]
        self._gaps.insert(index, (start, end))


@dataclass(eq=False)
class Entry:
    offset: int
    shape: Shape
    key: str | None = None  # None until it is published
    leases: int = 0


class Pool:
    """A leased entry never moves. Published entries without a lease are evicted, least recently used first."""

    def __init__(self, capacity: int) -> None:
        self.memory = Allocator(capacity)
        self.leases = 0
        self._entries: dict[str, Entry] = {}
        self._idle: OrderedDict[str, Entry] = OrderedDict()

    def find(self, key: str) -> Entry | None:
        return self._entries.get(key)

    def allocate(self, shape: Shape) -> Entry | None:
        """Room that the caller must lease at once, or None if leased entries leave none."""
        if shape.nbytes > self.memory.capacity:
            return None
        while (offset := self.memory.allocate(shape.nbytes)) is None:
            if not self._idle:
                return None
            key, entry = self._idle.popitem(last=False)
            del self._entries[key]
            self.memory.free(entry.offset)
        return Entry(offset, shape)

    def publish(self, key: str, entry: Entry) -> Entry:
        """Makes a leased entry findable. If the key is taken, the older entry stays and is returned."""
        if key not in self._entries:
            entry.key, self._entries[key] = key, entry
        return self._entries[key]

    @contextmanager
    def lease(self, entry: Entry) -> Iterator[Entry]:
        """An entry that was never published is freed with its last lease."""
        if entry.key is not None:
            self._idle.pop(entry.key, None)
        entry.leases += 1
        self.leases += 1
        try:
            yield entry
        finally:
            entry.leases -= 1
            self.leases -= 1
            if entry.leases == 0 and entry.key is None:
                self.memory.free(entry.offset)
            elif entry.leases == 0 and entry.key is not None:
                self._idle[entry.key] = entry
