"""The disk cache of one pool: it decides what is written, keeps within its size, and outlasts a disk's failures.

While the disk has room, it takes every entry. Once it is full, each write evicts something and wears the disk. It then
takes only an entry that has been used twice, or that continues a prefix which has, as a conversation's next turn does.
"""

import asyncio
import errno
import logging
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from math import inf
from typing import NoReturn

from ray_epd.connectors import messages as m
from ray_epd.connectors.layout.prefix_keys import brief
from ray_epd.connectors.pool.disk.index import DiskIndex, footprint
from ray_epd.connectors.pool.disk.reader import DiskRead, DiskReader
from ray_epd.connectors.pool.disk.storage import WRITES_AT_ONCE, Storage
from ray_epd.connectors.pool.disk.write_queue import WriteQueue
from ray_epd.connectors.pool.feed import Feed
from ray_epd.connectors.pool.pool import Entry, Pool

logger = logging.getLogger(__name__)

_FILE_BYTES = 64 << 20
_FEWEST_FILES = 16  # on a small disk the files are smaller, so that evicting one loses little
_GATHER_S = 1.0  # the longest that an entry waits for others to fill its file
_STALL_S = 10.0  # while a write takes longer than this, the disk takes nothing more
_RETRY_S = 10.0
_RELISTING_IS_RARER = 6  # a disk that opened and then failed is tried less often, since opening lists all its entries
_TROUBLE_SHOWN_S = 60.0  # also how long a file system that was full is taken to stay so
_RECOVERY_PERIOD_S = 10.0  # of the measured speed; see `ByteRate.recover`
_LISTED_AT_ONCE = 4096  # entries, between two turns of the event loop


