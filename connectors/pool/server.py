"""Serves one node's pool: shared memory for local workers, copies between nodes, and locks on encoding an item.

Callers read and write the memory themselves, at the extents that they are given. An extent is safe to use only while
the call that returned it is open. `messages/pool.py` describes each call.
"""

import asyncio
import ctypes
import logging
import mmap
import os
from collections import Counter, OrderedDict
from collections.abc import Awaitable, Callable, Iterable
from contextlib import ExitStack, aclosing
from weakref import WeakValueDictionary, finalize
from zlib import crc32

import numpy as np

from ray_epd.connectors import messages as m
from ray_epd.connectors.layout.copies import Copies, TransferError
from ray_epd.connectors.pool.disk.reader import LONGEST_WAIT_S
from ray_epd.connectors.pool.disk.storage import Storage
from ray_epd.connectors.pool.disk.tier import DiskTier
from ray_epd.connectors.pool.pool import Entry, Pool
from ray_epd.connectors.rpc.background import Background
from ray_epd.connectors.rpc.wire import (
    CALL_TIMEOUT_S,
    Caller,
    CallError,
    Peers,
    UnknownMessageError,
    expect,
    until_closed,
)
from ray_epd.connectors.transports.mooncake import Mooncake

logger = logging.getLogger(__name__)

_WRITER_GONE_S = 30.0  # how long a rank may outlive its worker, and so may still write to the pool
_ANNOUNCEMENTS_KEPT = 65_536


