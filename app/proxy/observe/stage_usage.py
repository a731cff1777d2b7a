"""Turns what each worker measures into the usage of each stage, by which `bottleneck.py` judges. Pure.

A stage's usage differs from that of its own workers for two reasons:

- A role is only a preference. Prompts that queue on decode because prefill is full are prefill's queue. The same goes
  for media that another role encodes, and for streams that prefill keeps.
- A worker may delay its steps to leave time for another worker on the same device. Streams then pile up on it although
  it could go faster, so they are not counted.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from ray_epd.app.proxy.observe.bottleneck import SATURATED, Bottleneck, is_busy
from ray_epd.configs.schema import ROLES, Role
from ray_epd.connectors.records import Usage

_FULL_CACHE = 0.9  # if a worker's KV cache is this full, its queued jobs are assumed to wait for pages, not compute
_MAX_TIMES_RECENT = 20  # a mean over a minute counts for at most this many times the mean of the last seconds


@dataclass(frozen=True)
class WorkerLoad:
    """One ready worker."""

    role: Role
    usage: Usage
    devices: frozenset[tuple[str | None, str]] = frozenset()  # each with its node
    prompts: float = 0.0  # seconds of prompts that it has yet to compute
    media: float = 0.0  # seconds of media that it has yet to encode
    cache_used: float = 0.0
    has_slack: bool = False  # its steps are much shorter than the ITL target requires


def steadied(recent: Usage) -> Usage:
    """Returns the means of the last minute, so that no burst or lull of a few seconds decides a verdict.

    Those means alone would be slow to show that a heavy load has begun or ended. So `busy` is at least its value of the
    last few seconds, and each mean is capped at a multiple of its recent value, so that it drops once the load is gone.
    """
    minute = recent.last_minute or recent
    busy = max(recent.busy, min(minute.busy, _MAX_TIMES_RECENT * recent.busy))
    streams = min(minute.streams, _MAX_TIMES_RECENT * recent.streams)
    if streams > minute.busy:  # raise `streams` along with `busy`, since `bottleneck` judges by their difference
        streams += max(0.0, busy - minute.busy)
    return Usage(busy, min(minute.queued, _MAX_TIMES_RECENT * recent.queued), streams)


def of(loads: Sequence[WorkerLoad], last: Bottleneck | None = None) -> dict[Role, list[Usage]]:
    """Returns the usage of each role, with one entry for each of its workers.

    Work that other roles do in place of a busy role is moved to that role, and spread evenly over its workers.
    """
    by_role = {role: [load for load in loads if load.role == role] for role in ROLES}
    # Only busy roles are charged for work done elsewhere. Work that bypasses an idle role, such as a short prompt,
    # would bypass one more worker of that role too.
    busy = {role for role, own in by_role.items() if is_busy(role, [load.usage for load in own], last)}
    queued, streams = dict.fromkeys(ROLES, 0.0), dict.fromkeys(ROLES, 0.0)  # what each role has left to others
    kept: dict[Role, list[Usage]] = {role: [] for role in ROLES}
    for load in loads:
        usage = load.usage
        for role, share in _shares_of_queue(load).items():
            if role != load.role and role in busy:
                queued[role] += share * load.usage.queued
                usage = replace(usage, queued=max(0.0, usage.queued - share * load.usage.queued))
        if load.role == "prefill" and "decode" in busy:
            streams["decode"] += usage.streams
            usage = replace(usage, streams=0.0)
        elif _is_paced(load, loads, last):
            usage = replace(usage, streams=0.0)
        kept[load.role].append(usage)
    return {
        role: [
            replace(u, queued=u.queued + queued[role] / len(own), streams=u.streams + streams[role] / len(own))
            for u in own
        ]
        for role, own in kept.items()
    }


def _shares_of_queue(load: WorkerLoad) -> dict[Role, float]:
    """Returns the shares of a worker's queue that are due to encoding and to prefill.

    The result is empty if the worker has no such work, or if its jobs are waiting for room in the KV cache.
    """
    work = load.prompts + load.media
    if work <= 0 or load.cache_used >= _FULL_CACHE:
        return {}
    return {"encoder": load.media / work, "prefill": load.prompts / work}


def _is_paced(load: WorkerLoad, loads: Sequence[WorkerLoad], last: Bottleneck | None) -> bool:
    """Whether the worker has slack, and only delays its steps to leave its device to a busy encoder or prefill."""
    neighbours = (other for other in loads if other.role != "decode" and other is not load)
    least_busy = SATURATED if last and last.role == load.role else 1 - SATURATED
    return load.has_slack and any(n.usage.busy > least_busy and n.devices & load.devices for n in neighbours)
