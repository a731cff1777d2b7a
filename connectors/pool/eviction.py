"""The pool's eviction policy: it gives each entry a priority, and the lowest is evicted first. It does no I/O.

Keeping a byte is worth `rate of use * seconds saved per byte * exp(-age / horizon)`. The logarithm of that, times the
horizon, orders entries the same way and does not change as they age, so it can sit in a heap:

    priority = time of last use + horizon * log(rate of use * seconds saved per byte)

Time is counted in bytes: the clock advances by an entry's size each time one is used, so nothing ages while the pool is
idle. The horizon is the mean wait between an entry's first use and its second. The rate is learnt separately for
entries that have been used once, 2 to 3 times, 4 to 7 times and so on. A pool far smaller than the horizon thus keeps
what is used often (like LFU), and a large one keeps what is recent (like LRU).

A page's parent is the page before it in its prefix. A page is credited with its parent's uses, divided by the number of
different pages that have followed that parent. So the next page of a conversation gets all of those uses, and a page
that follows a widely shared system prompt gets almost none.
"""

from collections import OrderedDict
from dataclasses import dataclass
from math import log

from ray_epd.connectors.records import Shape

# Uses are remembered for this many times as many keys as the pool holds, so that an evicted entry's are not forgotten.
_POOLS_REMEMBERED = 16
_LEARNING_POOLS = 256  # A `_UseClass` halves its counters once this many times the pool's capacity has entered it.
_GUESS_POOLS = 1 / 16  # A `_UseClass`'s initial guess weighs as much as observing this share of the pool's capacity.
_SPARE_ENTRIES = 64  # added to the pool's count of entries, so that a pool with few still remembers some
_CLASSES = 6  # the number of use classes: 1 use, 2 to 3, 4 to 7, and so on; the last has all from 32 up


class _UseClass:
    """Learns how many of the entries with about `uses` uses are used once more, and how soon.

    It starts from a guess: half of them are, after a wait of `capacity / uses`.
    """

    def __init__(self, uses: int, capacity: int) -> None:
        self._span = _LEARNING_POOLS * capacity
        self._entered = _GUESS_POOLS * capacity  # bytes that have come into this class
        self._reused = self._entered / 2  # those of them that were used again
        self._waited = self._reused * capacity / uses  # the sum of their waits for that use

    @property
    def wait(self) -> float:
        return self._waited / self._reused

    @property
    def rate(self) -> float:
        return self._reused / self._entered / self.wait

    def enter(self, nbytes: int) -> None:
        self._entered += nbytes
        if self._entered > self._span:  # decay the old counts; adding 1 keeps the divisors above 0
            self._entered, self._reused, self._waited = self._entered / 2, self._reused / 2 + 1, self._waited / 2 + 1

    def reuse(self, nbytes: int, wait: int) -> None:
        self._reused += nbytes
        self._waited += nbytes * wait


@dataclass(slots=True)
class _History:
    uses: int = 0
    time: int = 0  # the clock at the last use
    user: str | None = None  # who used it last
    credited_uses: float = 0.0  # its uses, or its share of its parent's if that is more
    branches: int = 0  # the number of different pages that have followed it


class Ranking:
    """Remembers how each key has been used, whether or not the pool still has it."""

    def __init__(self, capacity: int) -> None:
        self._time, self._span = 0, _POOLS_REMEMBERED * capacity
        self._histories: OrderedDict[int, _History] = OrderedDict()  # by the key's hash, least recently used first
        self._classes = [_UseClass(1 << n, capacity) for n in range(_CLASSES)]
        # The running mean of log(worth). Priorities are relative to it, so that when the horizon changes, those of
        # typical entries stay comparable with the ones already in the heap.
        self._mean_log_worth = 0.0

    def use(self, key: str, shape: Shape, user: str) -> float:
        """Records a use of the key, and returns its new priority. Call it for a parent before its child.

        Consecutive uses by the same `user`, such as the stages of one attempt, count as one.
        """
        history = self._histories.setdefault(hash(key), _History())
        self._histories.move_to_end(hash(key))
        if history.user != user:
            self._count(key, shape, history)
            history.user = user
        history.time = self._time
        # This is the formula in the module's docstring. The rate is taken relative to that of entries used once, and
        # the worth relative to the mean worth.
        used_once = self._classes[0]
        horizon, rate = used_once.wait, self._class_of(history).rate / used_once.rate
        return self._time + horizon * (log(rate * shape.worth) - self._mean_log_worth)

    def is_reused(self, key: str) -> bool:
        """Whether the key has been used twice, or is credited with so many of its parent's uses."""
        return (history := self._histories.get(hash(key))) is not None and history.credited_uses >= 2

    def trim(self, entries: int, on_disk: int = 0) -> None:
        """Forgets the keys that were used longest ago, keeping enough for a pool and a disk with this many entries."""
        while len(self._histories) > _POOLS_REMEMBERED * (entries + _SPARE_ENTRIES) + on_disk:
            self._histories.popitem(last=False)

    def _count(self, key: str, shape: Shape, history: _History) -> None:
        """Advances the clock, and moves the key from the class that it was in to the one for its new count of uses."""
        self._time += shape.nbytes
        weight = min(1, shape.nbytes / min(self._time, self._span))
        self._mean_log_worth += (log(shape.worth) - self._mean_log_worth) * weight
        if history.uses:
            self._class_of(history).reuse(shape.nbytes, self._time - history.time)
        history.credited_uses = history.uses = history.uses + 1
        if shape.parent and (parent := self._histories.get(hash(shape.parent))):
            # A parent in the same cache group is the page before this one. A parent in another group is the
            # full-attention page that this recurrent state or sliding-window page belongs to. In that case this page
            # does not count as a branch, and is credited with all of the parent's uses.
            follows = key.rpartition("/")[0] == shape.parent.rpartition("/")[0]
            if follows and history.uses == 1:
                parent.branches += 1
            sharers = max(1, parent.branches) if follows else 1
            history.credited_uses = max(history.uses, parent.credited_uses / sharers)
        self._class_of(history).enter(shape.nbytes)

    def _class_of(self, history: _History) -> _UseClass:
        return self._classes[min(int(history.credited_uses).bit_length(), _CLASSES) - 1]
