"""A proxy's link to the control plane (the *fleet*), and its copy of the list of workers and connectors.

If the control plane dies, the proxy goes on with the last copy.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress

from msgspec.structs import replace

from ray_epd.actors.fleet.crash_records import CrashRecords
from ray_epd.app.proxy.routing.load import FleetView
from ray_epd.app.proxy.routing.traffic import TrafficMeter
from ray_epd.app.proxy.routing.unproven import AttemptTallies
from ray_epd.configs import digests
from ray_epd.configs.schema import Config, Role
from ray_epd.connectors import messages as m
from ray_epd.connectors.rpc.background import Background
from ray_epd.connectors.rpc.broadcast import Broadcast
from ray_epd.connectors.rpc.wire import ASK_TIMEOUT_S, CallError, Handler, Link, LinkError, Peers, dial, expect

logger = logging.getLogger(__name__)


class Membership:
    def __init__(self, config: Config | None = None) -> None:
        """`config` is this proxy's own. During a rollout, workers with another config may be unusable to it."""
        self.base = digests.base(config) if config else ""
        self.model = digests.model(config) if config else ""
        self.embeddings = digests.embeddings(config) if config else ""
        self.members = m.Members()
        self.own_problem: Callable[[], str | None] = lambda: None  # why this proxy cannot serve
        self._subscribers: list[Callable[[m.Members], None]] = []
        self.peers = Peers()
        self.view = FleetView()
        self.crash_records = CrashRecords()
        self.traffic, self.tallies = TrafficMeter(), AttemptTallies()
        self._background = Background()
        self._following: dict[m.Address, asyncio.Task[None]] = {}
        self.fleet: Link | None = None
        self._changed = Broadcast()

    async def follow(
        self, find_fleet: Callable[[], Awaitable[m.Address | None]], handler: Handler | None = None
    ) -> None:
        """Keeps the copy current for ever, also across restarts of the fleet. `handler` takes the fleet's calls."""
        while True:
            with suppress(CallError):
                if address := await find_fleet():
                    self.fleet = await dial(address, handler)
                    self._background.start(self._follow_crash_records(self.fleet))
                    with self.fleet.open(m.Watch()) as watch:
                        while True:
                            self.update(expect(m.Members, await watch.next(timeout=None)))
            await asyncio.sleep(0.25)

    async def _follow_crash_records(self, fleet: Link) -> None:
        with suppress(CallError):
            await fleet.call(self.crash_records.copy())  # a fleet that has restarted has forgotten them
            with fleet.open(m.FollowCrashRecords()) as news:
                await news.drain(lambda recorded: self.crash_records.update(expect(m.CrashesRecorded, recorded)))

    def spread(self, news: m.CrashesRecorded) -> None:
        """Applies new or cleared crash records in this proxy at once, and has the control plane tell the others."""
        self.crash_records.update(news)
        if self.fleet:
            # No reply is needed. Sending it now puts it ahead of the release of the quarantine lock, so that the next
            # copy of a suspected request already sees the new records.
            self.fleet.open(news)

    def update(self, members: m.Members) -> None:
        """Applies a new member list, and wakes the callers of `changed`.

        It disconnects from the workers and connectors that have left, and subscribes to the reports of new ones.
        """
        staying = _addresses(members)
        gone = [address for address in _addresses(self.members) if address not in staying]
        self.members = members
        for address in gone:
            self.peers.drop(address)
        self.view.update(replace(members, workers=self.usable))
        for address in [known for known in self._following if known not in self.view.holders]:
            self._following.pop(address).cancel()
        for address in [new for new in self.view.holders if new not in self._following]:
            self._following[address] = asyncio.create_task(self.view.follow(self.peers, address))
        for subscriber in self._subscribers:
            subscriber(members)
        self._changed.notify()

    def subscribe(self, subscriber: Callable[[m.Members], None]) -> None:
        """Calls `subscriber` with the members, now and at each update."""
        self._subscribers.append(subscriber)
        subscriber(self.members)

    async def changed(self) -> None:
        """Returns after the next update."""
        await self._changed.wait()

    async def tell_fleet(self, message: m.Message) -> m.Message | None:
        """Sends a message to the control plane, and returns the reply. Raises a CallError if there is none."""
        if self.fleet is None:
            raise LinkError("the fleet has not started")
        return await self.fleet.call(message)

    async def ask_fleet(self, message: m.Message) -> m.Message | None:
        """Like `tell_fleet`, but returns None on failure.

        The timeout is twice the usual one, since the control plane may have to ask the other proxies before it replies.
        """
        with suppress(CallError):
            return await self.fleet.call(message, 2 * ASK_TIMEOUT_S) if self.fleet else None
        return None

    async def answers(self, address: m.Address | None) -> bool:
        """Whether the worker or connector at this address is alive."""
        with suppress(CallError):
            return address is not None and await self.peers.call(address, m.GetStatus()) is not None
        return False

    @property
    def usable(self) -> tuple[m.Member, ...]:
        """The workers of this proxy's model, in any state."""
        return tuple(w for w in self.members.workers if w.model == self.model and w.embeddings in ("", self.embeddings))

    @property
    def can_serve(self) -> bool:
        """Whether a request would be answered now. A prefill worker is enough, since it can also decode."""
        return self.members.started and bool(self.ready("decode") or self.ready("prefill")) and not self.own_problem()

    @property
    def is_orphaned(self) -> bool:
        """Whether the fleet has gone over to another model, so that no worker will come for this proxy."""
        return bool(self.members.models) and self.model not in self.members.models

    def has_lost(self, weights: str) -> bool:
        """Whether no worker with these weights can generate, and no such worker will come."""
        generators = (*self.ready("decode"), *self.ready("prefill"))
        to_come = self.members.weights, *self.members.leaving_weights
        return weights not in ("", *to_come, *(worker.weights for worker in generators))

    def ready(self, role: Role) -> list[m.Member]:
        return [worker for worker in self.usable if worker.role == role and worker.state == "ready"]

    def pool_of(self, worker: m.Member) -> m.Address | None:
        """The address of the connector on the worker's node."""
        return next((c.address for c in self.members.connectors if c.node == worker.node), None)


def _addresses(members: m.Members) -> dict[m.Address, None]:
    """Returns all members' addresses as an ordered set, so that simulated runs are reproducible."""
    return dict.fromkeys([w.address for w in members.workers if w.address] + [c.address for c in members.connectors])
