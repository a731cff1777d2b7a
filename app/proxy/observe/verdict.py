"""Finds the bottleneck for /epd/status. The result is called a *verdict*.

Once a second, this takes a *sample* of each worker: its backlog and KV cache use, as routing sees them. A verdict rests
on the last half minute of samples, and on the usage that the workers report.

`bottleneck.py` keeps the last verdict until the load has clearly changed. But the last call of /epd/status may have
reached another proxy replica, so each call first asks all replicas, through the fleet, for their last verdicts.
"""

import asyncio
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from statistics import fmean
from typing import NoReturn

import msgspec

from ray_epd.app.proxy.observe import bottleneck, stage_usage, targets
from ray_epd.app.proxy.observe.proxy_load import ProxyLoad
from ray_epd.app.proxy.routing.membership import Membership
from ray_epd.app.proxy.routing.snapshot import WorkerState
from ray_epd.connectors import messages as m
from ray_epd.connectors.records import Usage

_PERIOD_S = 1.0
_SAMPLES = 30
_FLEET_WAIT_S = 0.5  # how long to wait for the control plane, since the status must not hang on it
_VERDICT_KEPT_S = 120.0


@dataclass(frozen=True)
class _OpenWork:
    """What routing knows of a worker's jobs at one moment. The fields are those of `stage_usage.WorkerLoad`."""

    prompts: float
    media: float
    cache_used: float
    has_slack: bool


class Verdicts:
    def __init__(self, membership: Membership, load: ProxyLoad) -> None:
        self._membership, self._load = membership, load
        self._samples: dict[str, deque[_OpenWork]] = {}  # by worker
        self._last: bottleneck.Bottleneck | None = None
        self._last_at: float | None = None

    async def keep_sampling(self) -> NoReturn:
        while True:
            itl_target_s, workers = targets.in_effect(self._membership).token_gap, self._membership.view.workers
            self._samples = {name: self._samples.get(name, deque(maxlen=_SAMPLES)) for name in workers}
            for name, seen in workers.items():
                self._samples[name].append(_open_work(seen, itl_target_s))
            await asyncio.sleep(_PERIOD_S)

    def own(self) -> bottleneck.LastVerdict:
        if self._last_at is None or (age := asyncio.get_running_loop().time() - self._last_at) > _VERDICT_KEPT_S:
            return bottleneck.LastVerdict(proxy_cores=self._load.cores)
        return bottleneck.LastVerdict(self._last, age, self._load.cores)

    async def of_all_replicas(self) -> bottleneck.LastVerdict:
        """Returns the latest verdict of any replica, or this replica's own if the control plane does not answer."""
        of_others = []
        with suppress(TimeoutError):
            async with asyncio.timeout(_FLEET_WAIT_S):
                if isinstance(answer := await self._membership.ask_fleet(m.GetStatus()), m.LastVerdicts):
                    of_others = [msgspec.msgpack.decode(one, type=bottleneck.LastVerdict) for one in answer.encoded]
        return bottleneck.latest([self.own(), *of_others])

    def judge(self, usage: Mapping[str, Usage], last: bottleneck.LastVerdict) -> bottleneck.Bottleneck | None:
        """Returns the bottleneck, and stores it as the last verdict. `usage` has an entry for each ready worker id."""
        members, itl_target_s = self._membership.members, targets.in_effect(self._membership).token_gap
        loads = []
        for worker in members.workers:
            if worker.id in usage:
                now = _open_work(self._membership.view.workers.get(worker.id) or WorkerState(worker), itl_target_s)
                loads.append(_load(worker, usage[worker.id], [*self._samples.get(worker.id, ()), now], last.found))
        by_role = stage_usage.of(loads, last.found)
        stage = bottleneck.find(by_role, members.wanted, members.relabels, last.found, members.workers_per_replica)
        self._last = bottleneck.with_proxy(stage, last.proxy_cores, last.found)
        self._last_at = asyncio.get_running_loop().time()
        return self._last


def _open_work(seen: WorkerState, itl_target_s: float) -> _OpenWork:
    speeds = seen.speeds
    has_slack = speeds.pace(itl_target_s, seen.jobs, seen.context) > speeds.step_seconds(seen.jobs, seen.context)
    return _OpenWork(seen.tokens * speeds.token, seen.embeddings * speeds.embedding, seen.cache_used, has_slack)


def _load(
    member: m.Member, usage: Usage, samples: Sequence[_OpenWork], last: bottleneck.Bottleneck | None
) -> stage_usage.WorkerLoad:
    """Joins what a worker has measured with what routing has lately known of its jobs."""
    needed_slack = 0.9 if last and last.role == "decode" else 0.5  # as a share of the samples
    return stage_usage.WorkerLoad(
        role=member.role,
        usage=stage_usage.steadied(usage),
        devices=frozenset((member.node, device) for device in member.devices),
        prompts=fmean(sample.prompts for sample in samples),
        media=fmean(sample.media for sample in samples),
        cache_used=max(sample.cache_used for sample in samples),
        has_slack=fmean(sample.has_slack for sample in samples) >= needed_slack,
    )
