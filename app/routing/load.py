"""One proxy's picture of the fleet's load and caches: its own bookings, and what workers and pools report."""

import asyncio
import random
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress

from ray_epd.app.routing.cache_index import CacheIndex
from ray_epd.app.routing.policy import PoolState, Snapshot, WorkerState
from ray_epd.configs.schema import ROLES, Role
from ray_epd.connectors import messages as m
from ray_epd.connectors.messages.engine_limits import EngineLimits
from ray_epd.connectors.rpc.wire import CallError, Peers, expect

_HALF_LIFE = 1024  # of `WorkerState.recent`, in jobs for each worker
_RETRY_S = 1.0


class FleetView:
    def __init__(self) -> None:
        self.index = CacheIndex()
        self.workers: dict[str, WorkerState] = {}
        self.holders: dict[m.Address, int] = {}
        self._ready: dict[Role, list[WorkerState]] = {role: [] for role in ROLES}
        self._pools: dict[str | None, PoolState] = {}
        self._limits: dict[Role, set[EngineLimits]] = {role: set() for role in ROLES}
        self._bookings = 0
        self._ours: Counter[str] = Counter()  # open bookings, by worker

    def update(self, members: m.Members) -> None:
        ready = [w for w in members.workers if w.state == "ready"]
        addresses = {w.address for w in ready if w.address} | {c.address for c in members.connectors}
        for address in self.holders.keys() - addresses:
            self.index.leave(self.holders.pop(address))
        self.holders |= {address: self.index.join() for address in addresses - self.holders.keys()}
        random.shuffle(ready)  # so that proxy replicas do not all break ties the same way
        known, self.workers = self.workers, {}
        for member in ready:
            least = min((w.recent for w in self._ready[member.role]), default=0.0)  # or a newcomer would be flooded
            holder = self.holders[member.address] if member.address else 0
            worker = self.workers[member.id] = known.get(member.id) or WorkerState(member, holder, recent=least)
            if worker.member.role != member.role:
                worker.recent = least
            worker.member = member
        self._ready = {role: [w for w in self.workers.values() if w.member.role == role] for role in ROLES}
        self._pools = {c.node: PoolState(self.holders[c.address], c.address) for c in members.connectors}
        self._limits = {role: self._expected_limits(role, members.wanted.get(role, 0)) for role in ROLES}

    def _expected_limits(self, role: Role, wanted: int) -> set[EngineLimits]:
        """A missing worker is expected back like one that we have seen. If we have seen none, it may take anything."""
        present = {worker.member.limits for worker in self._ready[role]}
        if len(self._ready[role]) >= wanted:
            return present
        return present | (self._limits[role] - {EngineLimits()}) or {EngineLimits()}

    def may_use(self, worker_id: str) -> bool:
        return worker_id in self.workers or worker_id in self._ours

    def pools_with(self, key: str) -> list[m.Address]:
        holders = self.index.holders(key)
        return [pool.address for pool in self._pools.values() if pool.holder & holders]

    def snapshot(self, avoid: Collection[str] = ()) -> Snapshot:
        ready = self._ready
        if avoid:
            ready = {role: [w for w in workers if w.member.id not in avoid] for role, workers in ready.items()}
        return Snapshot(ready, self._pools, self.index, self._limits)

    @contextmanager
    def booked(self, worker: WorkerState, *, tokens: int = 0, jobs: int = 0) -> Iterator[None]:
        worker.tokens += tokens
        worker.jobs += jobs
        worker.recent += (tokens + jobs) * worker.speeds.token
        self._ours[worker.member.id] += 1
        self._bookings += jobs
        if self._bookings >= _HALF_LIFE * len(self.workers):
            self._bookings = 0
            for other in self.workers.values():
                other.recent /= 2
        try:
            yield
        finally:
            worker.tokens -= tokens
            worker.jobs -= jobs
            self._ours[worker.member.id] -= 1
            if not self._ours[worker.member.id]:
                del self._ours[worker.member.id]

    async def follow(self, peers: Peers, address: m.Address) -> None:
        """Cancel it as soon as the address is gone, since its bit goes to another holder."""
        holder = self.holders[address]
        worker = next((w for w in self.workers.values() if w.holder == holder), None)
        last = m.Report(held=[], gone=[])
        while True:
            with suppress(CallError), await peers.open(address, m.Follow()) as reports:
                while True:
                    report = expect(m.Report, await reports.next(timeout=None))
                    self.index.update(holder, report.held, report.gone)
                    if worker:
                        worker.speeds = report.speeds
                        worker.tokens += report.tokens - last.tokens
                        worker.jobs += report.jobs - last.jobs
                        last = m.Report(held=[], gone=[], tokens=report.tokens, jobs=report.jobs)
            self.index.clear(holder)
            await asyncio.sleep(_RETRY_S)
