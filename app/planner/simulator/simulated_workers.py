"""Places, starts and removes the workers of a simulation, and counts their device time and busy time.

This takes the place of Ray. Which workers start, change their role or leave is decided in `control_plane.py`.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import count, cycle
from math import ceil, inf

from msgspec.structs import replace

from ray_epd.app.planner.simulator.control_plane import SimulatedControlPlane
from ray_epd.app.planner.simulator.simulation_config import Machine, SimulationConfig
from ray_epd.app.planner.simulator.timed.cores import NICENESS, MpsDevice, SharedCores
from ray_epd.app.planner.simulator.timed.engine import TimedEngine
from ray_epd.app.planner.simulator.timed.links import Network
from ray_epd.app.planner.simulator.timed.lockstep import Lockstep
from ray_epd.app.planner.simulator.timed.pool import TimedPool
from ray_epd.app.planner.simulator.timed.worker import TimedWorker
from ray_epd.app.proxy.routing.membership import Membership
from ray_epd.configs.schema import ROLES, Role
from ray_epd.connectors import messages as m

_ROUNDING = 1e-6


@dataclass(eq=False)
class _SharedDevice:
    name: str
    time: SharedCores


@dataclass(eq=False)
class _WorkerSlot:
    """One replica, from when it gets its devices until it has left."""

    role: Role
    devices: float
    ready_at: float
    shares: _SharedDevice | None = None
    engines: Sequence[TimedEngine] = ()  # `engines` and `members` are set once it is ready
    members: Sequence[m.Member] = ()
    counted: float = 0.0  # the engines' mean busy seconds that are already in the totals


class SimulatedWorkers:
    def __init__(self, network: Network, fleet: SimulationConfig, proxies: Sequence[Membership]) -> None:
        self._network, self._fleet, self._proxies = network, fleet, proxies
        self.cores = SharedCores(fleet.machine) if fleet.machine else None
        self.generators: list[TimedEngine] = []  # the engines of all prefill and decode workers, past and present
        self.device_seconds = self.most_devices = 0.0
        self.busy_seconds: dict[Role, float] = defaultdict(float)
        self.ready_seconds: dict[Role, float] = defaultdict(float)
        self._counted_at, self._numbers = inf, count()
        self._slots: dict[str, _WorkerSlot] = {}  # by the control plane's id
        self._members: tuple[m.Member, ...] = ()  # as the proxies know them
        at_first = sum(fleet.count(role) * fleet.kind(role).devices for role in ROLES)
        most = fleet.elasticity.max_devices if fleet.elasticity else at_first
        nodes = 1 if fleet.machine else ceil(most / fleet.devices_per_node - _ROUNDING)
        link = fleet.roles["decode"].speeds.link
        self.pools = pools = [TimedPool(f"node-{n}", fleet.pool_bytes, link, fleet.disk) for n in range(nodes)]
        sizes = fleet.pool_bytes, fleet.disk.size if fleet.disk else 0
        self._connectors = tuple(
            m.ConnectorInfo(p.node, p.node, 0, network.serve(p.node, p.handle, p.at_once), *sizes) for p in pools
        )
        self._pools = cycle(self._connectors)  # so that each role is spread evenly over the nodes
        self._start_s = 0.0  # the first workers are ready at once
        self.control_plane = SimulatedControlPlane(fleet, self)
        self.reconcile()
        self._start_s = fleet.elasticity.start_s if fleet.elasticity else 0.0

    def reconcile(self) -> None:
        """Lets the control plane act, starts the engine of each worker that is now ready, and tells the proxies."""
        self.count_time()
        if not self.control_plane.run_until(self._network.now):
            return
        listed = {worker_id: worker.member for worker_id, worker in self.control_plane.workers.items()}
        for worker_id, slot in sorted(self._slots.items(), key=lambda item: ROLES.index(item[1].role)):
            if (wanted := listed.get(worker_id)) and wanted.state in ("ready", "draining"):
                slot.role = wanted.role
                members = slot.members or self._start(slot)
                slot.members = [replace(member, role=wanted.role, state=wanted.state) for member in members]
        ordered = sorted(self._slots.values(), key=lambda slot: (slot.ready_at, ROLES.index(slot.role)))
        if (everyone := tuple(member for slot in ordered for member in slot.members)) != self._members:
            self._members = everyone
            for proxy in self._proxies:
                proxy.update(m.Members(workers=everyone, connectors=self._connectors))
            self.reconcile()  # an idle worker has drained as soon as the proxies know that it should

    def reserve(self, workers: Mapping[str, Role]) -> None:
        """A worker that needs only a fraction of a device gets the fullest shared device that has room, as in Ray."""
        ready_at = self._network.now + self._start_s
        slots = {
            worker: _WorkerSlot(role, self._fleet.kind(role).devices, ready_at) for worker, role in workers.items()
        }
        for worker, slot in sorted(slots.items(), key=lambda item: (-item[1].devices, ROLES.index(item[1].role))):
            if slot.devices < 1 and not self._fleet.machine:
                used: dict[_SharedDevice, float] = defaultdict(float)
                for other in self._slots.values():
                    if other.shares:
                        used[other.shares] += other.devices
                roomy = [device for device, share in used.items() if share + slot.devices <= 1 + _ROUNDING]
                slot.shares = max(roomy, key=used.__getitem__) if roomy else self._new_shared_device()
            self._slots[worker] = slot

    def has_loaded(self, worker: str) -> bool:
        return self._slots[worker].ready_at <= self._network.now

    def has_drained(self, worker: str) -> bool:
        members = self._slots[worker].members
        return not any(proxy.view.may_use(member.id) for member in members for proxy in self._proxies)

    def remove(self, worker: str) -> bool:
        """A simulated request cannot move, so a worker whose drain has been cut short stays until it is idle."""
        if worker in self._slots and self.has_drained(worker):
            del self._slots[worker]
        return worker not in self._slots

    def count_from_now(self) -> None:
        self._counted_at = self._network.now

    def count_time(self) -> None:
        """Brings the sums of seconds up to now. A device counts from when a worker begins to start on it."""
        if (elapsed := self._network.now - self._counted_at) <= 0:
            return
        self._counted_at, placed = self._network.now, self._slots.values()
        devices = sum(slot.devices for slot in placed if not slot.shares) + len({s.shares for s in placed} - {None})
        devices = 1 if self._fleet.machine else devices
        self.device_seconds, self.most_devices = (
            self.device_seconds + elapsed * devices,
            max(self.most_devices, devices),
        )
        for slot in placed:
            if slot.engines:
                busy = sum(engine.busy_seconds for engine in slot.engines) / len(slot.engines)
                self.ready_seconds[slot.role] += elapsed
                self.busy_seconds[slot.role] += busy - slot.counted
                slot.counted = busy

    def _new_shared_device(self) -> _SharedDevice:
        """Creates a device for several workers. Without MPS they take turns, as if on one core."""
        time = MpsDevice() if self._fleet.has_mps else SharedCores(Machine(cores=1))
        return _SharedDevice(f"shared-{next(self._numbers)}", time)

    def _start(self, slot: _WorkerSlot) -> list[m.Member]:
        """Creates a replica's engines and workers. Its ranks fill one node after the other."""
        kind, name = self._fleet.kind(slot.role), f"{slot.role}-{next(self._numbers)}"
        gang = Lockstep(kind) if kind.is_gang else None
        slot.engines = [self._engine(slot, gang) for _ in range(kind.per_replica)]
        if slot.role != "encoder":
            self.generators += slot.engines
        ranks_per_node, members = max(1, int(self._fleet.devices_per_node * kind.per_replica / kind.devices)), []
        for rank, engine in enumerate(slot.engines):
            if rank % ranks_per_node == 0:
                pool = next(self._pools)
            member = self._worker(slot, f"{name}-r{rank}" if rank else name, rank, pool, engine)
            members.append(replace(member, rank=rank, gang=name if gang else ""))
        return members

    def _engine(self, slot: _WorkerSlot, gang: Lockstep | None) -> TimedEngine:
        """On shared cores, it gets as many threads as in `actors/placement.py`."""
        fleet, role = self._fleet, slot.role
        cores = fleet.machine.cores if fleet.machine else 1
        share = max(1, cores // sum(fleet.count(other) * fleet.kind(other).per_replica for other in ROLES))
        return TimedEngine(
            fleet.kind(role),
            gap=inf if fleet.split == "plain" else fleet.gap,
            encodes_only=role == "encoder",
            schedules_ahead=not fleet.machine,
            cores=slot.shares.time if slot.shares else self.cores,
            threads=min(cores, 2 * share if role == "encoder" else share),
            niceness=NICENESS[role] if fleet.machine else 0,
            gang=gang,
        )

    def _worker(self, slot: _WorkerSlot, name: str, rank: int, pool: m.ConnectorInfo, engine: TimedEngine) -> m.Member:
        fleet, role = self._fleet, slot.role
        if fleet.split != "plain":
            views = [proxy.view for proxy in self._proxies]
            worker = TimedWorker(self._network, fleet, role, name, pool, engine, views)
            worker.add_preprocessors(self.cores)
            if fleet.kind(role).is_gang:
                worker.join_gang(rank)
            if role != "encoder" and fleet.count("prefill") and not (fleet.machine or slot.ready_at):
                worker.measure_at_start()
            return replace(worker.member, devices=(slot.shares.name,)) if slot.shares else worker.member
        return m.Member(id=name, role=role, state="ready")