class DiskTier:
    """Implements the pool's `LowerTier`. Create it on the event loop, and keep `run` running."""

    def __init__(self, pool: Pool, storage: Storage, size: int) -> None:
        self._storage, self._size = storage, size
        self.feed = Feed()  # what the node can supply: the disk's entries, and the pool's
        self._index, self._queue = DiskIndex(self.feed), WriteQueue(pool)
        self._reader = DiskReader(pool, self._index, storage, self.feed.update)
        self._file_bytes = min(_FILE_BYTES, size // _FEWEST_FILES)
        self._clock, self._queued = asyncio.get_running_loop().time, asyncio.Event()
        self._state: m.DiskState = "starting"
        self._is_stalled = False
        self._error, self._error_until = "", -inf
        self._room, self._room_until = size, -inf  # all that the file system had room for, when it was full
        self._paused_until = -inf  # no room came free for a write, so evicting more would not help
        self._bytes_written = self._skipped = self._damaged_files = 0
        pool.below = self

    # What the pool asks and tells

    def __len__(self) -> int:
        return len(self._index.entries)

    def keeps(self, key: str) -> bool:
        return key in self._index.entries

    def touch(self, keys: Iterable[str]) -> None:
        self._index.touch(keys)

    def wants(self, *, is_reused: bool) -> bool:
        has_room = self._index.used + self._queue.nbytes + self._file_bytes <= self._limit
        is_writing = self._state == "ready" and not self._is_stalled and self._clock() >= self._paused_until
        return is_writing and (has_room or is_reused)

    def note_use(self, key: str, entry: Entry, *, is_reused: bool) -> None:
        if self.keeps(key) or key in self._queue or entry.shape.nbytes > self._size // 2:
            return
        if self.wants(is_reused=is_reused):
            is_first = not self._queue.nbytes
            self._queue.add(key, entry)
            if is_first or self._queue.nbytes >= self._file_bytes:
                self._queued.set()

    def note_arrival(self, key: str) -> None:
        self.feed.update(added=[brief(key)])

    def note_eviction(self, key: str) -> None:
        self.feed.update(removed=[brief(key)])
        if self._queue.remove(key):
            self._skipped += 1
            self._note_trouble("the disk writes more slowly than the pool fills")

    def withdraw(self, key: str) -> None:
        """Says that an entry is not worth keeping any more."""
        self._queue.remove(key)
        if stored := self._index.entries.get(key):
            self._index.discard(stored)

    # What the pool's server asks

    async def read(self, held: ExitStack, keys: Iterable[str], user: str) -> DiskRead:
        read = await self._reader.read(held, keys, user)
        if read.fetched.error:
            self._note_trouble(read.fetched.error)
        return read

    def speed(self) -> m.DiskSpeed:
        byte_s = self._reader.rate.value
        return m.DiskSpeed(byte_s, inf if self._reader.is_stuck else self._reader.backlog_bytes * byte_s)

    def status(self) -> m.DiskStatus:
        reader = self._reader
        return m.DiskStatus(
            state=self._state,
            error=self._error if self._is_stalled or self._clock() < self._error_until else None,
            bytes_used=self._index.used if len(self) else 0,
            bytes_total=self._size,
            entries=len(self),
            bytes_read=reader.bytes_read,
            bytes_written=self._bytes_written,
            read_bytes_per_s=round(1 / reader.rate.value) if reader.rate.amount else None,
            damaged=reader.damaged + self._damaged_files,
            late_reads=reader.late,
            skipped_writes=self._skipped,
        )

    async def run(self) -> NoReturn:
        """Opens the disk and writes to it. After a failure it writes nothing until the disk has opened again."""
        while True:
            try:
                await self._open()
                await self._keep_writing()
            except Exception as error:
                if not isinstance(error, OSError):
                    logger.exception("The disk cache has failed")
                retry_s = _RETRY_S * (_RELISTING_IS_RARER if self._state == "ready" else 1)
                self._state = "failed"
                self._note_trouble(f"the disk cache cannot write: {error}", inf)
                self._skipped += self._queue.clear()
                await asyncio.sleep(retry_s)

    @property
    def _limit(self) -> int:
        return self._room if self._clock() < self._room_until else self._size

    async def _open(self) -> None:
        found, listed = await self._storage.open(), 0
        await self._shrink_to(0)  # what it had before a failure may have changed
        for name, entries in found.files.items():
            self._index.add(name, entries)
            if (listed := listed + len(entries)) > _LISTED_AT_ONCE:
                listed = await asyncio.sleep(0, 0)
        await self._storage.delete(await self._shrink_to(self._size))  # `size` may have been lowered
        self._state, self._error_until = "ready", -inf
        if found.damaged:
            self._damaged_files += found.damaged
            self._note_trouble("files on the disk were damaged or missing, and their entries are lost")

    async def _shrink_to(self, nbytes: int) -> list[str]:
        return [await asyncio.sleep(0, name) for name in self._index.shrink_to(nbytes)]

    async def _keep_writing(self) -> NoReturn:
        recovers_at = 0.0
        while True:
            if not self._queue.nbytes:
                await self._wait(_RECOVERY_PERIOD_S)
            if 0 < self._queue.nbytes < self._file_bytes:
                await self._wait(_GATHER_S)
            if self._queue.nbytes:
                await self._write()
            if self._clock() >= recovers_at:
                recovers_at = self._clock() + _RECOVERY_PERIOD_S
                self._reader.rate.recover()
                self.feed.update()

    async def _wait(self, seconds: float) -> None:
        self._queued.clear()
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._queued.wait()

    async def _write(self) -> None:
        writing = asyncio.create_task(self._write_files())
        try:
            if not (await asyncio.wait([writing], timeout=_STALL_S))[0]:
                self._is_stalled = True
                self._skipped += self._queue.clear()
                self._note_trouble(f"a write to the disk has taken over {_STALL_S:g} s")
            await writing
        finally:
            self._is_stalled = False

    async def _write_files(self) -> None:
        """Deletes files to make room, and then writes a few new ones side by side."""
        with ExitStack() as held:
            files = [self._queue.take(held, self._file_bytes)]
            while len(files) < WRITES_AT_ONCE and self._queue.nbytes >= self._file_bytes:
                files.append(self._queue.take(held, self._file_bytes))
            while files and (needed := sum(footprint(entries) for entries, _ in files)) > self._size * 3 // 4:
                self._skipped += len(files.pop()[0])
            if evicted := await self._shrink_to(self._limit - needed) if files else ():
                await self._storage.delete(evicted)
            await self._storage.shrink_leftovers(self._limit - needed - self._index.used)
            names = await asyncio.gather(*(self._storage.write(*file) for file in files), return_exceptions=True)
            for (entries, _), name in zip(files, names, strict=True):
                if isinstance(name, str):
                    self._index.add(name, entries)
                    self._bytes_written += sum(entry.nbytes for entry in entries)
                else:
                    self._skipped += len(entries)
        for error in (name for name in names if isinstance(name, BaseException)):
            if not (isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)):
                raise error
            if self._clock() < self._room_until and evicted:
                self._paused_until, self._skipped = self._room_until, self._skipped + self._queue.clear()
            self._room, self._room_until = self._index.used, self._clock() + _TROUBLE_SHOWN_S
            self._note_trouble("the file system is full, so the disk cache stays below `disk_cache.size`")

    def _note_trouble(self, error: str, shown_s: float = _TROUBLE_SHOWN_S) -> None:
        if error != self._error or self._clock() >= self._error_until:
            logger.warning("Disk cache: %s", error)
        self._error, self._error_until = error, self._clock() + shown_s
