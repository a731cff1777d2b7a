"""A disk cache's files, in format 1. All I/O runs on threads.

    <disk_cache.path>/ray-epd-cache-v1.<application>.<number>/     only its owner may enter it
        lock            held by the one connector that uses the folder; another takes the next number
        index.sqlite    a row for each complete file: its name, and its `DiskEntry` entries as msgpack, with a CRC-32
        <name>.pages    the entries' bytes, one after the other

A file is synced before its row is written, and unlinked before its row is deleted. So after a kill, a file without a
row is deleted, and a row without a file is dropped. An entry's CRC-32 covers its key and shape as well as its bytes. A
file's name ends with a checksum of its random start, which tells it from files that others have put there.

A folder of the application that no connector holds is a *leftover*. It counts against `disk_cache.size`, and is emptied
only when its room is needed, since its connector may be about to start again.
"""

import asyncio
import errno
import fcntl
import os
import re
import sqlite3
import stat
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path
from secrets import token_hex
from typing import TypeVar
from urllib.parse import quote
from zlib import crc32

import msgspec

from ray_epd.connectors.pool.disk.index import DiskEntry
from ray_epd.connectors.pool.disk.storage import READS_AT_ONCE, WRITES_AT_ONCE, Listed

FORMAT = 1
_DATABASE = "index.sqlite"
# What SQLite says of a damaged or foreign database. A read-only disk fails before SQLite sees it.
_DAMAGE = sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR, sqlite3.SQLITE_READONLY
_LOCK_WAIT_S = 10.0  # for a connector that this one replaces, and that Ray is still killing
_WRITERS_NICENESS = 10  # nobody waits for a write, so engines and proxies get the cores first
_NO_TRICKS = os.O_NOFOLLOW | os.O_NONBLOCK  # a link or a pipe in a file's place must not be followed, or waited for

T = TypeVar("T")
_decode = msgspec.msgpack.Decoder(list[DiskEntry]).decode


