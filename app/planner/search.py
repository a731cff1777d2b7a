"""The search behind `epd plan`.

It finds the allocation with the highest goodput on a given number of devices, or the fewest devices that serve a load.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ray_epd.actors.autoscale.policy import GOOD_SHARE
from ray_epd.app.planner.allocations import Allocation, Allocations
from ray_epd.app.planner.load import ROUNDS, OfferedLoad
from ray_epd.app.planner.replay import LoadReplay
from ray_epd.app.planner.simulator.prediction import Prediction
from ray_epd.app.planner.simulator.simulator import simulate
from ray_epd.app.planner.sources import SpeedSource, UnfitShapeError
from ray_epd.app.planner.trials import SAMPLE, Result, TrialRunner, Trials
from ray_epd.configs.errors import DeploymentError
from ray_epd.configs.schema import ROLES, Config, parse

# Disaggregation must beat the goodput of plain replicas by this factor. Plain replicas are simpler, and the search is
# not precise enough to show a smaller gain.
SPLIT_MUST_GAIN = 1.03
_WORTH_MORE_RUNS = 0.6  # the SLO attainment at the peak below which an allocation is dropped
_MOST_CLIMBS = 2  # rounds of hill climbing from the best disaggregated allocation


class Rated(NamedTuple):
    allocation: Allocation
    devices: int
    goodput: float  # requests a second
    within_targets: float | None = None  # the SLO attainment on the given load, if all of it was simulated


@dataclass(frozen=True)
class Recommendation:
    args: dict[str, Any]  # of the best allocation
    ranking: list[Rated]  # the best first
    curve: list[Rated]  # for each of a few device counts, the best allocation that was tried
    derived: list[str]  # the targets that the config had left out
    adjusted: dict[str, float | str]  # other keys that had to change


def plan(
    args: Mapping[str, Any], source: SpeedSource, load: OfferedLoad, devices: int | None, run: TrialRunner
) -> Recommendation:
    """Returns the best config on `devices`, or with None, on the fewest devices that serve the load.

    Raises DeploymentError, with the reason, if no config can meet the targets.
    """
    config = parse(args)
    derived = [name for name, seconds in config.targets if seconds is None]
    search = _Search({**args, "targets": _pinned_targets(args, source, load)} if derived else args, source, load, run)
    if search.allocations.is_infeasible:
        raise DeploymentError(f"no config can meet the targets: {search.why_not(search.allocations.quickest())}")
    if devices is None:
        ranking, rate = search.fewest()
        devices = ranking[0].devices
    else:
        ranking = search.rate(devices)
        if not (rate := ranking[0].goodput):
            raise DeploymentError(
                f"no config meets the targets on {devices} devices: {search.why_not(ranking[0].allocation)}"
            )
    best = _with_autoscale(search.trials.args_of(ranking[0].allocation, rate), args, config, ranking[0].devices)
    return Recommendation(best, ranking, search.curve(ranking, devices), derived, _adjusted(config, parse(best)))


def _adjusted(given: Config, best: Config) -> dict[str, float | str]:
    before, after = (
        {
            "engine.max_model_len": one.engine.get("max_model_len"),
            "routing.split": one.routing.split,
            "autoscale.max_devices": one.autoscale and one.autoscale.max_devices,
            **{f"{r}.device_fraction": one.role(r).device_fraction for r in ROLES if best.role(r).replicas},
        }
        for one in (given, best)
    )
    return {key: value for key, value in after.items() if isinstance(value, int | float | str) and value != before[key]}


def _pinned_targets(args: Mapping[str, Any], source: SpeedSource, load: OfferedLoad) -> dict[str, Any]:
    """Returns fixed TTFT and ITL targets, so that all allocations are held to the same SLO.

    An unset target is normally derived from the workers' speeds, so a faster allocation would get a tighter one. Here
    it is derived only once, from the given config. A derived TTFT target depends on the request's size, so the 95th
    percentile over the load is used.
    """
    try:
        fleet = source.simulation_config(parse(args), load)
    except UnfitShapeError:
        fleet = Allocations(args, source, load).smallest_fleet
    first_token = np.percentile([fleet.targets_of(arrival).first_token for arrival in load.arrivals], 95)
    derived = {"first_token": f"{float(f'{first_token:.2g}'):g}s", "token_gap": f"{round(1000 * fleet.gap)}ms"}
    return derived | {name: given for name, given in (args.get("targets") or {}).items() if given is not None}


def _with_autoscale(best: dict[str, Any], args: Mapping[str, Any], config: Config, devices: int) -> dict[str, Any]:
    """Adds the config's `autoscale` section to `best`, without its replica bounds, which were for other workers."""
    if config.autoscale is None:
        return best
    kept = {key: value for key, value in args["autoscale"].items() if not key.endswith("_replicas")}
    return best | {"autoscale": kept | {"max_devices": max(devices, config.autoscale.max_devices)}}


