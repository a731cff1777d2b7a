"""The book-keeping of a pool: which bytes hold what, who has leased it, and what goes first when room is needed.

    reserve ──▶ leased, being written ──publish──▶ leased, readable ◀──borrow / last lease ends──▶ idle
                    │ last lease ends                                                               │ evict
                    ▼                                                                               ▼
                  freed                                                                           freed

An entry's bytes may be touched only under a lease: written before it is published, and read after. An idle entry may be
moved or evicted by any call that allocates, so its offset is valid only while it is leased.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from heapq import heapify, heappop, heappush
from itertools import count
from math import inf
from typing import Protocol

from ray_epd.connectors.layout.prefix_keys import brief
from ray_epd.connectors.messages import Shape
from ray_epd.connectors.pool.allocator import Allocator
from ray_epd.connectors.pool.eviction import Ranking
from ray_epd.connectors.pool.feed import Feed

_HEAP_SLACK = 64  # the heap is rebuilt when it has more than 2 * entries + this many items


@dataclass(eq=False, slots=True)
class Entry:
    offset: int
    shape: Shape
    priority: float = 0.0
    key: str | None = None  # None until it is published, and again once it is evicted
    leases: int = 0
    heap_stamp: int = -1  # the stamp of its latest item in the eviction heap; items with other stamps are stale


class LowerTier(Protocol):
    """A larger and slower cache under the pool; see `disk/tier.py`. `is_reused` is `Ranking.is_reused`."""

    def __len__(self) -> int: ...

    def keeps(self, key: str) -> bool: ...

    def touch(self, keys: Iterable[str]) -> None:
        """These keys have been asked for, whether or not the pool has them."""

    def wants(self, *, is_reused: bool) -> bool:
        """Whether it would take a new entry."""

    def note_use(self, key: str, entry: Entry, *, is_reused: bool) -> None:
        """A published entry is new, or has been used. It may be leased from here."""

    def note_arrival(self, key: str) -> None: ...
    def note_eviction(self, key: str) -> None: ...


class Pool:
    """Tracks a pool's entries, and evicts them to make room.

    A leased entry is never moved or evicted. A parent page is never evicted before its children, which need it.
    """

    def __init__(self, capacity: int, move: Callable[[int, int, int], object] = lambda *_: None) -> None:
        """`move` copies bytes within the memory, and takes target, source and size."""
        self._move = move
        self.memory = Allocator(capacity)
        self.leases = 0
        self.feed = Feed()
        self.below: LowerTier | None = None
        self._ranking = Ranking(capacity)
        self._entries: dict[str, Entry] = {}
        self._at: dict[int, Entry] = {}  # the published entries, by offset
        self._children: Counter[str | None] = Counter()  # how many published entries have each key as their parent
        self._writing: set[str] = set()  # the keys of open reservations
        self._writing_bytes = 0
        self._evictable: list[tuple[float, int, Entry]] = []  # a heap of (priority, stamp, entry)
        self._stamps = count()

    def find(self, key: str) -> Entry | None:
        """Returns the published entry without leasing it."""
        return self._entries.get(key)

    def borrow(self, held: ExitStack, keys: Collection[str], user: str) -> dict[str, Entry]:
        """Returns the entries of those keys that are in the pool, leased until `held` closes. Counts a use of each."""
        found = {key: held.enter_context(self.lease(self._entries[key])) for key in keys if key in self._entries}
        if self.below is not None:
            self.below.touch(keys)
        for key, entry in found.items():
            entry.priority = self._ranking.use(key, entry.shape, user)
            if self.below is not None:
                self.below.note_use(key, entry, is_reused=self._ranking.is_reused(key))
        return found

    def reserve(self, held: ExitStack, shapes: Mapping[str, Shape], user: str, *, optional: bool) -> dict[str, Entry]:
        """Returns room to write these entries into, leased until `held` closes. What is not published by then is freed.

        It goes through `shapes` in order, and stops at the first that gets no room, so the result may lack keys.

        `optional` entries are those that nobody waits for, such as saved prefixes. If the pool already has such an
        entry, it is leased but not returned. If another caller is writing it, it is skipped. The other optional entries
        evict nothing of a higher priority, and get no room while more than half of the pool is reserved. An optional
        entry that the tier `below` lacks and wants evicts anything, since it can get there only through the pool.
        """
        here, below = self.borrow(held, shapes, user) if optional else {}, self.below
        missing = {key: shape for key, shape in shapes.items() if key not in here}
        priorities = [self._ranking.use(key, shape, user) for key, shape in missing.items()]
        self._ranking.trim(len(self._entries) + len(missing), len(below or ()))
        room = {}
        for (key, shape), priority in zip(missing.items(), priorities, strict=True):
            if optional and key in self._writing:
                continue
            if optional and self._writing_bytes > self.memory.capacity // 2:  # saves must leave room for embeddings
                break
            is_kept = below is not None and below.keeps(key)
            is_wanted = below is not None and not is_kept and below.wants(is_reused=self._ranking.is_reused(key))
            if (entry := self.allocate(shape, inf if is_wanted or not optional else priority)) is None:
                if optional and is_kept:  # the pages after it are of use all the same
                    continue
                break
            entry.priority, room[key] = priority, held.enter_context(self.lease(entry))
            held.enter_context(self._being_written(key, shape.nbytes))
        return room

    def allocate(self, shape: Shape, priority: float = inf) -> Entry | None:
        """Returns an unpublished entry, which the caller must lease at once: only the end of a lease frees it.

        To make room, it evicts idle entries of at most this priority, and may move others. Returns None if that is not
        enough; what was evicted on the way stays evicted.
        """
        if not 0 < shape.nbytes <= self.memory.capacity:
            return None
        # Evicting until some gap happens to fit could empty a fragmented pool. So each time that evictions have freed
        # as many bytes as are needed, try to defragment instead.
        join_at = self.memory.used - shape.nbytes
        while (offset := self.memory.allocate(shape.nbytes)) is None:
            if self.memory.used <= join_at:
                self._join_gaps(shape.nbytes)
                join_at = self.memory.used - shape.nbytes
                continue
            if not self._evictable or self._evictable[0][0] > priority:
                return None
            _, stamp, entry = heappop(self._evictable)
            if entry.key is not None and entry.heap_stamp == stamp:
                self.evict(entry.key)
        return Entry(offset, shape)

    def publish(self, key: str, entry: Entry) -> Entry:
        """Lets others find and read a leased entry, so call it only once the entry is completely written.

        Returns the entry that now has the key. If the key was taken, that is the older entry, on which this call takes
        no lease, and `entry` is freed when its last lease ends.
        """
        if key not in self._entries:
            entry.key, self._entries[key], self._at[entry.offset] = key, entry, entry
            self._children[entry.shape.parent] += 1
            self.feed.update(added=[brief(key)])
            if self.below is not None:
                self.below.note_arrival(key)
                self.below.note_use(key, entry, is_reused=self._ranking.is_reused(key))
        return self._entries[key]

    def evict(self, key: str) -> None:
        """Frees the entry's bytes for reuse at once. Does nothing if it is absent, leased, or the parent of another."""
        if (entry := self._entries.get(key)) is None or entry.leases or self._children[key]:
            return
        entry.key, parent = None, entry.shape.parent
        del self._entries[key], self._at[entry.offset]
        self.memory.free(entry.offset)
        self.feed.update(removed=[brief(key)])
        if self.below is not None:
            self.below.note_eviction(key)
        self._children[parent] -= 1
        if not self._children[parent]:
            del self._children[parent]
            if parent in self._entries:
                self._mark_evictable(self._entries[parent])

    @contextmanager
    def lease(self, entry: Entry) -> Iterator[Entry]:
        """Keeps the entry in place. After its last lease, it is evictable if published, and is freed if not."""
        entry.leases += 1
        self.leases += 1
        try:
            yield entry
        finally:
            entry.leases -= 1
            self.leases -= 1
            if entry.key is not None:
                self._mark_evictable(entry)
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
        """Defragments: tries to make one gap of `nbytes`, by moving the entries of some range into gaps elsewhere.

        A range is usable only if all its entries are published and idle, and all fit elsewhere. If no range is usable,
        nothing changes.
        """
        for run in self.memory.runs(nbytes):
            taken = [start for start in run if self.memory.is_taken(start)]
            if any(start not in self._at or self._at[start].leases for start in taken):
                continue
            gaps = set(run) - set(taken)
            for start in gaps:  # so that no entry gets its new place within the range
                self.memory.take_gap(start)
            found = [self.memory.allocate(self._at[start].shape.nbytes) for start in taken]
            targets = [target for target in found if target is not None]
            if len(targets) < len(taken):  # undo, and try the next range
                for start in (*gaps, *targets):
                    self.memory.free(start)
                continue
            for start, target in zip(taken, targets, strict=True):
                entry = self._at[target] = self._at.pop(start)
                self._move(target, start, entry.shape.nbytes)
                entry.offset = target
            for start in (*gaps, *taken):
                self.memory.free(start)
            return

    def _mark_evictable(self, entry: Entry) -> None:
        """Puts the entry on the heap at its present priority, unless it is leased or has children."""
        if entry.leases or self._children[entry.key]:
            return
        entry.heap_stamp = next(self._stamps)
        heappush(self._evictable, (entry.priority, entry.heap_stamp, entry))
        if len(self._evictable) > 2 * len(self._entries) + _HEAP_SLACK:
            self._evictable = [
                (priority, stamp, other)
                for priority, stamp, other in self._evictable
                if other.key and other.heap_stamp == stamp
            ]
            heapify(self._evictable)
