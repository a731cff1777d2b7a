"""What a simulation has found. Times are in seconds."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from ray_epd.app.proxy.observe.percentiles import Percentiles
from ray_epd.configs.schema import Role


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
