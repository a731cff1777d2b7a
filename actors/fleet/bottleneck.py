"""Which stage holds requests up now, and what resizing would help. A pure function of measured usage."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from ray_epd.actors.fleet.scaling import PARTNER
from ray_epd.configs.schema import Role
from ray_epd.connectors.records import Usage

_SATURATED = 0.75  # of the time
_CROWD = 0.5  # requests beyond the first, for each worker; more workers would not speed up a lone one


@dataclass(frozen=True)
class Bottleneck:
    role: Role
    reason: str
    replicas: dict[Role, int]  # the change that would help
    command: str


def find(usage: Mapping[Role, Sequence[Usage]], wanted: Mapping[Role, int], relabels: bool) -> Bottleneck | None:
    """Of the saturated stages, the one with the longest queue. Streams share a worker without queueing."""

    def saturated(role: Role) -> bool:
        crowd = fmean(u.queued + max(0, u.streams - u.busy) for u in usage[role])
        return fmean(u.busy for u in usage[role]) >= _SATURATED and crowd >= _CROWD

    def queued(role: Role) -> float:
        return sum(u.queued for u in usage[role])

    if (role := max((role for role in usage if usage[role] and saturated(role)), key=queued, default=None)) is None:
        return None
    streams = fmean(u.streams for u in usage[role])
    reason = f"busy {fmean(u.busy for u in usage[role]):.0%} of the time, with {queued(role):.1f} requests queued"
    if streams >= 1:
        reason += f" and {streams:.1f} streams on each worker"
    replicas = {role: len(usage[role]) + 1}
    if wanted.get(role, 0) >= replicas[role]:
        return Bottleneck(role, f"{reason}; more workers are on their way", {}, "")
    others = usage[PARTNER[role]] if relabels and role in PARTNER else ()
    if len(others) > 1 and sum(u.busy for u in others) / (len(others) - 1) < _SATURATED:
        replicas[PARTNER[role]] = len(others) - 1
    flags = " ".join(f"--{name} {replicas[name]}" for name in usage if name in replicas)
    return Bottleneck(role, reason, replicas, f"epd scale {flags}")