class _Search:
    def __init__(self, args: Mapping[str, Any], source: SpeedSource, load: OfferedLoad, run: TrialRunner) -> None:
        # Closed-loop clients all start at once. The excerpt needs enough rounds that this burst does not dominate it.
        sample = max(SAMPLE, ROUNDS * (load.at_once or 0))
        self.allocations, self.trials = Allocations(args, source, load), Trials(args, source, load.busiest(sample))
        self._load, self._run = load, run
        self._peaks: dict[Allocation, Prediction] = {}
        self._replays: dict[Allocation, LoadReplay] = {}

    def rate(self, devices: int, also: Iterable[Allocation] = ()) -> list[Rated]:
        """Ranks allocations on `devices` by goodput, the best first.

        It simulates the shortlist and `also`, and then the neighbours of the best disaggregated allocation.
        """
        if not (shortlist := list(dict.fromkeys([*self.allocations.shortlist(devices), *also]))):
            fewest = self.allocations.fewest_devices(rate=0)
            raise DeploymentError(
                f"no config meets the targets on {devices} devices: to hold the model and answer a lone request in "
                f"time, it takes at least {fewest}"
            )
        ranking = self._goodputs(f"{len(shortlist)} allocations for {devices} devices", shortlist)
        tried = set(shortlist)
        for _ in range(_MOST_CLIMBS):
            best = max((rated for rated in ranking if not rated.allocation.is_plain), key=_ranking_score, default=None)
            if best and (
                untried := [n for n in self.allocations.neighbours(best.allocation, devices) if n not in tried]
            ):
                tried.update(untried)
                ranking += [r for r in self._goodputs("Nearby ratios", untried, best.goodput) if r.goodput]
        winner = max(ranking, key=_ranking_score)
        return sorted(ranking, key=lambda rated: (rated is not winner, -rated.goodput))

    def curve(self, ranking: Sequence[Rated], devices: int) -> list[Rated]:
        """Returns the best goodput at a few other device counts, trying the two allocations most like the winner."""
        best = ranking[0].allocation
        sizes = {devices // 4, devices // 2, 3 * devices // 4} if devices >= 8 else {devices // 2, 2 * devices}
        candidates = set[Allocation]()
        for size in sizes - {0}:
            shortlist = self.allocations.shortlist(size)
            candidates.update(sorted(shortlist, key=lambda other: -_similarity(best, other))[:2])
        points = sorted(
            [*self._goodputs("Other numbers of devices", sorted(candidates, key=str)), *ranking], key=_ranking_score
        )
        return sorted({point.devices: point for point in points if point.goodput}.values(), key=lambda p: p.devices)

    def _goodputs(self, step: str, allocations: Sequence[Allocation], at_least: float = 0.0) -> list[Rated]:
        found = self._run(
            step, self.trials.goodput, [(one, self.allocations.ceiling(one), at_least) for one in allocations]
        )
        return [
            Rated(one, self.allocations.devices(one), goodput) for one, goodput in zip(allocations, found, strict=True)
        ]

    def fewest(self) -> tuple[list[Rated], float]:
        """Returns the ranking on the fewest devices, and the load's rate at its peak.

        The device count is found by simulating only a few parts of the load. The candidates on that count are then
        checked on the whole load. If none of them meets the SLO, the search goes on with more devices.
        """
        load, size = self._load, self.allocations.devices
        least, guess = (
            self.allocations.fewest_devices(0 if one.at_once else one.rate) for one in (load, self.trials.peak)
        )
        devices, most = least - 1, 4 * least + (load.at_once or 16)
        while True:
            devices, (candidates, rate) = self._least(devices, min(guess, most), most, self._may_hold)
            ranking = self.rate(devices, candidates) if len(candidates) > 1 else []
            for allocation in sorted(
                [one.allocation for one in ranking if one.allocation in candidates] or candidates, key=size
            ):
                if (replay := self._replay(allocation, rate)).holds():
                    ranking = ranking or self.rate(devices, candidates)
                    best = next(one for one in ranking if one.allocation == allocation)
                    others = [one for one in ranking if one is not best]
                    return [best._replace(within_targets=replay.within_targets), *others], rate
            if devices >= most:  # the SLO is met at the peak, so the misses do not come from overload
                raise DeploymentError(
                    f"no config of up to {devices} devices meets the targets: {self.why_not(candidates[0])}"
                )

    def _least(self, low: int, guess: int, most: int, holds: Callable[[int], Result | None]) -> tuple[int, Result]:
        """Returns the fewest devices for which `holds` gives a result, and that result.

        `low` devices are known to be too few. The search steps up from `guess` in growing strides, and then back
        down.
        """
        high, stride = max(low + 1, guess), max(1, guess // 8)
        while not (found := holds(high)):
            if high >= most:
                reason = self.why_not(self.allocations.shortlist(high)[-1], self._load)
                raise DeploymentError(f"no config of up to {high} devices meets the targets: {reason}")
            low, high, stride = high, high + stride, 2 * stride
        while high - low > 1:
            if smaller := holds(fewer := max(high - stride, (low + high) // 2)):
                found, high, stride = smaller, fewer, 2 * stride
            else:
                low = fewer
        return high, found

    def _may_hold(self, devices: int) -> tuple[list[Allocation], float] | None:
        """Returns the allocations on `devices` that may meet the SLO, and the rate at the peak. None if there are none.

        The whole shortlist is simulated at the load's peak. Only the best plain and the best disaggregated allocation
        are kept. If one of them misses the SLO at the peak, more parts of the load decide whether it stays.
        """
        shortlist = self.allocations.shortlist(devices)
        untried = [one for one in shortlist if one not in self._peaks]
        peaks = self._run(f"{devices} devices, at the peak", self.trials.at_the_peak, [(one,) for one in untried])
        self._peaks.update(zip(untried, peaks, strict=True))
        ranked = sorted(shortlist, key=lambda one: _peak_score(self._peaks[one]))
        best = {one.is_plain: one for one in ranked if self._peaks[one].within_targets >= _WORTH_MORE_RUNS}
        if not best:
            return None
        peak = self._peaks[ranked[-1]]
        rate = peak.answered / peak.seconds if self._load.at_once else self.trials.peak.rate
        candidates = [
            one
            for one in best.values()
            if self._peaks[one].within_targets >= GOOD_SHARE or self._replay(one, rate).may_hold()
        ]
        return (candidates, rate) if candidates else None

    def _replay(self, allocation: Allocation, rate: float) -> LoadReplay:
        """Returns the replay of the load on the config that the plan would write for this allocation."""
        if allocation not in self._replays:
            load = self._load
            fleet = self.trials.source.simulation_config(parse(self.trials.args_of(allocation, rate)), load)
            most_open = load.at_once or rate * ((fleet.targets.first_token or 0) + load.answer * fleet.gap)
            name = f"{self.allocations.devices(allocation)} devices, {'plain' if allocation.is_plain else 'split'}"
            self._replays[allocation] = LoadReplay(name, fleet, load, self._run, SAMPLE, most_open)
        return self._replays[allocation]

    def why_not(self, allocation: Allocation, load: OfferedLoad | None = None) -> str:
        """Explains why this allocation misses the SLO: at the peak of `load`, or else with one request at a time."""
        source, arrivals = self.trials.source, self._load.arrivals
        sample = load.busiest(SAMPLE) if load else OfferedLoad(arrivals[:: len(arrivals) // 200 + 1], at_once=1)
        fleet = source.simulation_config(parse(allocation.applied(self.trials.args)), self._load)
        found = simulate(fleet, sample.arrivals, at_once=sample.at_once)
        longest = fleet.roles["decode"].sequence
        misses = {
            f"are longer than the {longest:,} tokens that `max_model_len` and the KV cache allow": (
                found.requests - found.answered
            ),
            f"miss `first_token`, with a p90 of {1000 * found.first_token.p90:,.0f} ms": found.late_first_tokens,
            f"miss `token_gap`, with a p90 of {1000 * found.longest_gap.p90:,.1f} ms": found.long_gaps,
        }
        said = [f"{count / found.requests:.0%} of the requests {what}" for what, count in misses.items() if count]
        if not said:
            return "a lone request is in time, but too few are as soon as requests overlap; loosen the targets"
        return f"even {'there' if load else 'one at a time on the quickest workers'}, {' and '.join(said)}"


def _ranking_score(rated: Rated) -> float:
    return rated.goodput * (SPLIT_MUST_GAIN if rated.allocation.is_plain else 1)


def _peak_score(prediction: Prediction) -> tuple[float, float]:
    return prediction.within_targets, -prediction.first_token.p99


def _similarity(one: Allocation, other: Allocation) -> int:
    return 2 * (one.family == other.family) + (one.decode_tensor == other.decode_tensor)
