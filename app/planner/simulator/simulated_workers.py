"""Places, starts and removes the workers of a simulation, and counts their device time and busy time.

This replaces the control plane (`actors/control`), on a cluster that always has room and where nothing fails.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import count, cycle
from math import ceil, inf

from msgspec.structs import replace

from ray_epd.actors.control import scaling
from ray_epd.app.planner.simulator.simulation_config import Machine, SimulationConfig
from ray_epd.app.planner.simulator.timed.cores import NICENESS, MpsDevice, SharedCores
from ray_epd.app.planner.simulator.timed.engine import TimedEngine
from ray_epd.app.planner.simulator.timed.links import Network
from ray_epd.app.planner.simulator.timed.pool import TimedPool
from ray_epd.app.planner.simulator.timed.worker import TimedWorker
from ray_epd.app.proxy.routing.membership import Membership
from ray_epd.configs.packing import within_budget
from ray_epd.configs.schema import ROLES, Role
from ray_epd.connectors import messages as m

_ROUNDING = 1e-6


@dataclass(eq=False)
class _SharedDevice:
    name: str
    time: SharedCores


@dataclass(eq=False)
class _WorkerSlot:
    """One worker, from when it is wanted until it has left."""

    role: Role
    devices: float
    ready_at: float = inf  # infinite while the worker waits for room under `max_devices`
    shares: _SharedDevice | None = None
    engine: TimedEngine | None = None  # `engine` and `member` are set once the worker is ready
    member: m.Member | None = None
    leaving: bool = False
    counted: float = 0.0  # the engine's busy seconds that are already in the totals


class SimulatedWorkers:
    def __init__(self, network: Network, fleet: SimulationConfig, proxies: Sequence[Membership]) -> None:
        self._network, self._fleet, self._proxies = network, fleet, proxies
        self.cores = SharedCores(fleet.machine) if fleet.machine else None
        self.wanted = {role: fleet.count(role) for role in ROLES}
        self.generators: list[TimedEngine] = []  # the engines of all prefill and decode workers, past and present
        self.device_seconds = self.most_devices = 0.0
        self.busy_seconds: dict[Role, float] = defaultdict(float)
        self.ready_seconds: dict[Role, float] = defaultdict(float)
        self._counted_at, self._numbers = inf, count()
        self._slots = [_WorkerSlot(role, fleet.kind(role).devices) for role in ROLES for _ in range(self.wanted[role])]
        most = fleet.elasticity.max_devices if fleet.elasticity else sum(slot.devices for slot in self._slots)
        nodes = 1 if fleet.machine else ceil(most / fleet.devices_per_node - _ROUNDING)
        pools = [TimedPool(f"node-{n}", fleet.pool_bytes, fleet.roles["decode"].speeds.link) for n in range(nodes)]
        self._connectors = tuple(
            m.ConnectorInfo(p.node, p.node, 0, network.serve(p.node, p.handle, p.at_once)) for p in pools
        )
        self._pools = cycle(self._connectors)  # so that each role is spread evenly over the nodes
        for slot in sorted(self._slots, key=lambda slot: -slot.devices):
            self._place(slot, start_s=0.0)
        self.reconcile()

    def resize(self, wanted: Mapping[Role, int], *, may_relabel: bool) -> None:
        self.count_time()
        self.wanted, staying = dict(wanted), [slot for slot in self._slots if not slot.leaving]
        plan = scaling.plan([(slot.role, bool(slot.member)) for slot in staying], wanted, may_relabel)
        for slot, role in zip(staying, plan.roles, strict=True):
            slot.role, slot.leaving = role or slot.role, role is None
            if slot.member:
                slot.member = replace(slot.member, role=slot.role, state="ready" if role else "draining")
        self._slots += [_WorkerSlot(role, self._fleet.kind(role).devices) for role in plan.new]
        self._publish_members()
        self.reconcile()

    def reconcile(self) -> None:
        """Removes drained workers, places waiting ones that now fit `max_devices`, and starts those that are due."""
        self.count_time()
        gone = [slot for slot in self._slots if slot.leaving and not self._is_in_use(slot)]
        self._slots = [slot for slot in self._slots if slot not in gone]
        if settings := self._fleet.elasticity:
            waiting = {slot: slot.devices for slot in self._slots if slot.ready_at == inf}
            taken = [slot.devices for slot in self._slots if slot not in waiting]
            for slot in within_budget(waiting, taken, settings.max_devices):
                self._place(slot, settings.start_s)
        due = [slot for slot in self._slots if not slot.member and slot.ready_at <= self._network.now]
        for slot in due:
            self._start(slot)
        if gone or due:
            self._publish_members()

    def count_from_now(self) -> None:
        self._counted_at = self._network.now

    def count_time(self) -> None:
        """Brings the sums of seconds up to now. A device counts from when a worker begins to start on it."""
        if (elapsed := self._network.now - self._counted_at) <= 0:
            return
        self._counted_at, placed = self._network.now, [slot for slot in self._slots if slot.ready_at < inf]
        devices = sum(slot.devices for slot in placed if not slot.shares) + len({s.shares for s in placed} - {None})
        devices = 1 if self._fleet.machine else devices
        self.device_seconds, self.most_devices = (
            self.device_seconds + elapsed * devices,
            max(self.most_devices, devices),
        )
        for slot in placed:
            if slot.engine:
                self.ready_seconds[slot.role] += elapsed
                self.busy_seconds[slot.role] += slot.engine.busy_seconds - slot.counted
                slot.counted = slot.engine.busy_seconds

    def _is_in_use(self, slot: _WorkerSlot) -> bool:
        return slot.member is not None and any(proxy.view.may_use(slot.member.id) for proxy in self._proxies)

    def _place(self, slot: _WorkerSlot, start_s: float) -> None:
        """Sets when a worker will be ready, and picks its device if it needs only a fraction of one.

        It picks the fullest shared device that has room, as Ray would.
        """
        slot.ready_at = self._network.now + start_s
        if slot.devices < 1 and not self._fleet.machine:
            used: dict[_SharedDevice, float] = defaultdict(float)
            for other in self._slots:
                if other.shares:
                    used[other.shares] += other.devices
            roomy = [device for device, share in used.items() if share + slot.devices <= 1 + _ROUNDING]
            slot.shares = max(roomy, key=used.__getitem__) if roomy else self._new_shared_device()

    def _new_shared_device(self) -> _SharedDevice:
        """Creates a device for several workers. Without MPS they take turns, as if on one core."""
        time = MpsDevice() if self._fleet.has_mps else SharedCores(Machine(cores=1))
        return _SharedDevice(f"shared-{next(self._numbers)}", time)

    def _start(self, slot: _WorkerSlot) -> None:
        """Creates a slot's engine and worker. On shared cores, it gets as many threads as in `actors/placement.py`."""
        fleet, role, name = self._fleet, slot.role, f"{slot.role}-{next(self._numbers)}"
        cores = fleet.machine.cores if fleet.machine else 1
        share = max(1, cores // sum(map(fleet.count, ROLES)))
        slot.engine = TimedEngine(
            fleet.kind(role),
            gap=inf if fleet.split == "plain" else fleet.gap,
            encodes_only=role == "encoder",
            schedules_ahead=not fleet.machine,
            cores=slot.shares.time if slot.shares else self.cores,
            threads=min(cores, 2 * share if role == "encoder" else share),
            niceness=NICENESS[role] if fleet.machine else 0,
        )
        if role != "encoder":
            self.generators.append(slot.engine)
        if fleet.split != "plain":
            views = [proxy.view for proxy in self._proxies]
            worker = TimedWorker(self._network, fleet, role, name, next(self._pools), slot.engine, views)
            if role != "encoder" and fleet.count("prefill") and not (fleet.machine or slot.ready_at):
                worker.measure_at_start()
            slot.member = replace(worker.member, devices=(slot.shares.name,)) if slot.shares else worker.member
        else:
            slot.member = m.Member(id=name, role=role, state="ready", actor="")

    def _publish_members(self) -> None:
        workers = tuple(slot.member for slot in self._slots if slot.member)
        for proxy in self._proxies:
            proxy.update(m.Members(workers=workers, connectors=self._connectors))
