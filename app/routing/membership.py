"""A proxy's link to the fleet, and its copy of the fleet's members. If the fleet dies, the last copy stays in force."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress

from ray_epd.actors.fleet.charges import Charges
from ray_epd.app.routing.load import FleetView
from ray_epd.configs.schema import Role
from ray_epd.connectors import messages as m
from ray_epd.connectors.rpc.background import Background
from ray_epd.connectors.rpc.wire import ASK_TIMEOUT_S, CallError, Handler, Link, LinkError, Peers, dial, expect

logger = logging.getLogger(__name__)


class Membership:
    def __init__(self) -> None:
        self.members = m.Members()
        self.peers = Peers()
        self.view = FleetView()
        self.charges = Charges()
        self._errands = Background()
        self._following: dict[m.Address, asyncio.Task[None]] = {}
        self.fleet: Link | None = None
        self._changed = asyncio.Event()

    async def follow(self, find_fleet: Callable[[], m.Address | None], handler: Handler | None = None) -> None:
        """Keeps the copy current for ever, also across restarts of the fleet. `handler` takes the fleet's calls."""
        while True:
            with suppress(CallError):
                if address := await asyncio.to_thread(find_fleet):
                    self.fleet = await dial(address, handler)
                    self._errands.start(self._follow_charges(self.fleet))
                    with self.fleet.open(m.Watch()) as watch:
                        while True:
                            self.update(expect(m.Members, await watch.next(timeout=None)))
            await asyncio.sleep(0.25)

    async def _follow_charges(self, fleet: Link) -> None:
        with suppress(CallError):
            await fleet.call(self.charges.copy())  # a fleet that has restarted has forgotten them
            with fleet.open(m.FollowCharges()) as news:
                await news.drain(lambda charged: self.charges.update(expect(m.Charged, charged)))

    def spread(self, news: m.Charged) -> None:
        """Records charges or acquittals in this proxy at once, and has the fleet tell the others."""
        self.charges.update(news)
        if self.fleet:
            self.fleet.open(news)  # the call ends by itself; it is sent now, before a trial's turn is given up

    def update(self, members: m.Members) -> None:
        """Drops the links to those who have left, follows the newcomers' reports, and wakes `changed`."""
        gone = _addresses(self.members) - _addresses(members)
        self.members = members
        for address in gone:
            self.peers.drop(address)
        self.view.update(members)
        for address in self._following.keys() - self.view.holders.keys():
            self._following.pop(address).cancel()
        for address in self.view.holders.keys() - self._following.keys():
            self._following[address] = asyncio.create_task(self.view.follow(self.peers, address))
        self._changed.set()
        self._changed = asyncio.Event()

    async def changed(self) -> None:
        """Returns after the next update."""
        await self._changed.wait()

    async def tell_fleet(self, message: m.Message) -> m.Message | None:
        """The fleet's reply. Raises a CallError if there is none."""
        if self.fleet is None:
            raise LinkError("the fleet has not started")
        return await self.fleet.call(message)

    async def ask_fleet(self, message: m.Message) -> m.Message | None:
        """The fleet's reply, or None if none comes soon. The wait allows for the fleet asking other proxies first."""
        with suppress(CallError):
            return await self.fleet.call(message, 2 * ASK_TIMEOUT_S) if self.fleet else None
        return None

    async def answers(self, address: m.Address | None) -> bool:
        """Whether the worker or connector at this address is alive."""
        with suppress(CallError):
            return address is not None and await self.peers.call(address, m.GetStatus()) is not None
        return False

    def ready(self, role: Role) -> list[m.Member]:
        return [worker for worker in self.members.workers if worker.role == role and worker.state == "ready"]

    def pool_of(self, worker: m.Member) -> m.Address | None:
        """The address of the connector on the worker's node."""
        return next((c.address for c in self.members.connectors if c.node == worker.node), None)


def _addresses(members: m.Members) -> set[m.Address]:
    return {w.address for w in members.workers if w.address} | {c.address for c in members.connectors}
