"""Runs in the fleet: gathers the proxies' traffic, keeps the last hour for the page, and acts on the policy."""

import asyncio
import time
from collections import Counter, deque
from collections.abc import Awaitable, Callable
from math import inf
from typing import NoReturn

from ray_epd.actors.autoscale import policy
from ray_epd.actors.autoscale.capacity import Kind, Supply
from ray_epd.actors.control import changes
from ray_epd.actors.control.state import Roster, Version
from ray_epd.configs.errors import DeploymentError
from ray_epd.configs.schema import ROLES, Role
from ray_epd.connectors import messages as m
from ray_epd.connectors.messages.traffic import Traffic

HISTORY_PERIOD_S = 30


class Autoscaler:
    def __init__(
        self, roster: Roster, ask_proxies: Callable[[m.Message], Awaitable[list[object]]], wake: Callable[[], None]
    ) -> None:
        self._roster, self._ask_proxies, self._wake = roster, ask_proxies, wake
        self._series: deque[Traffic] = deque(maxlen=policy.LONGEST_SPAN_S)
        self._since_point = Traffic()
        self._speeds: dict[Role, m.Speeds] = {}  # those last seen, so that a role without workers has some
        self._gap = inf
        self._memory = policy.PolicyState()
        self._advised: dict[Role, int] | None = None

    async def run(self) -> NoReturn:
        clock = asyncio.get_running_loop().time
        sampled = decided = noted = clock()
        while True:
            is_on = bool(self._roster.current and self._roster.current.config.autoscale)
            await asyncio.sleep(max(0.0, sampled + (1 if is_on else policy.PERIOD_S) - clock()))
            if not is_on and clock() < noted + HISTORY_PERIOD_S:
                sampled = clock()
                continue
            seconds = max(1, int(clock() - sampled))
            sampled += seconds
            await self._sample(seconds, keep=is_on)
            if is_on and clock() >= decided + policy.PERIOD_S - 0.5:
                decided = clock()
                self._decide()
            if clock() >= noted + HISTORY_PERIOD_S:
                noted = clock()
                self._note_history()

    async def _sample(self, seconds: int, *, keep: bool) -> None:
        """A proxy's silence is not a lack of traffic: if none answers, the time does not count."""
        samples = [found for found in await self._ask_proxies(m.TakeTraffic()) if isinstance(found, m.TrafficSample)]
        traffic = Traffic.total(sample.traffic for sample in samples)
        self._since_point = Traffic.total([self._since_point, traffic])
        for sample in samples:
            self._speeds, self._gap = self._speeds | sample.speeds, sample.gap
        if not keep:
            self._series.clear()
        elif samples:
            each = Traffic(*(amount / seconds for amount in traffic))._replace(waiting=traffic.waiting)
            self._series.extend([each] * seconds)

    def _note_history(self) -> None:
        roster, traffic, self._since_point = self._roster, self._since_point, Traffic()
        ready = Counter(worker.member.role for worker in roster.workers.values() if worker.ready)
        verdicts = int(traffic.judged), int(traffic.judged - traffic.missed)
        roster.history.append(m.HistoryPoint(time.time(), {role: ready[role] for role in ROLES}, *verdicts))
        self._wake()

    def _decide(self) -> None:
        roster, version = self._roster, self._roster.current
        if not version or not (settings := version.config.autoscale) or "decode" not in self._speeds:
            return
        if roster.update or roster.now < roster.autoscale_resumes:
            return
        if not settings.advise_only:
            self._advised = None
        seen = policy.Situation(
            now=roster.now,
            series=list(self._series),
            supply=Supply({role: self._kind(version, role) for role in ROLES}, version.config.routing.split, self._gap),
            wanted=self._advised or dict(version.replicas),
            max_devices=settings.max_devices,
            start_s=max(roster.start_seconds.values(), default=0.0),
            relabels=version.relabels,
        )
        decision, self._memory = policy.decide(seen, self._memory)
        if decision is None:
            return
        numbers = ", ".join(f"{count} {role}" for role, count in decision.replicas.items())
        if settings.advise_only:
            self._advised = decision.replicas
            roster.record("autoscale", f"Autoscale advises {numbers}: {decision.reason}")
        else:
            try:
                changes.set_replicas(roster, decision.replicas)
                roster.record("autoscale", f"Autoscale wants {numbers}: {decision.reason}")
            except DeploymentError as error:
                roster.record("autoscale", f"Autoscale cannot have {numbers}: {error}", failure=True)
                roster.autoscale_resumes = roster.now + changes.AUTOSCALE_PAUSE_S
        self._wake()

    def _kind(self, version: Version, role: Role) -> Kind:
        """A role that has never had a worker is taken to be as fast as decode."""
        members = [w.member for w in self._roster.workers.values() if w.ready and w.member.role == role]
        least, most = version.config.replica_bounds(role) if role != "encoder" or version.takes_media else (0, 0)
        return Kind(
            self._speeds.get(role, self._speeds["decode"]),
            version.devices(role),
            kv_tokens=min((member.kv_tokens for member in members if member.kv_tokens), default=inf),
            streams=min((member.limits.streams for member in members), default=inf),
            least=least,
            most=most,
        )
