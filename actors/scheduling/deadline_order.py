"""Orders one tenant's jobs within one priority band of `queue.py`. It reads no clock: the caller gives the time.

1. The lowest `priority` value, which is the most urgent, goes first.
2. Then jobs that can still meet their deadline go before those that cannot, so that overload does not make all late.
   When they cannot all meet it, the largest is the first to be counted as late, since that saves the most others.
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
    seconds: float  # the estimated time that the job takes
    start_by: float = inf
    priority: int = 0
    tenant: str = ""
    # The concurrency slots that the job holds from its turn until it ends. Only the proxy's low-priority gate uses
    # them, since its requests run side by side for an unknown time.
    places: int = 0
    weight: float = 1.0  # its tenant's


class DeadlineOrder(Generic[_T]):
    def __init__(self) -> None:
        self._waiting: dict[Waiter[_T], None] = {}  # oldest first
        self._heap: list[tuple[int, bool, float, int, Waiter[_T]]] = []  # may also hold jobs that have left the queue
        self._serials = count()
        self._on_time: dict[Waiter[_T], None] = {}  # the waiting jobs that are not yet counted as late
        self._on_time_seconds = 0.0
        self._latest_deadline = -inf  # the latest deadline of any job that was ever added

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
        self._count_as_late(waiter)
        if len(self._heap) > 2 * len(self._waiting):  # prune, or removed jobs would pile up in the heap
            self._heap = sorted(entry for entry in self._heap if entry[-1] in self._waiting)

    def first(self, now: float, lanes: int) -> Waiter[_T]:
        """Returns the most urgent job. At least one must be waiting.

        `lanes` is how many jobs the engine computes side by side, which decides how many can still be on time.
        """
        while True:
            priority, is_late, start_by, serial, waiter = self._heap[0]
            if waiter not in self._waiting:
                heappop(self._heap)
            elif is_late:
                return waiter
            elif now > start_by or waiter not in self._on_time:
                self._count_as_late(waiter)
                heapreplace(self._heap, (priority, True, start_by, serial, waiter))
            elif len(self._on_time) > lanes and now + self._on_time_seconds / lanes > self._latest_deadline:
                self._count_as_late(max(reversed(self._on_time), key=lambda other: (other.priority, other.seconds)))
            else:
                return waiter

    def _count_as_late(self, waiter: Waiter[_T]) -> None:
        if waiter in self._on_time:
            del self._on_time[waiter]
            self._on_time_seconds -= waiter.seconds
