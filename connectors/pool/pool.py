"""The book-keeping of a pool: which bytes hold what, who has leased it, and what goes first when room is needed."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from heapq import heapify, heappop, heappush
from itertools import count
from math import inf

from ray_epd.connectors.layout.prefix_keys import brief
from ray_epd.connectors.messages import Shape
from ray_epd.connectors.pool.allocator import Allocator
from ray_epd.connectors.pool.eviction import Ranking
from ray_epd.connectors.pool.feed import Feed


@dataclass(eq=False, slots=True)
class Entry:
    offset: int
    shape: Shape
    priority: float = 0.0
    key: str | None = None  # None until it is published
    leases: int = 0
    turn: int = -1  # its place among the evictable; older ones are stale


class Pool:
    """A leased entry never moves. Nor is a page evicted before those that build on it, which it would make useless."""

    def __init__(self, capacity: int, move: Callable[[int, int, int], object] = lambda *_: None) -> None:
        """`move` copies bytes within the memory, and takes target, source and size."""
        self._move = move
        self.memory = Allocator(capacity)
        self.leases = 0
        self.feed = Feed()
        self._ranking = Ranking(capacity)
        self._entries: dict[str, Entry] = {}
        self._at: dict[int, Entry] = {}  # the same, by offset
        self._children: Counter[str | None] = Counter()
        self._writing: set[str] = set()
        self._writing_bytes = 0
        self._evictable: list[tuple[float, int, Entry]] = []  # a heap
        self._turns = count()

    def find(self, key: str) -> Entry | None:
        return self._entries.get(key)

    def borrow(self, held: ExitStack, keys: Iterable[str], user: str) -> dict[str, Entry]:
        """Leases those that are here, and counts a use of each."""
        found = {key: held.enter_context(self.lease(self._entries[key])) for key in keys if key in self._entries}
        for key, entry in found.items():
            entry.priority = self._ranking.use(key, entry.shape, user)
        return found

    def reserve(self, held: ExitStack, shapes: Mapping[str, Shape], user: str, *, optional: bool) -> dict[str, Entry]:
        """Leases room for these, in order, as far as there is any.

        Optional ones get none if they are here or on their way, or if all that could make way is worth more.
        """
        here = self.borrow(held, shapes, user) if optional else {}
        missing = {key: shape for key, shape in shapes.items() if key not in here}
        priorities = [self._ranking.use(key, shape, user) for key, shape in missing.items()]
        self._ranking.trim(len(self._entries) + len(missing))
        room = {}
        for (key, shape), priority in zip(missing.items(), priorities, strict=True):
            if optional and key in self._writing:
                continue
            if optional and self._writing_bytes > self.memory.capacity // 2:  # saves must leave room for embeddings
                break
            if (entry := self.allocate(shape, priority if optional else inf)) is None:
                break
            entry.priority, room[key] = priority, held.enter_context(self.lease(entry))
            held.enter_context(self._being_written(key, shape.nbytes))
        return room

    def allocate(self, shape: Shape, priority: float = inf) -> Entry | None:
        """Room that the caller must lease at once, or None if evicting entries of lower priority makes none."""
        if not 0 < shape.nbytes <= self.memory.capacity:
            return None
        enough = self.memory.used - shape.nbytes
        while (offset := self.memory.allocate(shape.nbytes)) is None:
            if self.memory.used <= enough:  # to go on until a gap happens to fit could empty the pool
                self._join_gaps(shape.nbytes)
                enough = self.memory.used - shape.nbytes
                continue
            if not self._evictable or self._evictable[0][0] > priority:
                return None
            _, turn, entry = heappop(self._evictable)
            if entry.key is not None and entry.turn == turn:
                self.evict(entry.key)
        return Entry(offset, shape)

    def publish(self, key: str, entry: Entry) -> Entry:
        """Makes a leased entry findable. If the key is taken, the older entry stays and is returned."""
        if key not in self._entries:
            entry.key, self._entries[key], self._at[entry.offset] = key, entry, entry
            self._children[entry.shape.parent] += 1
            self.feed.update(added=[brief(key)])
        return self._entries[key]

    def evict(self, key: str) -> None:
        """Does nothing to an entry that is leased or built on."""
        if (entry := self._entries.get(key)) is None or entry.leases or self._children[key]:
            return
        entry.key, parent = None, entry.shape.parent
        del self._entries[key], self._at[entry.offset]
        self.memory.free(entry.offset)
        self.feed.update(removed=[brief(key)])
        self._children[parent] -= 1
        if not self._children[parent]:
            del self._children[parent]
            if parent in self._entries:
                self._offer(self._entries[parent])

    @contextmanager
    def lease(self, entry: Entry) -> Iterator[Entry]:
        """An entry that was never published is freed with its last lease."""
        entry.leases += 1
        self.leases += 1
        try:
            yield entry
        finally:
            entry.leases -= 1
            self.leases -= 1
            if entry.key is not None:
                self._offer(entry)
            elif not entry.leases:
                self.memory.free(entry.offset)

    @contextmanager
    def _being_written(self, key: str, nbytes: int) -> Iterator[None]:
        self._writing.add(key)
        self._writing_bytes += nbytes
        try:
            yield
        finally:
            self._writing.discard(key)
            self._writing_bytes -= nbytes

    def _join_gaps(self, nbytes: int) -> None:
        """Empties a run of `nbytes` into the other gaps, if there is one whose entries can all move."""
        for run in self.memory.runs(nbytes):
            taken = [start for start in run if self.memory.is_taken(start)]
            if any(start not in self._at or self._at[start].leases for start in taken):
                continue
            gaps = set(run) - set(taken)
            for start in gaps:
                self.memory.take_gap(start)
            found = [self.memory.allocate(self._at[start].shape.nbytes) for start in taken]
            targets = [target for target in found if target is not None]
            if fits := len(targets) == len(taken):
                for start, target in zip(taken, targets, strict=True):
                    entry = self._at[target] = self._at.pop(start)
                    self._move(target, start, entry.shape.nbytes)
                    entry.offset = target
            for start in (*gaps, *(taken if fits else targets)):
                self.memory.free(start)
            if fits:
                return

    def _offer(self, entry: Entry) -> None:
        if entry.leases or self._children[entry.key]:
            return
        entry.turn = next(self._turns)
        heappush(self._evictable, (entry.priority, entry.turn, entry))
        if len(self._evictable) > 2 * len(self._entries) + 64:
            self._evictable = [item for item in self._evictable if item[2].key and item[2].turn == item[1]]
            heapify(self._evictable)
