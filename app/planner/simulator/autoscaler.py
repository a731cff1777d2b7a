"""Connects the production autoscale loop to the simulated proxies and workers."""

import asyncio
from collections.abc import Callable, Sequence

from ray_epd.actors.autoscale import policy
from ray_epd.actors.autoscale.loop import AutoscaleLoop
from ray_epd.app.planner.simulator.simulated_workers import SimulatedWorkers
from ray_epd.app.planner.simulator.simulation_config import SimulationConfig
from ray_epd.app.proxy.routing.membership import Membership
from ray_epd.connectors.messages.traffic import Traffic


class SimulatedAutoscaler(AutoscaleLoop):
    def __init__(
        self,
        fleet: SimulationConfig,
        workers: SimulatedWorkers,
        proxies: Sequence[Membership],
        on_decision: Callable[[policy.Decision], None],
    ) -> None:
        super().__init__()
        assert fleet.elasticity is not None
        self._settings, self._supply = fleet.elasticity, fleet.supply
        self._workers, self._proxies, self._on_decision = workers, proxies, on_decision
        self._clock = asyncio.get_running_loop().time
        self._began_at = self._clock()

    def _is_enabled(self) -> bool:
        return True

    async def _sample(self) -> Traffic:
        """Returns the proxies' traffic since the last tick.

        The simulated control plane has no loop of its own, so this also lets it act.
        """
        traffic = Traffic.total(proxy.traffic.since_last() for proxy in self._proxies)
        self._workers.reconcile()
        return traffic

    def _observe(self, series: Sequence[Traffic]) -> policy.Situation:
        return policy.Situation(
            now=self._clock() - self._began_at,
            series=series,
            supply=self._supply,
            wanted=self._workers.control_plane.wanted,
            max_devices=self._settings.max_devices,
            start_s=self._settings.start_s,
            relabels=self._settings.relabels,
        )

    def _apply(self, decision: policy.Decision) -> None:
        self._on_decision(decision)
        self._workers.control_plane.resize(decision.replicas, decision.reason)
        self._workers.reconcile()

    def _record_history(self) -> None:
        """A simulation has no status page."""
