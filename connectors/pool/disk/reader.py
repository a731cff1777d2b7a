"""Reads entries from the disk into the pool, and measures how fast that goes."""

import asyncio
import errno
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from typing import NamedTuple

from ray_epd.connectors.byte_rate import ByteRate
from ray_epd.connectors.messages.pool import NO_ROOM, Gathered
from ray_epd.connectors.pool.disk.index import DiskEntry, DiskIndex, runs
from ray_epd.connectors.pool.disk.storage import READS_AT_ONCE, Storage
from ray_epd.connectors.pool.pool import Entry, Pool
from ray_epd.connectors.rpc.background import Background
from ray_epd.connectors.rpc.broadcast import Broadcast

LONGEST_WAIT_S = 20.0
_SHORTEST_WAIT_S = 2.0
_ASSUMED_BYTE_S = 0.5e-9  # optimistic, since routing would avoid the very read that measures a disk thought to be slow
_STUCK_S = 5.0  # if no read has ended for so long, new ones are not tried
_RESERVED_SHARE = 0.5  # of the pool, for reads under way; further reads wait, since the disk is busy anyway
_PASSING_ERRORS = errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EAGAIN  # these say nothing of the file


class DiskRead(NamedTuple):
    entries: dict[str, Entry]
    fetched: Gathered = Gathered()


class DiskReader:
    def __init__(self, pool: Pool, index: DiskIndex, storage: Storage, on_change: Callable[[], None]) -> None:
        """`on_change` is called when the speed or the backlog has changed."""
        self._pool, self._index, self._storage, self._on_change = pool, index, storage, on_change
        self.rate = ByteRate(_ASSUMED_BYTE_S)
        self.backlog_bytes = self.bytes_read = self.damaged = self.late = 0
        self._turns, self._background = asyncio.Semaphore(READS_AT_ONCE), Background()
        self._clock = asyncio.get_running_loop().time
        self._in_flight = self._reserved_bytes = 0
        self._first_in_line, self._room_freed = asyncio.Lock(), Broadcast()
        self._progress_at = 0.0  # when a read last ended, or began on an idle disk
        self._unmeasured_s, self._unmeasured_bytes = 0.0, 0

    @property
    def is_stuck(self) -> bool:
        return self._in_flight > 0 and self._clock() > self._progress_at + _STUCK_S

    async def read(self, held: ExitStack, keys: Iterable[str], user: str) -> DiskRead:
        """Returns those entries that the disk has and that arrive in time, published and leased until `held` closes.

        It waits for about twice as long as computing them would take, or as the read should.
        """
        if not (stored := [*filter(None, map(self._index.entries.get, keys))]):
            return DiskRead({})
        if self.is_stuck:
            self.late += 1
            return DiskRead({}, Gathered(error="the disk does not answer"))
        nbytes, compute_s = sum(e.nbytes for e in stored), sum(e.nbytes * e.worth for e in stored)
        self._add_to_backlog(nbytes)
        wait_s = min(_SHORTEST_WAIT_S + 2 * max(compute_s, self.backlog_bytes * self.rate.value), LONGEST_WAIT_S)
        began = self._clock()
        try:
            async with asyncio.timeout(wait_s):
                error = await self._read_all(held, stored, nbytes, user)
        except TimeoutError:
            self.late += 1
            self.rate.add(wait_s, self.backlog_bytes)
            error = f"a read from the disk took over {wait_s:.0f} s"
        finally:
            self._add_to_backlog(-nbytes)
        found = self._pool.borrow(held, [entry.key for entry in stored], user)
        return DiskRead(found, Gathered(0, sum(e.shape.nbytes for e in found.values()), self._clock() - began, error))

    async def _read_all(self, held: ExitStack, stored: Sequence[DiskEntry], nbytes: int, user: str) -> str | None:
        async with self._first_in_line:
            while self._reserved_bytes and self._reserved_bytes + nbytes > _RESERVED_SHARE * self._pool.memory.capacity:
                await self._room_freed.wait()
        room = self._pool.reserve(held, {entry.key: entry.shape for entry in stored}, user, optional=False)
        wanted = (entry for entry in stored if entry.key in room)
        self._reserved_bytes += nbytes
        try:
            errors = await asyncio.gather(*(self._read_in_turn(run, room) for run in runs(wanted)))
        finally:
            self._reserved_bytes -= nbytes
            self._room_freed.notify()
        return next(filter(None, errors), NO_ROOM if len(room) < len(stored) else None)

    async def _read_in_turn(self, run: Sequence[DiskEntry], room: dict[str, Entry]) -> str | None:
        """A read that has begun cannot be stopped, so it keeps its own leases on the memory that it writes."""
        await self._turns.acquire()
        leases = ExitStack()
        leases.callback(self._turns.release)
        targets = [leases.enter_context(self._pool.lease(room[entry.key])) for entry in run]
        reading: asyncio.Task[str | None] = self._background.start(self._read(run, targets, leases))
        return await asyncio.shield(reading)

    async def _read(self, run: Sequence[DiskEntry], targets: Sequence[Entry], leases: ExitStack) -> str | None:
        self._progress_at = self._progress_at if self._in_flight else self._clock()
        self._in_flight += 1
        is_passing = False
        with leases:
            try:
                intact, cause = await self._storage.read(run, [e.offset for e in targets]), "a checksum does not match"
            except OSError as error:
                intact, cause = [False] * len(run), error.strerror or str(error)
                is_passing = error.errno in _PASSING_ERRORS
            self._in_flight -= 1
            self._measure(sum(entry.nbytes for entry, is_intact in zip(run, intact, strict=True) if is_intact))
            damaged = 0
            for entry, target, is_intact in zip(run, targets, intact, strict=True):
                if is_intact:
                    self._pool.publish(entry.key, target)
                elif not is_passing:
                    damaged += self._index.discard(entry)  # it is not listed if its file was evicted meanwhile
        self.damaged += damaged
        if is_passing:
            return f"a read from the disk failed: {cause}"
        return f"a file on the disk is damaged: {cause}" if damaged else None

    def _measure(self, nbytes: int) -> None:
        """Reads overlap, so this counts the time in which any was in flight, and takes many reads as one sample."""
        self.bytes_read += nbytes
        self._unmeasured_bytes += nbytes
        self._unmeasured_s += (now := self._clock()) - self._progress_at
        self._progress_at = now
        if not self._in_flight or self._unmeasured_s > 1:
            self.rate.add(self._unmeasured_s, self._unmeasured_bytes)
            self._unmeasured_s, self._unmeasured_bytes = 0.0, 0

    def _add_to_backlog(self, nbytes: int) -> None:
        self.backlog_bytes += nbytes
        self._on_change()
