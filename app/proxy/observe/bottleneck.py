"""Finds the stage that is the bottleneck, and the resize that would help. A pure function of measured usage.

A steady load often lies near a threshold, or loads two stages equally, which would make the result (the *verdict*)
flip from call to call. So there is hysteresis: lower thresholds apply to the stage that the `last` verdict named.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import inf
from statistics import fmean
from typing import Literal

from ray_epd.actors.control.scaling import PARTNER
from ray_epd.configs.schema import Role
from ray_epd.connectors.records import Usage

# A role is saturated if its workers are busy for the share `SATURATED` of the time, and each has `_EXTRA_REQUESTS`
# requests beyond the one that keeps it busy. The second condition is needed since more workers would not speed up a
# lone request.
SATURATED = 0.75
_EXTRA_REQUESTS = 0.5
_PROXY_CORES = 0.8  # a proxy replica is saturated from this CPU use on
# The lower values of those three thresholds, which apply to the stage that the last verdict named.
_STILL_SATURATED, _STILL_EXTRA_REQUESTS, _STILL_PROXY_CORES = 0.5, 0.15, 0.65
# Hysteresis for the advice to move a worker between prefill and decode: the advice changes only once the load of the
# role that would give up the worker has crossed `SATURATED` by this much.
_SPARE_MARGIN = 0.1


@dataclass(frozen=True)
class Bottleneck:
    role: Role | Literal["proxy"]
    reason: str
    replicas: dict[Role, int]  # the numbers of workers that would help; empty if more are starting already
    command: str  # the `epd scale` command that sets those numbers


@dataclass(frozen=True)
class LastVerdict:
    """The last verdict of one proxy replica, or the most recent one among several replicas."""

    found: Bottleneck | None = None
    age_s: float = inf
    proxy_cores: float = 0.0  # the current CPU use of the busiest replica


def latest(verdicts: Sequence[LastVerdict]) -> LastVerdict:
    last = min(verdicts, key=lambda verdict: verdict.age_s, default=LastVerdict())
    return LastVerdict(last.found, last.age_s, max((verdict.proxy_cores for verdict in verdicts), default=0.0))


def is_busy(role: Role, usage: Sequence[Usage], last: Bottleneck | None) -> bool:
    """Whether a role's workers are busy for enough of the time to be saturated."""
    return bool(usage) and fmean(u.busy for u in usage) >= (_STILL_SATURATED if _names(last, role) else SATURATED)


def _names(verdict: Bottleneck | None, role: str) -> bool:
    return verdict is not None and verdict.role == role


def with_proxy(stage: Bottleneck | None, cores: float, last: Bottleneck | None = None) -> Bottleneck | None:
    """Returns the proxy as the bottleneck if it is saturated, and `stage` otherwise.

    A saturated encoder or prefill stage is returned even if the proxy is saturated too, since work queues there despite
    the slow proxy. A saturated decode stage is not, since its streams run side by side and are no sign of a queue.
    """
    if cores < (_STILL_PROXY_CORES if _names(last, "proxy") else _PROXY_CORES) or (stage and stage.role != "decode"):
        return stage
    advice = "raise `proxy.replicas` or `proxy.max_replicas`, and run `epd apply`"
    return Bottleneck("proxy", f"a replica uses {cores:.0%} of a core: {advice}", {}, "")


def find(
    usage: Mapping[Role, Sequence[Usage]],
    wanted: Mapping[Role, int],
    relabels: bool,
    last: Bottleneck | None = None,
    per_replica: Mapping[Role, int] | None = None,
) -> Bottleneck | None:
    """Returns the saturated role with the longest queue, or None. `usage` is from `stage_usage.of`.

    The role of the `last` verdict gives way only to one whose queue is three times as long.

    The advice is to add one replica, of `per_replica` workers, to that role. `relabels` says that a replica can move
    between prefill and decode. It is then taken from the other of those two roles, if that role can spare one.
    """

    def saturated(role: Role) -> bool:
        # Streams share a worker without queueing, so they count too, except for the one that keeps it busy.
        extra_requests = fmean(u.queued + max(0, u.streams - u.busy) for u in usage[role])
        return is_busy(role, usage[role], last) and extra_requests >= (
            _STILL_EXTRA_REQUESTS if _names(last, role) else _EXTRA_REQUESTS
        )

    def queued(role: Role) -> float:
        return sum(u.queued for u in usage[role])

    candidates = [role for role in usage if usage[role] and saturated(role)]
    if not candidates:
        return None
    role = max(
        candidates, key=lambda role: 3 * queued(role) + _STILL_EXTRA_REQUESTS if _names(last, role) else queued(role)
    )
    streams = fmean(u.streams for u in usage[role])
    reason = f"busy {fmean(u.busy for u in usage[role]):.0%} of the time, with {queued(role):.1f} requests queued"
    if streams >= 1:
        reason += f" and {streams:.1f} streams on each worker"
    size = (per_replica or {}).get(role, 1)
    replicas = {role: len(usage[role]) // size + 1}
    if wanted.get(role, 0) >= replicas[role]:
        return Bottleneck(role, f"{reason}; more workers are on their way", {}, "")
    others = usage[PARTNER[role]] if relabels and role in PARTNER else ()
    most_busy = SATURATED
    if last and last.role == role and last.replicas:
        most_busy += _SPARE_MARGIN if len(last.replicas) > 1 else -_SPARE_MARGIN
    can_spare_one = len(others) > size and sum(u.busy for u in others) / (len(others) - size) < most_busy
    if can_spare_one:
        replicas[PARTNER[role]] = len(others) // size - 1
    flags = " ".join(f"--{name} {replicas[name]}" for name in usage if name in replicas)
    return Bottleneck(role, reason, replicas, f"epd scale {flags}")
