"""The order of one tenant's jobs within one priority band of `queue.py`. Pure: the caller gives the time.

1. The lowest priority goes first.
2. Then jobs that can still meet their deadline go before those that cannot, so that overload does not make all late.
   When they cannot all meet it, the largest is given up first, since that saves most others.
3. Then the job that must start soonest, and among equals the oldest.
"""

from dataclasses import dataclass
from heapq import heappop, heappush, heapreplace
from itertools import count
from math import inf
from typing import Generic, TypeVar

_T = TypeVar("_T")


@dataclass(eq=False)
class Waiter(Generic[_T]):
    value: _T
    seconds: float  # of work, as far as that is known beforehand
    start_by: float = inf
    priority: int = 0
    tenant: str = ""
    places: int = 0  # that it keeps from its turn to its end, where jobs run side by side for an unknown time


class DeadlineOrder(Generic[_T]):
    def __init__(self) -> None:
        self._waiting: dict[Waiter[_T], None] = {}  # oldest first
        self._heap: list[tuple[int, bool, float, int, Waiter[_T]]] = []  # it may also hold some that have left
        self._serials = count()
        self._on_time: dict[Waiter[_T], None] = {}  # the waiting jobs that have not been given up
        self._on_time_seconds = 0.0
        self._latest_deadline = -inf  # that any job has had

    def __len__(self) -> int:
        return len(self._waiting)

    @property
    def oldest(self) -> Waiter[_T]:
        return next(iter(self._waiting))

    def add(self, waiter: Waiter[_T]) -> None:
        heappush(self._heap, (waiter.priority, False, waiter.start_by, next(self._serials), waiter))
        self._waiting[waiter] = self._on_time[waiter] = None
        self._on_time_seconds += waiter.seconds
        self._latest_deadline = max(self._latest_deadline, waiter.start_by + waiter.seconds)

    def remove(self, waiter: Waiter[_T]) -> None:
        del self._waiting[waiter]
        self._give_up(waiter)
        if len(self._heap) > 2 * len(self._waiting):  # or those that have left would pile up behind a long wait
            self._heap = sorted(entry for entry in self._heap if entry[-1] in self._waiting)

    def first(self, now: float, lanes: int) -> Waiter[_T]:
        """The most urgent job, if `lanes` of them are computed side by side. At least one must be waiting."""
        while True:
            priority, is_late, start_by, serial, waiter = self._heap[0]
            if waiter not in self._waiting:
                heappop(self._heap)
            elif is_late:
                return waiter
            elif now > start_by or waiter not in self._on_time:
                self._give_up(waiter)
                heapreplace(self._heap, (priority, True, start_by, serial, waiter))
            elif len(self._on_time) > lanes and now + self._on_time_seconds / lanes > self._latest_deadline:
                self._give_up(max(reversed(self._on_time), key=lambda other: (other.priority, other.seconds)))
            else:
                return waiter

    def _give_up(self, waiter: Waiter[_T]) -> None:
        if waiter in self._on_time:
            del self._on_time[waiter]
            self._on_time_seconds -= waiter.seconds
