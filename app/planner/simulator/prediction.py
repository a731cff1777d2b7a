"""The results of a simulation. Times are in seconds."""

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
    within_targets: float  # SLO attainment: the share of all requests whose TTFT and longest ITL met their targets
    in_time: frozenset[int] = field(repr=False)  # the indices of those requests in the load
    late_first_tokens: int  # answered requests that missed the TTFT target
    long_gaps: int  # answered requests that missed the ITL target
    first_token: Percentiles  # TTFT
    gap: Percentiles  # ITL, over all tokens
    longest_gap: Percentiles  # each request's longest ITL
    mean_gap: Percentiles  # each request's TPOT
    seconds: float  # from the first request to the last token
    tokens_per_s: float  # output tokens
    busy: Mapping[str, float]  # by role, and for `proxy`: the share of the time in which it had work in hand
    utilisation: Mapping[str, float]  # by role, and for `proxy`: the share of its capacity in use; see `loading.py`
    device_seconds: float  # busy or not
    most_devices: float  # at one time
    cached_share: float  # the share of prompt tokens that no engine had to compute; too low if the run ended early
    disk_bytes_written: int  # on all nodes
    preemptions: int
    reasons: Mapping[str, int]  # how many requests were routed for each reason
    resizes: tuple[Resize, ...]
