"""The autoscaler against the smallest fixed fleet and the best schedule in hindsight: `python -m benchmarks.autoscale`.

All is simulated, on the cases of `swings.py`. Give seeds below 100 to develop the policy. Without any it takes those
that are kept for judging it, and saves the result.
"""

import json
import sys
import tempfile
from multiprocessing import Pool

import numpy as np

from benchmarks import results
from benchmarks.swings import SECONDS, Case
from ray_epd.actors.autoscale.policy import GOOD_SHARE
from ray_epd.app.planner.load import OfferedLoad
from ray_epd.app.planner.simulator.simulator import simulate

JUDGED = range(100, 116)
START_S = 120  # also the time between two steps of a schedule
_MOST_WORKERS = 16
_LOADS, _STEADY_S = (0.7, 0.9, 1.05, 1.3), 300  # shares of the workers' capacity, at which misses are measured


def smallest_fixed(case, arrivals):
    """Returns its numbers of prefill and decode workers, and its prediction.

    It passes over an allocation that misses too many requests in the busiest sixth of them alone.
    """
    sizes = range(max(1, round(len(arrivals) / SECONDS / case.capacity)), _MOST_WORKERS)
    allocations = (allocation for workers in sizes for allocation in case.allocations(workers))
    peak, allowed = OfferedLoad(arrivals).busiest(len(arrivals) // 6).arrivals, 6 * (1 - GOOD_SHARE)
    hopeful = (
        allocation
        for allocation in allocations
        if 1 - simulate(case.fleet(*allocation), peak).within_targets <= allowed
    )
    runs = (
        (allocation, simulate(case.fleet(*allocation), arrivals, give_up_below=GOOD_SHARE)) for allocation in hopeful
    )
    return next((allocation, found) for allocation, found in runs if found.within_targets >= GOOD_SHARE)


def in_hindsight(case, fixed):
    """The worker-seconds of the best schedule for one who knows the rate's curve. It is an estimate.

    Each size's misses are measured at steady rates. A price on misses is then found at which the cheapest schedule just
    keeps enough requests within targets. It starts from the fixed fleet, and pays for starts as the autoscaler does.
    """
    sizes = np.arange(1, sum(fixed) + 2)
    rates = np.array([case.rate(at + START_S / 2) for at in range(0, SECONDS, START_S)])
    misses = []  # by size and step
    for size in sizes.tolist():
        fleet, steady = (
            case.fleet(*case.allocations(size)[-1 if fixed[0] else 0]),
            size * case.capacity * np.array(_LOADS),
        )
        shares = [1 - simulate(fleet, case.arrivals(rate, _STEADY_S)).within_targets for rate in steady]
        share = np.interp(rates, [0, *steady, 2 * steady[-1]], [0, *np.maximum.accumulate(shares), 1])
        misses.append(share * rates)
    held = np.maximum.outer(sizes, sizes)  # in a step, by its size and the next one's

    def cheapest(price):
        workers, missed = np.where(sizes == sum(fixed), 0.0, np.inf), np.zeros(len(sizes))
        for step in np.transpose(misses):
            before = np.argmin((workers + price * (missed + step))[:, None] + held, axis=0)
            workers, missed = workers[before] + held[before, sizes - 1], (missed + step)[before]
        best = np.argmin(workers + price * missed)
        return workers[best] * START_S, missed[best] / rates.sum()

    schedules = [cheapest(price) for price in np.geomspace(0.01, 1000, 200)]
    return min((seconds for seconds, missed in schedules if missed <= 1 - GOOD_SHARE), default=sum(fixed) * SECONDS)


def run(seed):
    with tempfile.TemporaryDirectory() as folder:
        case = Case(seed, folder)
        allocation, fixed = smallest_fixed(case, arrivals := case.arrivals())
        limits = {"free": 64, "capped": fixed.most_devices}
        scaled = {
            name: simulate(case.fleet(*allocation, autoscale={"max_devices": n}), arrivals)
            for name, n in limits.items()
        }
        best = min(1.0, in_hindsight(case, allocation) / sum(allocation) / SECONDS)
    figures = {"seed": seed, **case.choices, "requests": len(arrivals), "allocation": allocation}
    figures |= {"fixed_within": fixed.within_targets, "hindsight": best}
    for name, found in scaled.items():
        share = found.device_seconds / fixed.device_seconds
        figures[name] = {"within": found.within_targets, "device_time": share, "decisions": len(found.resizes)}
    print(json.dumps(figures), flush=True)
    return figures


if __name__ == "__main__":
    with Pool() as pool:
        cases = pool.map(run, list(map(int, sys.argv[1:])) or JUDGED, chunksize=1)
    if not sys.argv[1:]:
        print(results.save("autoscale", cases))
