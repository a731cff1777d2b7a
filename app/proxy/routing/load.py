"""One proxy's view of the fleet's load and caches: its own bookings, and what workers and pools report.

A *booking* is load that this proxy has routed to a worker. It counts at once, without waiting for the worker's report.
"""

import asyncio
import random
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from math import isclose

from ray_epd.app.proxy.routing.cache_index import CacheIndex
from ray_epd.app.proxy.routing.sessions import Sessions
from ray_epd.app.proxy.routing.snapshot import DiskState, Gang, PoolState, Snapshot, WorkerState
from ray_epd.configs.schema import ROLES, Role
from ray_epd.connectors import messages as m
from ray_epd.connectors.messages.engine_limits import EngineLimits
from ray_epd.connectors.rpc.wire import CallError, Peers, expect
from ray_epd.connectors.step_time import SHARED_TERMS, Part

_HALF_LIFE_JOBS = 1024  # `WorkerState.recent` is halved after this many jobs per worker have been booked
_RETRY_S = 1.0
# The link speed assumed until a worker has measured it. It is optimistic, since a slow guess could rule out the very
# hand-off that would measure it.
_UNMEASURED_LINK_S_PER_BYTE = 1e-11
_SPEED_TOLERANCE = 0.2  # a measured speed replaces the fleet-wide default if it differs by more than this share
# The large loads at which `_differ` compares two step-time models: (streams, context tokens), and a prompt's length.
_BUSY_LOAD, _LONG_PROMPT_TOKENS = (64, 256_000), 32_000


