"""Simulates a long load in parts, which run in parallel.

A few parts can be enough to show that a fleet is too small.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from math import ceil, inf

from ray_epd.actors.autoscale.policy import GOOD_SHARE
from ray_epd.app.planner.load import OfferedLoad
from ray_epd.app.planner.simulator import loading
from ray_epd.app.planner.simulator.simulation_config import SimulationConfig
from ray_epd.app.planner.simulator.simulator import simulate
from ray_epd.app.planner.simulator.workload import Arrival
from ray_epd.app.planner.trials import TrialRunner

_LEAD_SHARE = 0.1  # a lead's length, as a share of its part's
_MOST_COLD_WORK = 0.03  # the share of extra tokens that the parts may compute because their caches start empty
# The parts to simulate first, as positions in their ranking by load: 0 is the busiest part, and 1 the quietest.
_FIRST_RANKS = (0.25, 0.0, 0.1, 0.5, 0.05, 0.35, 0.15, 0.75)
# A lead's requests are simulated twice: as a lead, and at the end of the previous part. The previous part's run may
# have more SLO misses among them, by up to this share of the lead. Beyond that, the two parts are merged.
_BOUNDARY_ERROR = 0.05


class LoadReplay:
    """Finds out whether one fleet meets the SLO on a load, by simulating *parts*: ranges of the load's requests.

    A part's run begins with a *lead* of earlier requests, which fill the queues and caches. It ends with a *tail* of
    later requests, which compete with the part's last answers. Neither counts in the part's result.
    """

    def __init__(
        self, name: str, fleet: SimulationConfig, load: OfferedLoad, run: TrialRunner, smallest: int, most_open: float
    ) -> None:
        """`smallest` is the fewest requests in a part, unless the whole load is shorter.

        `most_open` is the most requests that are in flight at once. Leads and tails are at least that long.
        """
        self._name, self._fleet, self._load, self._run = name, fleet, load, run
        requests = len(load.arrivals)
        self._allowed = (1 - GOOD_SHARE) * requests
        self._lead, self._tail = ceil(max(most_open, _LEAD_SHARE * smallest)), ceil(most_open)
        self._parts = _divided(requests, self._lead)
        if any(arrival.hashes or arrival.image_ids for arrival in load.arrivals):
            self._lengthen_lead_for_caches()
        self._missed: dict[range, set[int]] = {}  # for each simulated part, the indices of the misses in its run

    @property
    def within_targets(self) -> float:
        """The SLO attainment. It is an upper bound until all parts have run."""
        return 1 - sum(self._misses(part) or 0 for part in self._parts) / len(self._load.arrivals)

    def _lengthen_lead_for_caches(self) -> None:
        """Doubles the lead until cold caches add little work.

        Parts grow with their leads, so a load that reuses prefixes over hours runs as one part.
        """

        def computed(start: int, stop: int) -> float:
            traffic = loading.traffic_of(self._load.arrivals[max(0, start) : stop])
            return traffic.tokens + traffic.embeddings

        def computed_in(part: range) -> float:
            return computed(part.start - self._lead, part.stop) - computed(part.start - self._lead, part.start)

        requests = len(self._load.arrivals)
        most = (1 + _MOST_COLD_WORK) * computed(0, requests)
        while sum(map(computed_in, self._parts)) > most:
            self._lead *= 2
            self._parts = _divided(requests, self._lead)

    def may_hold(self) -> bool:
        """Estimates from a few parts whether the SLO is met, assuming that no part misses more than a busier one."""
        ranked = sorted(self._parts, key=self._seconds_per_prompt_token)
        self._simulate([ranked[rank] for rank in _spread(len(ranked))], lambda: self._verdict(ranked) is not None)
        return self._verdict(ranked) is True

    def holds(self) -> bool:
        """Simulates the remaining parts, and returns whether the SLO is met.

        If a part leaves a larger backlog than the next part's lead builds up, the two are merged and run again.
        """
        while True:
            self._simulate(
                sorted(self._parts, key=self._seconds_per_prompt_token), lambda: self.within_targets < GOOD_SHARE
            )
            if self.within_targets < GOOD_SHARE:
                return False
            starts = [0, *(part.start for before, part in pairwise(self._parts) if self._boundary_agrees(before, part))]
            if len(starts) == len(self._parts):
                return True
            self._parts = [range(*ends) for ends in pairwise([*starts, len(self._load.arrivals)])]

    def _simulate(self, parts: Sequence[range], is_enough: Callable[[], bool]) -> None:
        if is_enough() or not (parts := [part for part in parts if part not in self._missed]):
            return
        arrivals, starts = self._load.arrivals, [max(0, part.start - self._lead) for part in parts]
        cases = [
            (self._fleet, arrivals[start : part.stop + self._tail], self._load.at_once, len(part) - self._allowed)
            for start, part in zip(starts, parts, strict=True)
        ]
        results = self._run.one_by_one(f"{self._name}, parts of the load", _missed, cases)
        for start, part, missed in zip(starts, parts, results, strict=True):
            self._missed[part] = {start + place for place in missed}
            if is_enough():
                break

    def _misses(self, part: range) -> int | None:
        return sum(place in part for place in self._missed[part]) if part in self._missed else None

    def _seconds_per_prompt_token(self, part: range) -> float:
        arrivals = self._load.arrivals[part.start : part.stop]
        return (arrivals[-1].at - arrivals[0].at) / sum(arrival.prompt for arrival in arrivals)

    def _verdict(self, ranked: Sequence[range]) -> bool | None:
        """Returns whether the SLO is met, or None if that is still open.

        `ranked` lists the busiest part first. A part that has not run is assumed to have no more misses than the
        nearest busier part that has run, and no fewer than the nearest quieter one.
        """
        known = [self._misses(part) for part in ranked]
        if _filled_in(known[::-1], first=0) > self._allowed:
            return False
        return True if _filled_in(known, first=inf) <= self._allowed else None

    def _boundary_agrees(self, before: range, part: range) -> bool:
        lead = range(part.start - self._lead, part.start)
        truly, in_the_lead = (sum(place in lead for place in self._missed[run]) for run in (before, part))
        return truly - in_the_lead <= _BOUNDARY_ERROR * len(lead)


def _divided(requests: int, lead: int) -> list[range]:
    count = max(1, int(requests * _LEAD_SHARE / lead))
    return [range(*ends) for ends in pairwise(requests * number // count for number in range(count + 1))]


def _filled_in(values: Sequence[int | None], first: float) -> float:
    """The sum, where each None counts as the last value before it."""
    last = first
    return sum(last := last if value is None else value for value in values)


def _spread(count: int) -> list[int]:
    """Returns the order in which to simulate `count` parts, as indices into their ranking from busiest to quietest.

    The first few indices are spread over the whole ranking, most densely at its busy end.
    """
    return list(dict.fromkeys([*(int(share * count) for share in _FIRST_RANKS), *range(count)]))


def _missed(fleet: SimulationConfig, arrivals: Sequence[Arrival], at_once: int | None, needed: float) -> set[int]:
    """Returns the indices of the requests that miss the SLO.

    The run ends early once fewer than `needed` requests can still meet it. All unfinished ones then count as misses.
    """
    found = simulate(fleet, arrivals, at_once=at_once, give_up_below=needed / len(arrivals))
    return set(range(len(arrivals))) - found.in_time
