"""Serves one node's pool: shared memory for local workers, copies between nodes, and claims on who encodes what."""

import asyncio
import ctypes
import logging
import mmap
import os
from collections import Counter, OrderedDict
from collections.abc import Awaitable
from contextlib import ExitStack
from weakref import WeakValueDictionary, finalize

import numpy as np

from ray_epd.connectors import messages as m
from ray_epd.connectors.background import Background
from ray_epd.connectors.copies import Copies, TransferError
from ray_epd.connectors.mooncake import Mooncake
from ray_epd.connectors.pool import Entry, Pool
from ray_epd.connectors.wire import Caller, CallError, Peers, expect, until_closed

logger = logging.getLogger(__name__)

_WRITER_GONE_S = 30.0  # by then, a rank whose worker has died is dead too
_ANNOUNCEMENTS_KEPT = 65_536


class PoolServer:
    """The memory is a memfd: it has no name in /dev/shm, and the kernel frees it however its users die."""

    def __init__(self, capacity: int, mooncake: Mooncake | None) -> None:
        self._pool = Pool(capacity)
        fd = os.memfd_create("ray-epd-pool")
        finalize(self, os.close, fd)
        os.ftruncate(fd, capacity)
        self._path = f"/proc/{os.getpid()}/fd/{fd}"
        self._memory = mmap.mmap(fd, capacity)
        self._base = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
        self._mooncake = mooncake
        if mooncake:
            mooncake.register({self._base: capacity})
        self._peers = Peers()
        self._resting = Background()
        self._tickets: dict[str, tuple[str, Entry, ExitStack]] = {}
        self._claims: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._fetches: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._credit: Counter[str] = Counter()
        self._spilled = 0
        self._announced: OrderedDict[str, m.Address] = OrderedDict()

    async def handle(self, message: m.Message, caller: Caller) -> m.Message | None:
        match message:
            case m.Lease(key=key, source=source):
                with ExitStack() as held:
                    if entry := self._lease(held, key) or (source and await self._fetch(held, key, source)):
                        caller.reply(self._extent(entry))
                        await until_closed()
            case m.Reserve():
                await self._reserve(message, caller)
            case m.Commit(ticket=ticket) if ticket in self._tickets:
                key, entry, held = self._tickets.pop(ticket)
                held.enter_context(self._pool.lease(self._pool.publish(key, entry)))
            case m.Credit():
                await self._grant(message, caller)
            case m.Read(key=key):
                if entry := self._pool.find(key):
                    return m.Blob(self._memory[entry.offset : entry.offset + entry.shape.nbytes])
            case m.Claim(key=key):
                async with self._claims.setdefault(key, asyncio.Lock()):
                    caller.reply(m.Claimed(self._announced.get(key)))
                    await until_closed()
            case m.Announce(key=key, pool=pool):
                self._announced[key] = pool
                self._announced.move_to_end(key)
                if len(self._announced) > _ANNOUNCEMENTS_KEPT:
                    self._announced.popitem(last=False)
            case m.GetStatus():
                return m.PoolStatus(
                    self._pool.memory.used, self._pool.memory.capacity, self._pool.leases, self._spilled
                )
        return None

    def _lease(self, held: ExitStack, key: str) -> Entry | None:
        entry = self._pool.find(key)
        return entry and held.enter_context(self._pool.lease(entry))

    def _extent(self, entry: Entry) -> m.Extent:
        endpoint = self._mooncake.endpoint if self._mooncake else None
        return m.Extent(self._path, entry.offset, entry.shape, endpoint, self._base + entry.offset)

    async def _reserve(self, message: m.Reserve, caller: Caller) -> None:
        if entry := self._pool.allocate(message.shape):
            with ExitStack() as held:
                held.enter_context(self._pool.lease(entry))
                self._tickets[message.ticket] = (message.key, entry, held)
                try:
                    caller.reply(self._extent(entry))
                    await until_closed()
                finally:
                    if self._tickets.pop(message.ticket, None) and caller.link.closed.is_set():
                        self._rest(entry, asyncio.sleep(_WRITER_GONE_S))

    async def _grant(self, credit: m.Credit, caller: Caller) -> None:
        if self._credit[credit.buffer] + credit.nbytes <= credit.capacity:
            granted = Counter({credit.buffer: credit.nbytes})
            self._credit += granted
            try:
                caller.reply(credit)
                await until_closed()
            finally:
                self._credit -= granted
        if entry := self._pool.allocate(m.Shape("uint8", (credit.nbytes,), credit.nbytes)):
            with self._pool.lease(entry):
                self._spilled += credit.nbytes
                caller.reply(self._extent(entry))
                await until_closed()

    async def _fetch(self, held: ExitStack, key: str, source: m.Address) -> Entry | None:
        async with self._fetches.setdefault(key, asyncio.Lock()):
            if entry := self._lease(held, key):
                return entry
            try:
                return await self._copy(held, key, source)
            except (CallError, TransferError) as error:
                logger.warning("Could not fetch an embedding from %s: %s", source, error)
                return None

    async def _copy(self, held: ExitStack, key: str, source: m.Address) -> Entry | None:
        link = await self._peers.link(source)
        with link.open(m.Lease(key)) as lease:
            remote = expect(m.Extent, await lease.next())
            if (entry := self._pool.allocate(remote.shape)) is None:
                return None
            held.enter_context(self._pool.lease(entry))
            nbytes = remote.shape.nbytes
            if self._mooncake and remote.endpoint:
                copy = Copies(*(np.array([n]) for n in (remote.address, self._base + entry.offset, nbytes)))
                try:
                    await self._mooncake.read(remote.endpoint, copy)
                except BaseException:
                    self._rest(entry, self._mooncake.settled())
                    raise
                await link.call(m.GetStatus())  # the link is still up, so the lease was held throughout
            else:
                self._memory[entry.offset : entry.offset + nbytes] = expect(m.Blob, await link.call(m.Read(key))).data
        return held.enter_context(self._pool.lease(self._pool.publish(key, entry)))

    def _rest(self, entry: Entry, until: Awaitable[None]) -> None:
        """Keeps bytes out of use while a writer that was given up on may still touch them."""

        async def wait() -> None:
            with held:
                await until

        held = ExitStack()
        held.enter_context(self._pool.lease(entry))
        self._resting.start(wait())
