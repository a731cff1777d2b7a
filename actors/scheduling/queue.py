"""Orders the jobs that wait at a worker, and the low-priority requests that wait in a proxy. No I/O.

1. Each `priority` above 0 is a *band* of its own, and all others together are band 0. The lowest band goes first.
2. Within a band, tenants share the time by their weights. So a priority below 0 counts only within a tenant. Each band
   keeps its own accounts, so what a tenant does in one changes nothing in another.
3. A tenant's own jobs go by priority and deadline; see `deadline_order.py`.

Nothing starves, since work that is passed over earns an *allowance*: a twentieth of the time that goes to others. A job
goes ahead of its turn once the allowance covers its estimated run time. There are three kinds of allowance:

- The bands above 0 share one, which grows while band 0 goes ahead of them.
- A second grows while the lowest-numbered of those bands goes ahead of the others. It is spent on whichever of the
  others has waited longest.
- Each tenant has one for its oldest job, which grows while the tenant's more urgent jobs go ahead of that job.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count
from typing import Generic, TypeVar

from ray_epd.actors.scheduling.deadline_order import DeadlineOrder, Waiter

__all__ = ["JobQueue", "Waiter"]

_ALLOWANCE_SHARE = 0.05
_LEAST_COST_S = 1e-3  # or jobs that seem to cost nothing could take every turn
_IDLE_BANDS_KEPT = 16  # clients choose the priorities, so there may be any number of them
_T = TypeVar("_T")


def _cost(seconds: float) -> float:
    return max(seconds, _LEAST_COST_S)


@dataclass
class _Allowance:
    """The time that passed-over work has earned, with which it may go ahead of its turn.

    Time that was saved up for a large job is kept, but a burst of small jobs must not spend it all at once. So a job
    also needs `fresh` seconds: as many as it costs, or as the last job cost if that is less.
    """

    seconds: float = 0.0
    fresh: float = 0.0  # the part of `seconds` that was earned since about the last payment
    last_earned: float = 0.0
    last_paid: float = 0.0
    # The slots held by a running job that this allowance paid for. The allowance pays for no other job until that one
    # has ended, since only then is its true cost known.
    places: int = 0

    def covers(self, waiter: Waiter[_T]) -> bool:
        cost = _cost(waiter.seconds)
        return not self.places and self.seconds >= cost and self.fresh >= min(cost, self.last_paid)


@dataclass
class _Tenant(Generic[_T]):
    jobs: DeadlineOrder[_T] = field(default_factory=DeadlineOrder)
    for_oldest: _Allowance = field(default_factory=_Allowance)
    weight: float = 1.0
    served: float = 0.0  # the seconds that it has been charged, over its weight; comparable with its band's `level`
    places: int = 0  # the slots that its running jobs hold


@dataclass
class _Band(Generic[_T]):
    """One priority band, whose tenants share the time by start-time fair queueing.

    At each turn, the tenant's `served` is raised to at least `level`, so a tenant cannot save up its idle time.
    """

    waiting: dict[Waiter[_T], int] = field(default_factory=dict)  # oldest first, each with its arrival number
    tenants: dict[str, _Tenant[_T]] = field(default_factory=dict)
    level: float = 0.0  # the virtual time: the highest `served` at which any turn has started

    @property
    def first_arrival(self) -> int:
        return next(iter(self.waiting.values()))

    @property
    def idle(self) -> bool:
        return not self.waiting and not any(tenant.places for tenant in self.tenants.values())

    def next_tenant(self, *, by_places: bool) -> _Tenant[_T]:
        waiting = (tenant for tenant in self.tenants.values() if tenant.jobs)
        return min(waiting, key=lambda tenant: (tenant.places / tenant.weight if by_places else 0, tenant.served))


@dataclass
class _Candidate(Generic[_T]):
    """A job, and what its turn would do to each allowance that had a say in choosing it."""

    waiter: Waiter[_T]
    earning: list[_Allowance] = field(default_factory=list)  # allowances whose work this job passes over
    paying: list[_Allowance] = field(default_factory=list)  # allowances that pay for it to go ahead
    lapsing: list[_Allowance] = field(default_factory=list)  # allowances with no waiting work, which are reset


def _always(_: object) -> bool:
    return True


def _choose(
    first: _Candidate[_T],
    passed_over: _Candidate[_T] | None,
    allowance: _Allowance,
    may_pass: Callable[[_T], bool] = _always,
) -> _Candidate[_T]:
    if passed_over is None:
        first.lapsing.append(allowance)
        return first
    if allowance.covers(passed_over.waiter) and may_pass(passed_over.waiter.value):
        passed_over.paying.append(allowance)
        return passed_over
    first.earning.append(allowance)
    return first


class JobQueue(Generic[_T]):
    def __init__(self) -> None:
        self._bands: dict[int, _Band[_T]] = {}
        self._arrivals = count()
        self._length = 0
        self._for_low_bands, self._for_oldest_band = _Allowance(), _Allowance()
        self._choice: _Candidate[_T] | None = None  # the last choice that `next` made

    def __len__(self) -> int:
        return self._length

    def add(self, waiter: Waiter[_T]) -> None:
        if (number := max(waiter.priority, 0)) not in self._bands:
            for idle in [other for other, band in self._bands.items() if band.idle][_IDLE_BANDS_KEPT:]:
                del self._bands[idle]
            self._bands[number] = _Band()
        band = self._bands[number]
        if waiter.tenant not in band.tenants:
            band.tenants[waiter.tenant] = _Tenant()
        band.tenants[waiter.tenant].weight = waiter.weight
        band.tenants[waiter.tenant].jobs.add(waiter)
        band.waiting[waiter] = next(self._arrivals)
        self._length += 1

    def discard(self, waiter: Waiter[_T]) -> None:
        """Takes the job out of the queue, if it is there, and charges nobody."""
        band = self._bands.get(max(waiter.priority, 0))
        if band and waiter in band.waiting:
            del band.waiting[waiter]
            band.tenants[waiter.tenant].jobs.remove(waiter)
            self._length -= 1
        if self._choice and self._choice.waiter is waiter:
            self._choice = None

    def next(
        self, now: float, lanes: int = 1, *, may_pass: Callable[[_T], bool] = _always, by_places: bool = True
    ) -> Waiter[_T]:
        """The job whose turn it is. It stays in the queue, which must not be empty.

        `may_pass` is asked before a low-priority job goes ahead of band 0. With `by_places`, the tenant that holds the
        fewest concurrency slots (`Waiter.places`) goes first. Without it, tenants are compared only by the time that
        they have been charged.
        """

        def within(number: int) -> _Candidate[_T]:
            tenant = self._bands[number].next_tenant(by_places=by_places)
            first, oldest = tenant.jobs.first(now, lanes), tenant.jobs.oldest
            return _choose(_Candidate(first), None if oldest is first else _Candidate(oldest), tenant.for_oldest)

        def among_low(numbers: list[int]) -> _Candidate[_T]:
            first, *others = numbers
            oldest = within(min(others, key=lambda number: self._bands[number].first_arrival)) if others else None
            return _choose(within(first), oldest, self._for_oldest_band)

        numbers = sorted(number for number, band in self._bands.items() if band.waiting)
        if numbers[0] == 0:
            low = among_low(numbers[1:]) if numbers[1:] else None
            self._choice = _choose(within(0), low, self._for_low_bands, may_pass)
        else:
            self._choice = _choose(among_low(numbers), None, self._for_low_bands)
        return self._choice.waiter

    def serve(self, waiter: Waiter[_T]) -> Callable[[float], None]:
        """Takes the job that `next` has just named out of the queue, and charges its seconds.

        Returns a function to call once when the job ends, with the seconds that it has really cost. That corrects the
        charge and frees the job's places. For a job with no places, the call may be left out.
        """
        choice, band = self._choice, self._bands[max(waiter.priority, 0)]
        assert choice and choice.waiter is waiter
        tenant, charged = band.tenants[waiter.tenant], _cost(waiter.seconds)
        self.discard(waiter)
        band.level = tenant.served = max(band.level, tenant.served)
        for allowance in choice.lapsing:
            allowance.seconds = allowance.fresh = 0.0
        for allowance in choice.paying:
            allowance.fresh = max(charged, min(allowance.fresh, charged + allowance.last_earned))
            allowance.last_paid = 0.0

        def charge(seconds: float, places: int) -> None:
            tenant.served += seconds / waiter.weight
            tenant.places += places
            for allowance in choice.earning:
                allowance.seconds += _ALLOWANCE_SHARE * seconds
                allowance.fresh += _ALLOWANCE_SHARE * seconds
                allowance.last_earned = _ALLOWANCE_SHARE * max(charged, seconds)
            for allowance in choice.paying:
                allowance.seconds -= seconds
                allowance.fresh -= seconds
                allowance.last_paid += seconds
                allowance.places += places

        def end(seconds: float) -> None:
            charge(_cost(seconds) - charged, -waiter.places)
            if not band.waiting:  # a tenant owes nothing for time that nobody else wanted
                band.level = max(band.level, tenant.served)

        charge(charged, waiter.places)
        return end
