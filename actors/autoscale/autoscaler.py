"""Connects the autoscale loop to the proxies and the control plane, and keeps the last hour for the status page."""

from collections.abc import Awaitable, Callable, Sequence
from math import inf

from ray_epd.actors.autoscale import policy
from ray_epd.actors.autoscale.capacity import FleetCapacity, RoleCapacity
from ray_epd.actors.autoscale.loop import AutoscaleLoop
from ray_epd.actors.control import events as e
from ray_epd.actors.control.spec import Version
from ray_epd.actors.control.supervisor.writer import Writer
from ray_epd.configs.schema import ROLES, Role
from ray_epd.connectors import messages as m
from ray_epd.connectors.messages.traffic import Traffic


class Autoscaler(AutoscaleLoop):
    def __init__(self, writer: Writer, ask_proxies: Callable[[m.Message], Awaitable[list[object]]]) -> None:
        super().__init__()
        self._writer, self._ask_proxies = writer, ask_proxies
        self._since_point = Traffic()
        self._speeds: dict[Role, m.Speeds] = {}  # the latest for each role, kept when it has no workers
        self._gap = inf
        self._advised: dict[Role, int] | None = None

    def _is_enabled(self) -> bool:
        return bool((current := self._writer.state.current) and current.config.autoscale)

    async def _sample(self) -> Traffic | None:
        samples = [found for found in await self._ask_proxies(m.TakeTraffic()) if isinstance(found, m.TrafficSample)]
        traffic = Traffic.total(sample.traffic for sample in samples)
        self._since_point = Traffic.total([self._since_point, traffic])
        for sample in samples:
            self._speeds, self._gap = self._speeds | sample.speeds, sample.gap
        return traffic if samples else None

    def _record_history(self) -> None:
        traffic, self._since_point = self._since_point, Traffic()
        self._writer.send(e.HistoryTaken(int(traffic.judged), int(traffic.judged - traffic.missed)))

    def _observe(self, series: Sequence[Traffic]) -> policy.Situation | None:
        state, version = self._writer.state, self._writer.state.current
        if not version or not (settings := version.config.autoscale) or "decode" not in self._speeds:
            return None
        if state.update or state.now < state.spec.autoscale_resumes:
            return None
        if not settings.advise_only:
            self._advised = None
        return policy.Situation(
            now=state.now,
            series=series,
            supply=FleetCapacity(
                {role: self._kind(version, role) for role in ROLES}, version.config.routing.split, self._gap
            ),
            wanted=self._advised or dict(version.replicas),
            max_devices=settings.max_devices,
            start_s=max(state.status.start_seconds.values(), default=0.0),
            relabels=version.relabels,
        )

    def _apply(self, decision: policy.Decision) -> None:
        current = self._writer.state.current
        assert current and current.config.autoscale  # `_observe` has just checked both
        if current.config.autoscale.advise_only:
            self._advised = decision.replicas
        self._writer.send(e.Autoscaled(decision.replicas, decision.reason))

    def _kind(self, version: Version, role: Role) -> RoleCapacity:
        """Describes a role's workers to the policy. A role that has never had a worker gets decode's speeds."""
        members = [w.member for w in self._writer.state.workers.values() if w.ready and w.member.role == role]
        least, most = version.config.replica_bounds(role) if role != "encoder" or version.takes_media else (0, 0)
        return RoleCapacity(
            self._speeds.get(role, self._speeds["decode"]),
            version.devices(role),
            kv_tokens=min((member.kv_tokens for member in members if member.kv_tokens), default=inf),
            streams=min((member.limits.streams for member in members), default=inf),
            least=least,
            most=most,
        ).times(version.config.parallel_size(role, "data"))