class FleetView:
    def __init__(self) -> None:
        self.index, self.sessions = CacheIndex(), Sessions()
        self.workers: dict[str, WorkerState] = {}  # the ready ones, by id
        self.holders: dict[m.Address, int] = {}  # the bit in `index` of each ready worker and each pool
        self._disks: dict[m.Address, DiskState] = {}  # by their pools' addresses
        self._ready: dict[Role, list[WorkerState]] = {role: [] for role in ROLES}
        self._pools: dict[str | None, PoolState] = {}
        self._limits: dict[Role, set[EngineLimits]] = {role: set() for role in ROLES}
        self._mixed, self._weights = False, ""
        self._peers_speeds = m.Speeds(link=_UNMEASURED_LINK_S_PER_BYTE)
        self._bookings = 0  # of jobs, since `recent` was last halved
        self._ours: Counter[str] = Counter()  # open bookings, by worker

    def update(self, members: m.Members) -> None:
        """Takes the fleet's new list of members. A worker that stays keeps its load and what it has cached."""
        ready = [w for w in members.workers if w.state == "ready"]
        addresses = [w.address for w in ready if w.address] + [c.address for c in members.connectors]
        for address in self.holders.keys() - set(addresses):
            self.index.leave(self.holders.pop(address))
            if disk := self._disks.pop(address, None):
                self.index.leave(disk.holder)
        self.holders |= {address: self.index.join() for address in addresses if address not in self.holders}
        new_disks = [c.address for c in members.connectors if c.disk_bytes and c.address not in self._disks]
        self._disks |= {address: DiskState(self.index.join()) for address in new_disks}
        random.shuffle(ready)  # so that proxy replicas do not all break ties the same way
        known, self.workers = self.workers, {}
        for member in ready:
            # A worker that is new to a role starts with the role's lowest `recent`. With zero, it would be flooded.
            least = min((w.recent for w in self._ready[member.role]), default=0.0)
            holder = self.holders[member.address] if member.address else 0
            worker = self.workers[member.id] = known.get(member.id) or WorkerState(member, holder, recent=least)
            if worker.member.role != member.role:
                worker.recent = least
            worker.member = member
        self._form_gangs()
        self._ready = {role: [w for w in self.workers.values() if w.member.role == role] for role in ROLES}
        kinds = {(member.role, member.settings) for member in ready}
        unfit = len({member.handoff for member in ready if member.role != "encoder"}) > 1 or any(w.unfit for w in ready)
        self._mixed = unfit or len(kinds) > len({role for role, _ in kinds}) or len({w.weights for w in ready}) > 1
        self._weights = members.weights
        self._pools = {
            c.node: PoolState(
                self.holders[c.address], c.address, self._disks.get(c.address), max(c.pool_bytes, c.disk_bytes)
            )
            for c in members.connectors
        }
        self._limits = {role: self._expected_limits(role, members.wanted_workers(role)) for role in ROLES}

    def _form_gangs(self) -> None:
        gangs = defaultdict[str, Gang](Gang)
        for worker in self.workers.values():
            if worker.member.gang:
                gang = worker.gang = gangs[worker.member.gang]
                gang.ranks.append(worker)
                gang.jobs, gang.context = gang.jobs + worker.jobs, gang.context + worker.context

    def _expected_limits(self, role: Role, wanted: int) -> set[EngineLimits]:
        """The limits of the role's workers, counting those that are still starting or being replaced.

        Such workers are assumed to be like those seen before. If none has been seen, they are assumed to have no
        limits, so that no request is refused that they might serve.
        """
        present = {worker.member.limits for worker in self._ready[role]}
        if len(self._ready[role]) >= wanted:
            return present
        unlimited = {EngineLimits()}
        seen = present | (self._limits[role] - unlimited)
        return seen or unlimited

    def may_use(self, worker_id: str) -> bool:
        """False once this proxy has no attempt on the worker and will route none there, so that it may be stopped."""
        return worker_id in self.workers or worker_id in self._ours

    @property
    def in_use(self) -> Collection[str]:
        """The workers on which this proxy has an attempt."""
        return self._ours.keys()

    def pools_with(self, key: str) -> list[m.Address]:
        """The pools that have the entry, and after them those whose disks have it."""
        holders = self.index.holders(key)
        found = [pool for pool in self._pools.values() if pool.holders & holders]
        return [pool.address for pool in sorted(found, key=lambda pool: not pool.holder & holders)]

    def snapshot(self, avoid: Collection[str] = (), weights: str = "") -> Snapshot:
        """The fleet as routing sees it: without the workers in `avoid`, and only those with `weights`, if given."""
        ready = self._ready
        if avoid:
            ready = {role: [w for w in workers if w.member.id not in avoid] for role, workers in ready.items()}
        if weights:
            ready = {role: [w for w in workers if w.member.weights == weights] for role, workers in ready.items()}
        return Snapshot(ready, self._pools, self.index, self._limits, self._mixed, weights or self._weights)

    @contextmanager
    def booked(self, worker: WorkerState, **amounts: int) -> Iterator[None]:
        """Adds `amounts`, the fields of `m.Burden`, to the worker's load during the block.

        The work is also added to the worker's `recent`, where it fades only gradually.
        """
        burden, speeds = m.Burden(**amounts), worker.speeds
        worker.add(burden)
        worker.recent += (burden.tokens + burden.jobs) * speeds.token + burden.embeddings * speeds.embedding
        self._ours[worker.member.id] += 1
        self._bookings += bool(burden.tokens or burden.jobs or burden.embeddings)
        if self._bookings >= _HALF_LIFE_JOBS * len(self.workers):
            self._bookings = 0
            for other in self.workers.values():
                other.recent /= 2
        try:
            yield
        finally:
            worker.add(burden, -1)
            self._ours[worker.member.id] -= 1
            if not self._ours[worker.member.id]:
                del self._ours[worker.member.id]

    def _learn(self, worker: WorkerState, speeds: m.Speeds) -> None:
        """Stores a worker's reported speeds. For work that a worker has not measured, it takes a peer's speed.

        A gang's ranks all get the speeds of its rank 0. It alone times its steps; see `Meter.join_gang`.
        """
        if worker.gang and worker.member.rank:
            return
        known = self._peers_speeds
        taken = speeds.taking(speeds.guessed, known)
        for rank in worker.gang.ranks if worker.gang else (worker,):
            rank.speeds = taken
        news = [part for part in SHARED_TERMS if part not in speeds.guessed and _differ(speeds, known, part)]
        if news:
            self._peers_speeds = known.taking(news, speeds)
            for other in self.workers.values():
                if other.speeds.guessed:
                    other.speeds = other.speeds.taking(other.speeds.guessed, self._peers_speeds)

    async def follow(self, peers: Peers, address: m.Address) -> None:
        """Applies the reports of one worker or pool for ever, and dials again if the link breaks.

        Cancel it as soon as `update` has dropped the address, since its bit in the index then goes to another holder.
        """
        holder, disk = self.holders[address], self._disks.get(address)
        worker = next((w for w in self.workers.values() if w.holder == holder), None)
        others, speeds = m.Burden(), None  # the last reported values; `others` is the load from other proxies

        def take(report: m.Report) -> None:
            nonlocal others, speeds
            if worker:
                if report.speeds != speeds:
                    self._learn(worker, speeds := report.speeds)
                worker.add(others, -1)
                worker.add(others := report.others)
                worker.cache_used = report.cache_used

        following = self._follow_cache(peers, address, m.Follow(), holder, take)
        if disk:
            await asyncio.gather(following, self._follow_cache(peers, address, m.FollowDisk(), disk.holder, disk.take))
        else:
            await following

    async def _follow_cache(
        self, peers: Peers, address: m.Address, call: m.Message, holder: int, take: Callable[[m.Report], None]
    ) -> None:
        while True:
            with suppress(CallError), await peers.open(address, call) as reports:
                while True:
                    report = expect(m.Report, await reports.next(timeout=None))
                    self.index.update(holder, report.held, report.gone)
                    take(report)
            self.index.clear(holder)
            while self.index.sweep(holder):
                await asyncio.sleep(0)
            await asyncio.sleep(_RETRY_S)


def _differ(one: m.Speeds, other: m.Speeds, part: Part) -> bool:
    """Whether two step-time models predict different times for this kind of work.

    They are compared at a small load and a large load, since some terms matter only when the load is large.
    """
    match part:
        case "streams":
            pairs = [(one.step_seconds(*load), other.step_seconds(*load)) for load in ((1, 0), _BUSY_LOAD)]
        case "prompts":
            pairs = [(one.prompt_seconds(tokens), other.prompt_seconds(tokens)) for tokens in (1, _LONG_PROMPT_TOKENS)]
        case "media":
            pairs = [(one.embedding, other.embedding)]
        case "link":
            pairs = [(one.link, other.link)]
    return not all(isclose(*pair, rel_tol=_SPEED_TOLERANCE) for pair in pairs)
