"""The order in which the jobs that wait at a worker get their turns. Pure: the caller gives the time.

1. A `priority` above 0 yields to all jobs with a lower one.
2. Tenants share the worker's time equally. So a priority below 0 counts only within a tenant.
3. Within a tenant, the lowest priority goes first.
4. Then jobs that can still meet their deadline go before those that cannot, so that overload does not make all late.
   When they cannot all meet it, the largest is given up first, since that saves most others.
5. Then the job that must start soonest.

Nothing starves: once the oldest job has been passed over `_PATIENCE` times, it goes next.
"""

from dataclasses import dataclass, field
from heapq import heappop, heappush, heapreplace
from itertools import count
from math import inf
from typing import Generic, TypeVar

_PATIENCE = 7
_T = TypeVar("_T")


@dataclass(eq=False)
class Waiter(Generic[_T]):
    value: _T
    seconds: float  # of work
    start_by: float
    priority: int = 0
    tenant: str = ""


@dataclass
class _Tenant(Generic[_T]):
    served: float  # seconds of work, counted from the level at which it joined
    heap: list[tuple[int, bool, float, int, Waiter[_T]]] = field(default_factory=list)
    hopeful: dict[Waiter[_T], None] = field(default_factory=dict)  # its waiting jobs that have not been given up
    work: float = 0.0  # their seconds
    due: float = -inf  # the latest deadline that any has had

    def give_up(self, waiter: Waiter[_T]) -> None:
        if waiter in self.hopeful:
            del self.hopeful[waiter]
            self.work -= waiter.seconds


class JobQueue(Generic[_T]):
    def __init__(self) -> None:
        self._waiting: dict[Waiter[_T], None] = {}  # oldest first; the heaps may also hold some that have left
        self._tenants: dict[str, _Tenant[_T]] = {}
        self._serials = count()
        self._level = 0.0  # what the tenant with the last turn had been served before it
        self._passed_over = 0

    def __len__(self) -> int:
        return len(self._waiting)

    def add(self, waiter: Waiter[_T]) -> None:
        tenant = self._tenants.setdefault(waiter.tenant, _Tenant(0.0))
        tenant.served = max(tenant.served, self._level)  # time that it did not ask for is not saved up
        heappush(tenant.heap, (waiter.priority, False, waiter.start_by, next(self._serials), waiter))
        self._waiting[waiter] = tenant.hopeful[waiter] = None
        tenant.work, tenant.due = tenant.work + waiter.seconds, max(tenant.due, waiter.start_by + waiter.seconds)

    def discard(self, waiter: Waiter[_T]) -> None:
        self._waiting.pop(waiter, None)
        for tenant in self._tenants.values():
            tenant.give_up(waiter)
            if len(tenant.heap) > 2 * len(self._waiting):  # or those that have left would pile up behind a long wait
                tenant.heap = sorted(entry for entry in tenant.heap if entry[-1] in self._waiting)

    def next(self, now: float, lanes: int = 1) -> Waiter[_T]:
        """The job whose turn it is. It stays in the queue, which must not be empty."""
        if self._passed_over >= _PATIENCE:
            return next(iter(self._waiting))
        heads = [(tenant, head) for tenant in self._tenants.values() if (head := self._head(tenant, now, lanes))]
        return min(heads, key=lambda pair: (max(pair[1].priority, 0), pair[0].served))[1]

    def serve(self, waiter: Waiter[_T]) -> None:
        """Takes the job that `next` has named out of the queue, and charges its tenant."""
        self._passed_over = 0 if waiter is next(iter(self._waiting)) else self._passed_over + 1
        tenant = self._tenants[waiter.tenant]
        self._level = max(self._level, min(t.served for t in self._tenants.values() if t.heap))
        tenant.served += waiter.seconds
        self.discard(waiter)

    def _head(self, tenant: _Tenant[_T], now: float, lanes: int) -> Waiter[_T] | None:
        while tenant.heap:
            priority, is_late, start_by, serial, waiter = tenant.heap[0]
            if waiter not in self._waiting:
                heappop(tenant.heap)
            elif not is_late and (now > start_by or waiter not in tenant.hopeful):
                tenant.give_up(waiter)
                heapreplace(tenant.heap, (priority, True, start_by, serial, waiter))
            elif not is_late and len(tenant.hopeful) > lanes and now + tenant.work / lanes > tenant.due:
                tenant.give_up(max(reversed(tenant.hopeful), key=lambda other: (other.priority, other.seconds)))
            else:
                return waiter
        return None