class PoolServer:
    """Owns the pool's memory, and answers calls about it.

    The memory is a memfd: it has no name in /dev/shm, and the kernel frees it however its users die.
    """

    def __init__(self, capacity: int, mooncake: Mooncake | None) -> None:
        fd = os.memfd_create("ray-epd-pool")
        finalize(self, os.close, fd)
        os.ftruncate(fd, capacity)
        self._path = f"/proc/{os.getpid()}/fd/{fd}"
        self._memory = mmap.mmap(fd, capacity)
        self._pool = Pool(capacity, self._memory.move)
        self._base = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
        self._mooncake = mooncake
        if mooncake:
            mooncake.register({self._base: capacity})
        self._peers = Peers()
        self._late_leases = Background()
        self._tickets: dict[str, tuple[ExitStack, dict[str, Entry]]] = {}  # reservations that await their Commit
        self._claims: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._fetches: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._credit: Counter[str] = Counter()  # bytes now granted, by the name of a rank's buffer
        self._spilled = 0  # total bytes of prefetched KV that went to the pool because a rank's buffer was full
        self._announced: OrderedDict[str, m.Address] = OrderedDict()  # the pool that last had each embedding
        self._disk: DiskTier | None = None

    def add_disk(self, storage: Callable[[memoryview], Storage], size: int) -> None:
        """Puts a disk cache under the pool, before the first call. `storage` is given the pool's memory."""
        self._disk = DiskTier(self._pool, storage(memoryview(self._memory)), size)
        self._writing_behind = asyncio.create_task(self._disk.run())

    async def handle(self, message: m.Message, caller: Caller) -> m.Message | None:
        """Answers one call. A case that awaits `until_closed` holds what it has taken until the call ends."""
        match message:
            case m.Lease():
                with ExitStack() as held:
                    caller.reply(await self._lease(held, message))
                    await until_closed()
            case m.Reserve():
                await self._reserve(message, caller)
            case m.Commit():
                self._commit(message)
            case m.FollowDisk() if (disk := self._disk) is not None:
                async with aclosing(disk.feed.changes()) as changes:
                    async for came, gone in changes:
                        caller.reply(m.Report(held=came, gone=gone, disk=disk.speed()))
            case m.Follow():
                async with aclosing(self._pool.feed.changes()) as changes:
                    async for came, gone in changes:
                        caller.reply(m.Report(held=came, gone=gone))
            case m.Credit():
                await self._grant(message, caller)
            case m.Read(key=key):
                if entry := self._pool.find(key):
                    return m.Blob(self._bytes_of(entry))
            case m.GetChecksums(keys=keys):
                found = {key: entry for key in keys if (entry := self._pool.find(key))}
                return m.Checksums({key: crc32(self._bytes_of(entry)) for key, entry in found.items()})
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
                    bytes_used=self._pool.memory.used,
                    bytes_total=self._pool.memory.capacity,
                    leases=self._pool.leases,
                    kv_bytes_spilled=self._spilled,
                    disk=None if self._disk is None else self._disk.status(),
                )
            case _:
                raise UnknownMessageError(message)
        return None

    def _bytes_of(self, entry: Entry) -> bytes:
        return self._memory[entry.offset : entry.offset + entry.shape.nbytes]

    def _commit(self, commit: m.Commit) -> None:
        if commit.ticket in self._tickets:
            held, room = self._tickets.pop(commit.ticket)
            self._publish(held, room)
            for key in commit.supersedes:
                if self._disk is not None:
                    self._disk.withdraw(key)
                self._pool.evict(key)

    def _publish(self, held: ExitStack, room: dict[str, Entry]) -> dict[str, Entry]:
        """Publishes the reserved entries, which must be written by now.

        Returns the entry that each key now has, leased to `held`. That is an older entry if the key was already taken.
        """
        published = {}
        for key, written in room.items():
            entry = self._pool.publish(key, written)
            published[key] = held.enter_context(self._pool.lease(entry))
        return published

    def _extents(self, entries: dict[str, Entry]) -> dict[str, m.Extent]:
        return {key: self._extent(entry) for key, entry in entries.items()}

    def _extent(self, entry: Entry) -> m.Extent:
        endpoint = self._mooncake.endpoint if self._mooncake else None
        return m.Extent(
            path=self._path,
            offset=entry.offset,
            shape=entry.shape,
            endpoint=endpoint,
            address=self._base + entry.offset,
        )

    async def _reserve(self, message: m.Reserve, caller: Caller) -> None:
        """Reserves room for as long as the call is open. When the call ends, room that was not committed is freed.

        By closing the call, a caller confirms that its ranks have stopped writing. If the connection broke instead,
        they may still be writing, so the room is not reused for another `_WRITER_GONE_S`.
        """
        with ExitStack() as held:
            room = self._pool.reserve(held, message.shapes, message.user, optional=message.optional)
            self._tickets[message.ticket] = (held, room)
            try:
                caller.reply(m.Extents(self._extents(room)))
                await until_closed()
            finally:
                uncommitted = self._tickets.pop(message.ticket, None) is not None
                if uncommitted and caller.link.closed.is_set():
                    self._keep_leased(room.values(), asyncio.sleep(_WRITER_GONE_S))

    async def _grant(self, credit: m.Credit, caller: Caller) -> None:
        """Holds room for KV that a rank prefetches: in the rank's own buffer if it fits there, or else in the pool.

        With no room in either, it returns without a reply.
        """
        if self._credit[credit.buffer] + credit.nbytes <= credit.capacity:
            granted = Counter({credit.buffer: credit.nbytes})
            self._credit += granted
            try:
                caller.reply(m.Granted())
                await until_closed()  # ends only by cancellation, so the pool's room below is not taken as well
            finally:
                self._credit -= granted
        if entry := self._pool.allocate(m.Shape(dtype="uint8", dims=(credit.nbytes,), nbytes=credit.nbytes)):
            with self._pool.lease(entry):
                self._spilled += credit.nbytes
                caller.reply(self._extent(entry))
                await until_closed()

    async def _lease(self, held: ExitStack, lease: m.Lease) -> m.Extents:
        """Leases the entries to `held`. Those that the pool lacks come from its disk, and then from `lease.source`.

        Fetches that start with the same key run one at a time, so that the later one finds what the earlier has copied.
        A failed copy is logged, not raised.
        """
        entries, fetched = self._pool.borrow(held, lease.keys, lease.user), m.Gathered()
        disk = self._disk if lease.reads_disk else None

        def missing() -> tuple[str, ...]:
            return tuple(key for key in lease.keys if key not in entries)

        if (keys := missing()) and (lease.source or (disk is not None and any(map(disk.keeps, keys)))):
            async with self._fetches.setdefault(keys[0], asyncio.Lock()):
                entries |= self._pool.borrow(held, keys, lease.user)
                if disk is not None:
                    read, fetched = await disk.read(held, missing(), lease.user)
                    entries |= read
                try:
                    if lease.source and (keys := missing()):
                        rest = m.Lease(keys, lease.user, reads_disk=lease.reads_disk)
                        copied, from_peer = await self._copy_from_peer(held, rest, lease.source)
                        entries, fetched = entries | copied, fetched.plus(from_peer)
                except (CallError, TransferError) as error:
                    logger.warning("Could not fetch from the pool at %s: %s", lease.source, error)
        return m.Extents(self._extents(entries), fetched)

    async def _copy_from_peer(
        self, held: ExitStack, wanted: m.Lease, source: m.Address
    ) -> tuple[dict[str, Entry], m.Gathered]:
        """Leases the entries at `source`, copies those that get room here, and publishes them once all have arrived."""
        link, user = await self._peers.link(source), wanted.user
        with link.open(wanted) as lease:
            leased = expect(m.Extents, await lease.next(CALL_TIMEOUT_S + LONGEST_WAIT_S * wanted.reads_disk))
            remote = leased.found
            room = self._pool.reserve(held, {key: extent.shape for key, extent in remote.items()}, user, optional=False)
            endpoint = next((remote[key].endpoint for key in room), None)
            if self._mooncake and endpoint:
                pieces = [(remote[key].address, self._base + e.offset, e.shape.nbytes) for key, e in room.items()]
                copies = Copies(*np.array(pieces).T).merged()
                try:
                    await self._mooncake.read(endpoint, copies)
                except BaseException:  # a read that failed or was cancelled may go on writing
                    self._keep_leased(room.values(), self._mooncake.settled(copies))
                    raise
                await link.call(m.GetStatus())  # the link is still up, so the lease was held throughout
            else:
                for key, entry in room.items():
                    data = expect(m.Blob, await link.call(m.Read(key))).data
                    self._memory[entry.offset : entry.offset + len(data)] = data
        nbytes = sum(entry.shape.nbytes for entry in room.values())
        return self._publish(held, room), leased.fetched._replace(remote_bytes=nbytes)

    def _keep_leased(self, entries: Iterable[Entry], until: Awaitable[None]) -> None:
        """Keeps the entries leased until `until` ends, so that an abandoned writer cannot corrupt reused memory."""

        async def wait() -> None:
            with held:
                await until

        held = ExitStack()
        for entry in entries:
            held.enter_context(self._pool.lease(entry))
        self._late_leases.start(wait())
