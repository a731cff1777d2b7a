"""Latency percentiles, computed the same way for /epd/requests, the simulator and the benchmarks."""

from collections.abc import Sequence
from math import isnan, nan
from typing import NamedTuple

import numpy as np


class Percentiles(NamedTuple):
    """All are NaN if there were no values."""

    p50: float
    p90: float
    p99: float
    mean: float

    def rounded(self, digits: int, *names: str) -> dict[str, float | None]:
        """The named fields for a JSON body, with None in place of NaN."""
        return {name: None if isnan(value := getattr(self, name)) else round(value, digits) for name in names}


def percentiles(values: Sequence[float], counts: Sequence[int] | None = None) -> Percentiles:
    """Returns the percentiles and the mean of `values`.

    Without `counts`, percentiles are interpolated. With `counts`, which says how often each value occurred, each
    percentile is one of the values.
    """
    if len(values) == 0:
        return Percentiles(nan, nan, nan, nan)
    if counts is None:
        return Percentiles._make([*np.percentile(values, (50, 90, 99)).tolist(), float(np.mean(values))])
    order = np.argsort(values)
    reached = np.cumsum(np.array(counts)[order])
    places = np.searchsorted(reached, reached[-1] * np.array([0.5, 0.9, 0.99]))
    return Percentiles._make([*np.array(values)[order[places]].tolist(), float(np.average(values, weights=counts))])
