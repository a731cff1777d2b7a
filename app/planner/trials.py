"""*Trials*: the simulations by which `search.py` judges one allocation. Each may run in a process of its own."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from math import ceil
from typing import Any, Protocol, TypeVar

from ray_epd.actors.autoscale.policy import GOOD_SHARE
from ray_epd.app.planner.allocations import Allocation, sets_a_length
from ray_epd.app.planner.load import OfferedLoad
from ray_epd.app.planner.simulator import loading
from ray_epd.app.planner.simulator.prediction import Prediction
from ray_epd.app.planner.simulator.simulation_config import SimulationConfig
from ray_epd.app.planner.simulator.simulator import simulate
from ray_epd.app.planner.sources import SpeedSource
from ray_epd.configs.schema import parse

SAMPLE = 2000  # how many of the load's requests are simulated when allocations are only compared with each other
_SAMPLE_S, _SMALLEST_SAMPLE = 60, 400
# The bisection for a goodput ends at this relative precision, or once the rate is below this share of its upper bound.
_RESOLUTION, _LOWEST = 0.03, 0.01
_SURE_SHARE = 0.9  # `max_model_len` is set to this share of the KV cache's estimated size, since that may be too high
_PROXY_LOAD = 0.5  # the planned CPU utilisation of each proxy replica, as a share of one core

Result = TypeVar("Result")
_Cases = Sequence[tuple[Any, ...]]


class TrialRunner(Protocol):
    def __call__(self, step: str, trial: Callable[..., Result], cases: _Cases) -> list[Result]:
        """Calls `trial` with each case's arguments, possibly in parallel. `step` is the label for the progress bar."""

    def one_by_one(self, step: str, trial: Callable[..., Result], cases: _Cases) -> Iterator[Result]:
        """Like `__call__`, but yields the results in order, so that the caller can stop early."""


@dataclass(frozen=True)
class Trials:
    args: Mapping[str, Any]  # with both targets set
    source: SpeedSource
    peak: OfferedLoad  # only the load's busiest stretch, since the whole load is slow to send to each process

    def goodput(self, allocation: Allocation, ceiling: float, at_least: float = 0.0) -> float:
        """Bisects for the highest rate that meets the SLO. Returns 0 if that rate is not above `at_least`."""
        requests = min(SAMPLE, max(_SMALLEST_SAMPLE, round(_SAMPLE_S * ceiling)))
        low, high, rate = 0.0, ceiling, at_least * (1 + _RESOLUTION) or 0.75 * ceiling
        while high - low > _RESOLUTION * high and max(at_least, _LOWEST * ceiling) < rate < ceiling:
            load = self.peak.sped_up(rate, requests)
            if (
                simulate(self._fleet(allocation, load), load.arrivals, give_up_below=GOOD_SHARE).within_targets
                >= GOOD_SHARE
            ):
                low = rate
            else:
                high = rate
            rate = (low + high) / 2
        return low

    def at_the_peak(self, allocation: Allocation) -> Prediction:
        load = self.peak
        return simulate(self._fleet(allocation, load), load.arrivals, at_once=load.at_once, give_up_below=0.5)

    def args_of(self, allocation: Allocation, rate: float) -> dict[str, Any]:
        """Returns the allocation's config, with enough proxy replicas for `rate`.

        If the config sets no `max_model_len`, it gets one that fits the KV cache, as vLLM requires.
        """
        args = allocation.applied(self.args)
        fleet = self.source.simulation_config(parse(args), self.peak)
        if (needed := _proxies(fleet, self.peak, rate)) > fleet.proxies.replicas:
            args["proxy"] = {"replicas": needed}
        if not sets_a_length(args) and fleet.kv_tokens < fleet.kind("decode").longest:
            args["engine"] = parse(args).engine | {
                "max_model_len": int(_SURE_SHARE * fleet.kv_tokens) // 256 * 256 or 256
            }
        return args

    def _fleet(self, allocation: Allocation, load: OfferedLoad) -> SimulationConfig:
        """Returns the fleet to simulate. For speed, one proxy with N cores replaces the plan's N replicas."""
        fleet = self.source.simulation_config(parse(allocation.applied(self.args)), load)
        # A closed-loop load's rate is not known before the run, so each client gets a core.
        cores = load.at_once or _proxies(fleet, load, load.rate)
        return fleet if fleet.machine else replace(fleet, proxies=replace(fleet.proxies, replicas=1, cores=cores))


def _proxies(fleet: SimulationConfig, load: OfferedLoad, rate: float) -> int:
    """Returns the number of proxy replicas needed at `rate`.

    On a machine without accelerators, the configured number stays, since more would take cores from the engines.
    """
    needed = ceil(rate * loading.proxy_seconds(fleet, load.arrivals) / len(load.arrivals) / _PROXY_LOAD)
    return fleet.proxies.replicas if fleet.machine else max(needed, fleet.proxies.replicas)
