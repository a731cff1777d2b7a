"""What a pool's entry is worth keeping. Pure.

Keeping a byte is worth `rate of use * seconds saved per byte * exp(-age / horizon)`. The logarithm of that, times the
horizon, orders entries the same way and does not change as they age, so it can sit in a heap:

    priority = time of last use + horizon * log(rate of use * seconds saved per byte)

Time is counted in bytes used, so a quiet night ages nothing. The horizon is how long a second use usually takes to
come. The rate is learnt for entries that have been used once, 2 to 3 times, 4 to 7 times and so on. A pool far smaller
than the horizon thus keeps what has proved itself, and a large one keeps what is recent.

A new page starts with its share of its parent's uses: all of them if a conversation goes on, and next to none after a
system prompt that many different requests share.
"""

from collections import OrderedDict
from dataclasses import dataclass
from math import log

from ray_epd.connectors.records import Shape

_MEMORY = 16  # in pools: how far back uses are remembered, so also those of evicted entries
_CLASSES = 6


class _Class:
    """What became of entries with about this many uses. Until it has seen any, it takes the rate to grow with them."""

    def __init__(self, uses: int, capacity: int) -> None:
        self._span = _MEMORY * _MEMORY * capacity
        self._kept = capacity / _MEMORY  # all in bytes
        self._reused = self._kept / 2
        self._waited = self._reused * capacity / uses

    @property
    def wait(self) -> float:
        return self._waited / self._reused

    @property
    def rate(self) -> float:
        return self._reused / self._kept / self.wait

    def enter(self, nbytes: int) -> None:
        self._kept += nbytes
        if self._kept > self._span:  # a little is left, so that nothing becomes 0
            self._kept, self._reused, self._waited = self._kept / 2, self._reused / 2 + 1, self._waited / 2 + 1

    def reuse(self, nbytes: int, wait: int) -> None:
        self._reused += nbytes
        self._waited += nbytes * wait


@dataclass(slots=True)
class _History:
    uses: int = 0
    time: int = 0
    user: str | None = None
    promise: float = 0.0  # its uses, or its share of its parent's if that is more
    branches: int = 0  # different pages that have followed it


class Ranking:
    def __init__(self, capacity: int) -> None:
        self._time, self._span = 0, _MEMORY * capacity
        self._histories: OrderedDict[int, _History] = OrderedDict()
        self._classes = [_Class(1 << n, capacity) for n in range(_CLASSES)]
        self._usual_worth = 0.0  # a mean of logarithms, subtracted so that a change of horizon shifts nothing

    def use(self, key: str, shape: Shape, user: str) -> float:
        """Returns the priority. Use a parent before its child. The stages of one request count as one user."""
        history = self._histories.setdefault(hash(key), _History())
        self._histories.move_to_end(hash(key))
        if history.user != user:
            self._count(key, shape, history)
            history.user = user
        history.time, once = self._time, self._classes[0]
        rate = self._class_of(history).rate / once.rate
        return self._time + once.wait * (log(rate * shape.worth) - self._usual_worth)

    def trim(self, entries: int) -> None:
        while len(self._histories) > _MEMORY * (entries + 64):
            self._histories.popitem(last=False)

    def _count(self, key: str, shape: Shape, history: _History) -> None:
        self._time += shape.nbytes
        self._usual_worth += (log(shape.worth) - self._usual_worth) * min(1, shape.nbytes / min(self._time, self._span))
        if history.uses:
            self._class_of(history).reuse(shape.nbytes, self._time - history.time)
        history.promise = history.uses = history.uses + 1
        if shape.parent and (parent := self._histories.get(hash(shape.parent))):
            follows = key.rpartition("/")[0] == shape.parent.rpartition("/")[0]  # a state lies beside its parent
            parent.branches += follows and history.uses == 1
            history.promise = max(history.uses, parent.promise / max(1, parent.branches if follows else 1))
        self._class_of(history).enter(shape.nbytes)

    def _class_of(self, history: _History) -> _Class:
        return self._classes[min(int(history.promise).bit_length(), _CLASSES) - 1]
