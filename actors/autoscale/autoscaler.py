"""Connects the autoscale loop to the proxies and the control plane, and keeps the last hour for the status page."""

import time
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from math import inf

from ray_epd.actors.autoscale import policy
from ray_epd.actors.autoscale.capacity import FleetCapacity, RoleCapacity
from ray_epd.actors.autoscale.loop import AutoscaleLoop
from ray_epd.actors.control import changes
from ray_epd.actors.control.state import Roster, Version
from ray_epd.configs.errors import DeploymentError
from ray_epd.configs.schema import ROLES, Role
from ray_epd.connectors import messages as m
from ray_epd.connectors.messages.traffic import Traffic


class Autoscaler(AutoscaleLoop):
    def __init__(
        self, roster: Roster, ask_proxies: Callable[[m.Message], Awaitable[list[object]]], wake: Callable[[], None]
    ) -> None:
        super().__init__()
        self._roster, self._ask_proxies, self._wake = roster, ask_proxies, wake
        self._since_point = Traffic()
        self._speeds: dict[Role, m.Speeds] = {}  # the latest for each role, kept when it has no workers
        self._gap = inf
        self._advised: dict[Role, int] | None = None

    def _is_enabled(self) -> bool:
        return bool(self._roster.current and self._roster.current.config.autoscale)

    async def _sample(self) -> Traffic | None:
        samples = [found for found in await self._ask_proxies(m.TakeTraffic()) if isinstance(found, m.TrafficSample)]
        traffic = Traffic.total(sample.traffic for sample in samples)
        self._since_point = Traffic.total([self._since_point, traffic])
        for sample in samples:
            self._speeds, self._gap = self._speeds | sample.speeds, sample.gap
        return traffic if samples else None

    def _record_history(self) -> None:
        roster, traffic, self._since_point = self._roster, self._since_point, Traffic()
        ready = Counter(worker.member.role for worker in roster.workers.values() if worker.ready)
        verdicts = int(traffic.judged), int(traffic.judged - traffic.missed)
        roster.history.append(m.HistoryPoint(time.time(), {role: ready[role] for role in ROLES}, *verdicts))
        self._wake()

    def _observe(self, series: Sequence[Traffic]) -> policy.Situation | None:
        roster, version = self._roster, self._roster.current
        if not version or not (settings := version.config.autoscale) or "decode" not in self._speeds:
            return None
        if roster.update or roster.now < roster.autoscale_resumes:
            return None
        if not settings.advise_only:
            self._advised = None
        return policy.Situation(
            now=roster.now,
            series=series,
            supply=FleetCapacity(
                {role: self._kind(version, role) for role in ROLES}, version.config.routing.split, self._gap
            ),
            wanted=self._advised or dict(version.replicas),
            max_devices=settings.max_devices,
            start_s=max(roster.start_seconds.values(), default=0.0),
            relabels=version.relabels,
        )

    def _apply(self, decision: policy.Decision) -> None:
        roster = self._roster
        assert roster.current and roster.current.config.autoscale  # `_observe` has just checked both
        numbers = ", ".join(f"{count} {role}" for role, count in decision.replicas.items())
        if roster.current.config.autoscale.advise_only:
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

    def _kind(self, version: Version, role: Role) -> RoleCapacity:
        """Describes a role's workers to the policy. A role that has never had a worker gets decode's speeds."""
        members = [w.member for w in self._roster.workers.values() if w.ready and w.member.role == role]
        least, most = version.config.replica_bounds(role) if role != "encoder" or version.takes_media else (0, 0)
        return RoleCapacity(
            self._speeds.get(role, self._speeds["decode"]),
            version.devices(role),
            kv_tokens=min((member.kv_tokens for member in members if member.kv_tokens), default=inf),
            streams=min((member.limits.streams for member in members), default=inf),
            least=least,
            most=most,
        )