class Folder:
    """Implements `Storage`."""

    def __init__(self, path: Path, application: str, memory: memoryview) -> None:
        self._root, self._memory = path, memory
        self._prefix = f"ray-epd-cache-v{FORMAT}.{quote(application, safe='')}."  # of its folders' names
        self._leftover_sizes: dict[Path, tuple[int, int]] = {}  # each one's time of change, and its bytes then
        self._readers = ThreadPoolExecutor(READS_AT_ONCE, "disk-read")
        self._writers = ThreadPoolExecutor(WRITES_AT_ONCE, "disk-write", os.nice, (_WRITERS_NICENESS,))
        self._held = ExitStack()  # the lock and the database
        self._one_transaction = threading.Lock()

    async def open(self) -> Listed:
        return await _on(self._readers, self._open)

    async def write(self, entries: Sequence[DiskEntry], places: Sequence[int]) -> str:
        number = next(self._numbers)  # writes may end in any order, and a page must be listed after its parent
        return await _on(self._writers, lambda: self._write(number, entries, places))

    async def read(self, run: Sequence[DiskEntry], places: Sequence[int]) -> list[bool]:
        return await _on(self._readers, lambda: self._read(run, places))

    async def delete(self, files: Sequence[str]) -> None:
        await _on(self._writers, lambda: self._delete(files))

    async def shrink_leftovers(self, nbytes: int) -> None:
        await _on(self._writers, lambda: self._shrink_leftovers(nbytes))

    def close(self) -> None:
        """Lets another connector have the folder, as the end of this process does."""
        self._held.close()

    def _open(self) -> Listed:
        self.close()
        # Not its parents, since their absence usually means that the disk is not mounted.
        self._root.mkdir(0o700, exist_ok=True)
        deadline = time.monotonic() + _LOCK_WAIT_S
        for number in count():
            self._path = self._root / f"{self._prefix}{number}"
            if self._take(self._path, deadline, self._held):
                break
        try:
            rows, is_damaged = self._connect(), False
        except (sqlite3.DatabaseError, UnicodeDecodeError) as error:  # its message may quote the damage
            if getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF not in _DAMAGE:
                raise
            self._database.close()
            (self._path / _DATABASE).unlink()
            rows, is_damaged = self._connect(), True
        present = {file.name for file in self._path.iterdir() if _is_ours(file.name)}
        files = {
            name: _decode(entries)
            for name, entries, checksum in rows
            if name in present and isinstance(entries, bytes) and crc32(entries) == checksum
        }
        lost = [name for name, _, _ in rows if name not in files]
        self._delete([*lost, *(present - files.keys())])
        return Listed(files, is_damaged + len(lost))

    def _take(self, folder: Path, deadline: float, held: ExitStack) -> bool:
        """Locks the folder until `held` closes, unless it is another user's or another connector's."""
        if not os.path.lexists(folder):
            folder.mkdir(0o700, exist_ok=True)
            if (made := folder.lstat()).st_uid != os.geteuid() or made.st_mode & 0o077:
                folder.rmdir()
                raise PermissionError(f"the file system of {self._root} cannot keep files private")
        if (found := folder.lstat()).st_uid != os.geteuid() or not stat.S_ISDIR(found.st_mode):
            return False
        folder.chmod(0o700)
        held.callback(os.close, lock := os.open(folder / "lock", os.O_RDWR | os.O_CREAT | _NO_TRICKS, 0o600))
        while True:
            with suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return True
            if time.monotonic() > deadline:
                return False
            time.sleep(0.1)

    def _shrink_leftovers(self, nbytes: int) -> None:
        for folder in sorted(self._root.iterdir()):
            if folder == self._path or not re.fullmatch(re.escape(self._prefix) + r"\d+", folder.name):
                continue
            with ExitStack() as held, suppress(OSError):  # trouble with a leftover must not stop our own writes
                if not self._take(folder, 0, held):
                    continue
                if (size := self._leftover_size(folder)) <= nbytes:
                    nbytes -= size
                    continue
                for file in _our_files(folder):
                    file.unlink()

    def _leftover_size(self, folder: Path) -> int:
        """Adds up the folder's files only when it has changed, since there may be tens of thousands."""
        changed = folder.stat().st_mtime_ns
        if self._leftover_sizes.get(folder, (None,))[0] != changed:
            self._leftover_sizes[folder] = changed, sum(file.lstat().st_blocks * 512 for file in _our_files(folder))
        return self._leftover_sizes[folder][1]

    def _connect(self) -> list[tuple[str, object, object]]:
        """Opens the database, or creates it, and returns its rows."""
        os.close(os.open(path := self._path / _DATABASE, os.O_RDWR | os.O_CREAT | _NO_TRICKS, 0o600))
        self._database = database = sqlite3.connect(path, check_same_thread=False)
        self._held.callback(database.close)
        database.execute("PRAGMA auto_vacuum = FULL")  # or the database would never give back room
        database.execute("CREATE TABLE IF NOT EXISTS files (name TEXT UNIQUE, entries BLOB, checksum INTEGER)")
        if database.execute("PRAGMA integrity_check").fetchone() != ("ok",):
            raise sqlite3.DatabaseError("it is damaged")
        self._numbers = count(database.execute("SELECT coalesce(max(rowid), 0) + 1 FROM files").fetchone()[0])
        return database.execute("SELECT name, entries, checksum FROM files ORDER BY rowid").fetchall()

    def _write(self, number: int, entries: Sequence[DiskEntry], places: Sequence[int]) -> str:
        name = _with_checksum(token_hex(12))
        try:
            with self._opened(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL) as fd, open(fd, "wb", closefd=False) as file:
                for entry, data in zip(entries, self._views(entries, places), strict=True):
                    entry.checksum = _checksum(entry, data)
                    file.write(data)
                file.flush()
                os.fdatasync(fd)
            row = msgspec.msgpack.encode([msgspec.structs.astuple(entry)[:-2] for entry in entries])
            with self._one_transaction, self._database:
                self._database.execute(
                    "INSERT INTO files (rowid, name, entries, checksum) VALUES (?, ?, ?, ?)",
                    (number, name, row, crc32(row)),
                )
        except BaseException:
            with suppress(OSError):
                (self._path / name).unlink()
            raise
        return name

    def _read(self, run: Sequence[DiskEntry], places: Sequence[int]) -> list[bool]:
        views, start = self._views(run, places), run[0].offset
        with self._opened(run[0].file, os.O_RDONLY, start, sum(map(len, views))) as fd:
            end = start + os.preadv(fd, views, start)
        return [
            entry.offset + entry.nbytes <= end and _checksum(entry, data) == entry.checksum
            for entry, data in zip(run, views, strict=True)
        ]

    def _delete(self, files: Sequence[str]) -> None:
        for name in filter(_is_ours, files):
            with suppress(FileNotFoundError, IsADirectoryError):
                (self._path / name).unlink()
        with self._one_transaction, self._database:
            self._database.executemany("DELETE FROM files WHERE name = ?", [(name,) for name in files])

    def _views(self, entries: Sequence[DiskEntry], places: Sequence[int]) -> list[memoryview]:
        return [self._memory[place : place + entry.nbytes] for entry, place in zip(entries, places, strict=True)]

    @contextmanager
    def _opened(self, name: str, flags: int, start: int = 0, nbytes: int = 0) -> Iterator[int]:
        """Afterwards, the kernel drops its copy of these bytes, or of the whole file, since the pool has them."""
        fd = os.open(self._path / name, flags | _NO_TRICKS, 0o600)
        try:
            yield fd
            os.posix_fadvise(fd, start, nbytes, os.POSIX_FADV_DONTNEED)
        finally:
            os.close(fd)


async def _on(threads: ThreadPoolExecutor, work: Callable[[], T]) -> T:
    try:
        return await asyncio.wrap_future(threads.submit(work))
    except sqlite3.Error as error:
        is_full = getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL
        raise OSError(errno.ENOSPC if is_full else errno.EIO, f"{_DATABASE}: {error}") from None


def _our_files(folder: Path) -> list[Path]:
    """The database comes first, so that a kill while they are deleted leaves no row without its file."""
    ours = (file for file in folder.iterdir() if file.name == _DATABASE or _is_ours(file.name))
    return sorted(ours, key=lambda file: file.name != _DATABASE)


def _checksum(entry: DiskEntry, data: memoryview) -> int:
    return crc32(data, crc32(f"{entry.key} {entry.dtype} {entry.dims}".encode()))


def _with_checksum(start: str) -> str:
    return f"{start}-{crc32(os.fsencode(start)):08x}.pages"


def _is_ours(name: object) -> bool:
    return isinstance(name, str) and "/" not in name and name == _with_checksum(name.partition("-")[0])
