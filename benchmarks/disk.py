"""The disk cache on this machine's disk: how fast a hit is read, and how soon a large index is back after a restart.

Set TMPDIR to measure another disk.
"""

import asyncio
import mmap
import os
import tempfile
import time
from contextlib import ExitStack, asynccontextmanager
from functools import partial
from hashlib import sha256
from multiprocessing import Process
from pathlib import Path
from unittest.mock import patch

import psutil

from benchmarks.figures import spread
from ray_epd.connectors import messages as m
from ray_epd.connectors.pool.disk.folder import Folder
from ray_epd.connectors.pool.disk.index import DiskEntry
from ray_epd.connectors.pool.server import PoolServer
from ray_epd.connectors.rpc.wire import Peers, expect, listen

PAGE_BYTES, PAGES, ROUNDS = 1536 << 10, 1024, 5  # a prefix of 16,384 tokens of Qwen3-30B-A3B
ENTRIES, ENTRIES_IN_A_FILE = 1_000_000, 42  # as many of those pages as fill one
_SEQUENTIAL_BYTES = 16 << 20


@asynccontextmanager
async def _connector(path, pool_bytes):
    server = PoolServer(pool_bytes, None)
    server.add_disk(partial(Folder, path, "bench"), 1 << 40)
    while (status := server._disk.status()).state == "starting":
        await asyncio.sleep(0.01)
    assert status.state == "ready", status.error
    yield server
    server._writing_behind.cancel()
    server._disk._storage.close()


def _keys(count):
    """As long as a real page's."""
    return [f"{'n' * 44}/0/{sha256(b'%d' % number).hexdigest()}" for number in range(count)]


def _save(server, keys, parent, nbytes):
    shapes = {
        key: m.Shape("uint8", (), nbytes, parent=before) for key, before in zip(keys, [parent, *keys], strict=False)
    }
    with ExitStack() as held:
        for key, entry in server._pool.reserve(held, shapes, "bench", optional=False).items():
            server._pool.publish(key, entry)


def _sequential(files):
    """Reads the same files as `dd iflag=direct bs=16M` would, and returns the seconds."""
    buffer, began = mmap.mmap(-1, _SEQUENTIAL_BYTES), time.perf_counter()
    for file in files:
        fd = os.open(file, os.O_RDONLY | os.O_DIRECT)
        while os.readv(fd, [buffer]) == _SEQUENTIAL_BYTES:
            pass
        os.close(fd)
    return time.perf_counter() - began


async def _reads(path):
    keys, nbytes, rounds = _keys(PAGES), PAGES * PAGE_BYTES, []
    async with _connector(path, nbytes) as server:
        for start in range(0, nbytes, PAGE_BYTES):
            server._memory[start : start + PAGE_BYTES] = os.urandom(1024) * (PAGE_BYTES // 1024)
        began = time.perf_counter()
        _save(server, keys, None, PAGE_BYTES)
        while server._disk.status().bytes_written < nbytes:
            await asyncio.sleep(0.01)
        written = nbytes / (time.perf_counter() - began) / 1e9
        address, peers = await listen("127.0.0.1", server.handle), Peers()
        for _ in range(ROUNDS):
            while server._pool.leases:
                await asyncio.sleep(0.01)
            for key in reversed(keys):
                server._pool.evict(key)
            sequential_s = await asyncio.to_thread(_sequential, sorted(path.glob("*/*.pages"), key=os.path.getmtime))
            began = time.perf_counter()
            with await peers.open(address, m.Lease(tuple(keys), "bench", reads_disk=True)) as call:
                assert expect(m.Extents, await call.next(60)).fetched.disk_bytes == nbytes
            rounds.append((time.perf_counter() - began, sequential_s))
    return {
        "write_gb_per_s": round(written, 2),
        "hit_gb_per_s": spread(nbytes / ours / 1e9 for ours, _ in rounds),
        "sequential_gb_per_s": spread(nbytes / theirs / 1e9 for _, theirs in rounds),
        "ratio": spread(theirs / ours for ours, theirs in rounds),
    }


def _fill(path):
    """Writes the files directly, and without syncing each, since only their index matters here."""
    folder, keys = Folder(path, "bench", memoryview(bytes(8))), _keys(ENTRIES)
    folder._open()
    folder._database.execute("PRAGMA synchronous = OFF")
    with patch("os.fdatasync"):
        for start in range(0, ENTRIES, ENTRIES_IN_A_FILE):
            places = range(start, min(ENTRIES, start + ENTRIES_IN_A_FILE))
            entries = [DiskEntry(keys[n], "uint8", (), 8, 1e-9, keys[n - 1], 8 * (n - start)) for n in places]
            folder._write(start + 1, entries, [0] * len(entries))
    folder.close()
    fd = os.open(next(path.glob("*/index.sqlite")), os.O_RDONLY)
    os.fsync(fd)
    os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)  # as after a reboot
    os.close(fd)


async def _restart(path):
    (filling := Process(target=_fill, args=(path,))).start()
    filling.join()
    before, began = psutil.Process().memory_info().rss, time.perf_counter()
    async with _connector(path, 1 << 20) as server:
        seconds, grown = time.perf_counter() - began, psutil.Process().memory_info().rss - before
        assert server._disk.status().entries == ENTRIES
    return {"index_s": round(seconds, 1), "index_mib": grown >> 20}


def run():
    with tempfile.TemporaryDirectory() as one, tempfile.TemporaryDirectory() as other:
        return asyncio.run(_restart(Path(other))) | asyncio.run(_reads(Path(one)))
