"""What a simulation has found. Times are in seconds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from math import nan
from typing import NamedTuple

import numpy as np

from ray_epd.configs.schema import Role


class Percentiles(NamedTuple):
    p50: float
    p90: float
    p99: float
    mean: float


def percentiles(values: Sequence[float], counts: Sequence[int] | None = None) -> Percentiles:
    """`counts` says how often each value occurred."""
    if not values:
        return Percentiles(nan, nan, nan, nan)
    if counts is None:
        return Percentiles._make([*np.percentile(values, (50, 90, 99)).tolist(), float(np.mean(values))])
    order = np.argsort(values)
    reached = np.cumsum(np.array(counts)[order])
    places = np.searchsorted(reached, reached[-1] * np.array([0.5, 0.9, 0.99]))
    return Percentiles._make([*np.array(values)[order[places]].tolist(), float(np.average(values, weights=counts))])


class Resize(NamedTuple):
    """A decision of the autoscaler."""

    at: float
    replicas: Mapping[Role, int]
    reason: str


@dataclass(frozen=True)
class Prediction:
    requests: int
    answered: int  # the others were too long for every worker, or the run was given up before their end
    within_targets: float  # the share of all requests whose first token and longest gap both were
    in_time: frozenset[int] = field(repr=False)  # those requests, by their places in the load
    late_first_tokens: int  # of the answered requests, those that missed this target
    long_gaps: int  # and those that missed the other
    first_token: Percentiles
    gap: Percentiles  # of all tokens
    longest_gap: Percentiles  # of each request
    mean_gap: Percentiles  # of each request: its TPOT
    seconds: float  # from the first request to the last token
    tokens_per_s: float  # of answers
    busy: Mapping[str, float]  # by role, and for `proxy`: the share of the time in which it had work in hand
    utilisation: Mapping[str, float]  # the share of its capacity that its own kind of work took; see `loading.py`
    device_seconds: float  # busy or not
    most_devices: float  # at one time
    cached_share: float  # of the prompts' tokens, that no engine had to compute; too low if the run was given up
    preemptions: int
    reasons: Mapping[str, int]  # how many requests were routed for each reason
    resizes: tuple[Resize, ...]
