"""Runs the production reconciler for a simulation, on a cluster that always has room and where nothing fails."""

from collections.abc import Mapping
from typing import Any, Protocol

from msgspec.structs import replace

from ray_epd.actors.control import events as e
from ray_epd.actors.control.reconciler import reconcile
from ray_epd.actors.control.spec import FleetSpec, Version
from ray_epd.actors.control.state import State
from ray_epd.actors.control.status import Step, TrackedWorker
from ray_epd.actors.control.supervisor import chores
from ray_epd.actors.control.supervisor.writer import Writer
from ray_epd.actors.transport_choice import Choice
from ray_epd.app.planner.simulator.simulation_config import SimulationConfig
from ray_epd.configs.schema import MOST_REPLICAS, ROLES, Config, Role

_NO_TIMEOUT_S = 1e12


class SimulatedCluster(Protocol):
    """Takes the place of Ray. The first three return whether the worker has done that by now."""

    def has_loaded(self, worker: str) -> bool: ...
    def has_drained(self, worker: str) -> bool: ...
    def remove(self, worker: str) -> bool: ...

    def reserve(self, workers: Mapping[str, Role]) -> None:
        """Gives these workers their devices, on which they begin to start."""


class SimulatedControlPlane:
    def __init__(self, fleet: SimulationConfig, cluster: SimulatedCluster) -> None:
        self._writer, self._cluster = Writer(State(spec=FleetSpec(current=_version(fleet))), logs=False), cluster
        self._settled_at = -1  # the writer's count of changes when nothing was left to do

    @property
    def workers(self) -> Mapping[str, TrackedWorker]:
        return self._writer.state.workers

    @property
    def wanted(self) -> dict[Role, int]:
        return dict(self._writer.state.versions[0].replicas)

    def resize(self, replicas: Mapping[Role, int], reason: str) -> None:
        self._writer.send(e.Autoscaled(replicas, reason))

    def run_until(self, now: float) -> bool:
        """Makes every decision and does every chore that is due by now. Returns False if none could be."""
        writer, changes = self._writer, self._writer.changes
        if changes == self._settled_at:
            return False
        writer.send(e.Ticked(now - writer.state.now))
        while events := [*reconcile(writer.state)] or self._finished_chores():
            for event in events:
                writer.send(event)
        if all(worker.ready for worker in self.workers.values()) and not writer.state.status.removing:
            self._settled_at = writer.changes
        return True

    def _finished_chores(self) -> list[e.Event]:
        cluster, workers, events = self._cluster, self.workers, list[e.Event]()
        due = list(chores.due(self._writer.state))
        cluster.reserve(
            {c.actor: workers[c.actor].member.role for c in due if c.kind == "step" and c.detail == Step.RESERVE}
        )
        for chore in due:
            if chore.kind == "step" and (chore.detail != Step.LOAD or cluster.has_loaded(chore.actor)):
                events.append(e.StepDone(chore.actor))
            elif chore.kind == "drain" and cluster.has_drained(chore.actor):
                events.append(e.Drained(chore.actor))
            elif chore.kind == "kill" and cluster.remove(chore.actor):
                events.append(e.ActorKilled(chore.actor))
        return events


def _version(fleet: SimulationConfig) -> Version:
    """A version with the simulated fleet's numbers and sizes of replicas, and its bounds. Each counts as one worker."""
    args: dict[str, Any] = {"model": "simulated", "device": "cuda"}
    args |= dict.fromkeys(("placement_timeout_s", "start_timeout_s"), _NO_TIMEOUT_S)
    for role in ROLES:
        devices = fleet.kind(role).devices
        args[role] = {"device_fraction": devices} if devices < 1 else {"engine": {"tensor_parallel_size": int(devices)}}
    if elasticity := fleet.elasticity:
        bounds = {role: elasticity.bounds.get(role, (0, MOST_REPLICAS)) for role in ROLES}
        least, most = {role: bounds[role][0] for role in ROLES[:2]}, {role: bounds[role][1] for role in ROLES}
        args["autoscale"] = {"max_devices": elasticity.max_devices, "min_replicas": least, "max_replicas": most}
    return replace(
        Version.of(Config.model_validate(args), "", {}),
        replicas={role: fleet.count(role) for role in ROLES},
        settings=dict.fromkeys(ROLES, ""),
        relabels=bool(elasticity and elasticity.relabels),
        choice=Choice("mooncake", "rdma"),
    )
