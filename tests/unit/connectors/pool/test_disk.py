"""What docs/disk-cache.md promises, with real files."""

import asyncio
import errno
import functools
import multiprocessing
import os
import random
import shutil
import sqlite3
import stat
import time
from contextlib import closing
from pathlib import Path

import pytest

from ray_epd.connectors import messages as m
from ray_epd.connectors.pool.disk import folder, reader, tier
from ray_epd.connectors.pool.disk.folder import Folder
from ray_epd.connectors.rpc.wire import Peers, expect, listen
from tests.unit.connectors.pool.disks import MIB, PAGE, node, pages, write_for_ever

SAVED = Path(__file__).parent / "saved"


@pytest.fixture(autouse=True)
def quickly(monkeypatch):
    monkeypatch.setattr(tier, "_GATHER_S", 0.002)
    monkeypatch.setattr(tier, "_RETRY_S", 0.01)
    monkeypatch.setattr(folder, "_LOCK_WAIT_S", 0)


def on_a_loop(test):
    return functools.wraps(test)(lambda **fixtures: asyncio.run(test(**fixtures)))


def files(path):
    return sorted(path.glob("*/*.pages"))


def disk_use(path):
    found = [entry.lstat() for entry in path.rglob("*")]
    return sum(max(entry.st_blocks * 512, entry.st_size) for entry in found)


async def filled(path, keys):
    async with node(path) as first:
        first.save(keys)
        await first.written()


@on_a_loop
async def test_a_prefix_outlives_its_pool_and_is_read_once(tmp_path):
    await filled(tmp_path, keys := pages("a", 40))
    assert len(files(tmp_path)) == 1
    async with node(tmp_path) as second:
        found, fetched = await second.lease([*keys, "model/0/unknown"])
        assert (found, fetched.disk_bytes, fetched.error) == (keys, 40 * PAGE, None)
        assert await second.lease(keys) == (keys, m.Gathered())
        assert second.disk.status().bytes_written == second.pool.leases == 0


@on_a_loop
async def test_a_disk_keeps_every_prefix_that_passes_through_a_small_pool(tmp_path):
    async with node(tmp_path, pool_bytes=32 * PAGE) as small:
        for _ in range(5):  # the pool alone would refuse newcomers in favour of this one
            small.save(pages("popular", 16))
        for name in range(20):
            small.save(pages(name, 12))
            await small.written()
        for name in range(20):
            assert (await small.lease(pages(name, 12)))[0] == pages(name, 12)
        before = small.disk.status().bytes_written
        small.save(pages(0, 14))
        assert (await small.written()).bytes_written - before == 2 * PAGE


@pytest.mark.parametrize("restarts", [False, True])
@on_a_loop
async def test_a_full_disk_evicts_a_prefix_from_its_end(tmp_path, restarts):
    async def crowd(full):
        for name in range(4):
            full.save(pages(name, 8)), full.save(pages(name, 8))
            await full.written()
        kept = [key for key in keys if full.disk.keeps(key)]
        assert 20 < len(kept) < 64 and kept == keys[: len(kept)]

    async with node(tmp_path, size=MIB) as first:
        first.save(keys := pages("long", 64))
        await first.written()
        if not restarts:
            await first.lease(keys)
            return await crowd(first)
    async with node(tmp_path, size=MIB) as second:
        return await crowd(second)


@on_a_loop
async def test_a_burst_of_reads_waits_for_room_in_the_pool(tmp_path):
    prefixes = [pages(name, 16) for name in range(8)]
    for keys in prefixes:
        await filled(tmp_path, keys)
    async with node(tmp_path, pool_bytes=64 * PAGE) as small:
        assert [found for found, _ in await asyncio.gather(*map(small.lease, prefixes))] == prefixes


@on_a_loop
async def test_a_passing_error_is_no_damage_and_what_is_computed_meanwhile_reaches_the_pool(tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(errno.EMFILE, "Too many open files")

    await filled(tmp_path, keys := pages("a", 8))
    async with node(tmp_path) as second:
        monkeypatch.setattr(os, "preadv", fail)
        assert "Too many" in (await second.lease(keys))[1].error
        assert second.save(keys) == keys and (second.disk.status().entries, second.disk.status().damaged) == (8, 0)


@on_a_loop
async def test_a_full_disk_takes_only_what_is_likely_to_be_used_again(tmp_path):
    async with node(tmp_path, size=MIB) as full:

        async def save(name, length):
            before = full.disk.status().bytes_written
            full.save(pages(name, length))
            return ((await full.written()).bytes_written - before) // PAGE

        assert await save("hot", 4) == 4
        for name in range(30):
            await save(name, 4)
        await full.lease(pages("hot", 4))
        assert [await save("chat", length) for length in (4, 6, 8)] == [0, 6, 2]
        for name in range(30):
            assert (await full.lease(pages("hot", 4)))[0] and await save(f"{name}b", 4) + await save(f"{name}b", 4) == 4
        assert all(map(full.disk.keeps, pages("hot", 4))) and not full.disk.keeps(pages("chat", 1)[0])


@pytest.mark.parametrize("seed", range(3))
@on_a_loop
async def test_it_never_takes_more_than_its_size(tmp_path, seed):
    rng, most = random.Random(seed), 0

    class Watched(Folder):
        async def write(self, *file):
            nonlocal most
            name = await super().write(*file)
            most = max(most, await asyncio.to_thread(disk_use_now))
            return name

    def disk_use_now():
        try:
            return disk_use(tmp_path)
        except FileNotFoundError:  # the database's journal
            return 0

    async with node(tmp_path, size=2 * MIB, storage=Watched) as busy:
        for name in range(60):
            keys, nbytes = pages(f"{name:064}", rng.choice([1, 3, 40])), rng.choice([64, 5000, 20_000])
            busy.save(keys, nbytes), busy.save(keys, nbytes)
            await busy.written()
    assert MIB < most <= 2 * MIB
    async with node(tmp_path, size=MIB) as smaller:
        assert smaller.disk.status().entries and disk_use(tmp_path) <= MIB


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


def swap_pages(path):
    data = path.read_bytes()
    path.write_bytes(data[PAGE : 2 * PAGE] + data[:PAGE] + data[2 * PAGE :])


def rename_a_key(path):
    with closing(sqlite3.connect(path.with_name("index.sqlite"))) as database, database:
        (row,) = database.execute("SELECT entries FROM files").fetchone()
        database.execute("UPDATE files SET entries = ?", [row.replace(b"a-1", b"a-2")])


DAMAGE = {
    "one bit": (lambda path: flip(path, 3 * PAGE), 7),
    "cut": (lambda path: os.truncate(path, 5 * PAGE + 1), 5),
    "emptied": (lambda path: path.write_bytes(b""), 0),
    "other pages": (swap_pages, 6),
    "deleted": (Path.unlink, 0),
    "a folder": (lambda path: (path.unlink(), path.mkdir()), 0),
    "a pipe": (lambda path: (path.unlink(), os.mkfifo(path)), 0),
    "the index": (lambda path: path.with_name("index.sqlite").write_bytes(random.Random(0).randbytes(9000)), 0),
    "the index, cut": (lambda path: os.truncate(path.with_name("index.sqlite"), 5000), 0),
    "a row": (rename_a_key, 0),
}


@pytest.mark.parametrize(("damage", "intact"), DAMAGE.values(), ids=DAMAGE)
@on_a_loop
async def test_damage_is_a_counted_miss_and_heals(tmp_path, damage, intact):
    await filled(tmp_path, keys := pages("a", 8))
    damage(files(tmp_path)[0])
    async with node(tmp_path) as second:
        assert len((await second.lease(keys))[0]) == intact
        status = second.disk.status()
        assert status.state == "ready" and status.damaged and "damaged" in status.error
        assert len(second.save(keys)) == 8 - intact
        await second.written()
    async with node(tmp_path) as third:
        assert (await third.lease(keys))[0] == keys


@pytest.mark.parametrize("seed", range(40))
@on_a_loop
async def test_no_damage_to_the_index_stops_the_cache_or_gives_wrong_bytes(tmp_path, seed):
    shutil.copytree(SAVED, tmp_path, dirs_exist_ok=True)
    rng, (index,) = random.Random(seed), tmp_path.glob("*/index.sqlite")
    data = bytearray(index.read_bytes())
    for place in rng.sample([n for n, byte in enumerate(data) if byte or n < 128], 3):
        data[place] = rng.randrange(256)
    index.write_bytes(data)
    async with node(tmp_path) as opened:
        await opened.lease(pages("saved", 3))
        opened.save(pages("new", 2))
        assert (await opened.written()).bytes_written == 2 * PAGE


@on_a_loop
async def test_format_1_opens(tmp_path):
    shutil.copytree(SAVED, tmp_path, dirs_exist_ok=True)
    async with node(tmp_path) as opened:
        assert (await opened.lease(pages("saved", 3)))[0] == pages("saved", 3)


@on_a_loop
async def test_only_its_owner_can_read_it_and_it_deletes_no_file_of_others(tmp_path):
    previous = os.umask(0)
    try:
        await filled(root := tmp_path / "cache", pages("a", 8))
    finally:
        os.umask(previous)
    assert {stat.S_IMODE(path.stat().st_mode) for path in (root, *root.rglob("*"))} == {0o700, 0o600}
    own = files(root)[0].parent
    foreign = [root / "notes.txt", own / "notes.txt", own / f"{'0' * 24}-00000000.pages"]
    for path in foreign:
        path.write_text("mine")
    (own / "index.sqlite").write_text("damaged")
    async with node(root):
        assert all(path.read_text() == "mine" for path in foreign) and len(files(root)) == 1


@pytest.mark.parametrize("name", ["other", "epd", "../epd"])
@on_a_loop
async def test_two_applications_on_one_path_keep_their_own_entries(tmp_path, name):
    for starts in range(2):
        async with node(tmp_path) as one, node(tmp_path, size=MIB, application=name) as other:
            if not starts:
                one.save(pages("one", 8)), other.save(pages("other", 8))
            await one.written(), await other.written()
            keys = pages("one", 8) + pages("other", 8)
            assert [(await side.lease(keys))[0] for side in (one, other)] == [keys[:8], keys[8:]]
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize(("name", "is_kept"), [("epd", False), ("other", True), ("epd.1", True)])
@on_a_loop
async def test_a_leftover_folder_counts_against_the_size_and_goes_when_its_room_is_needed(tmp_path, name, is_kept):
    async with node(tmp_path), node(tmp_path, application=name) as second:
        second.save(pages("left", 100))
        await second.written()
    left = set(files(tmp_path))
    (notes := next(iter(left)).with_name("notes.txt")).write_text("mine")
    async with node(tmp_path, size=2 * MIB) as only:
        for serial in range(16):
            for _ in range(2):
                only.save(pages(serial, 16))
            await only.written()
            assert is_kept or disk_use(tmp_path) <= 2 * MIB
            assert serial or left <= set(files(tmp_path))
    assert left & set(files(tmp_path)) == (left if is_kept else set()) and notes.exists()


@on_a_loop
async def test_a_missing_disk_costs_hits_until_it_is_back(tmp_path):
    async with node(tmp_path / "mount" / "cache") as waiting:
        status, keys = waiting.disk.status(), pages("a", 8)
        assert status.state == "failed" and "No such file" in status.error
        assert waiting.save(keys) == keys == (await waiting.lease(keys))[0]
        (tmp_path / "mount").mkdir()
        assert (await waiting.until(lambda status: status.state == "ready")).error is None
        await waiting.lease(keys)
        assert (await waiting.written()).entries == 8
        shutil.rmtree(tmp_path / "mount")
        waiting.save(pages("b", 8))
        await waiting.until(lambda status: status.state == "failed")
        assert waiting.pool.leases == 0


@pytest.mark.parametrize(("code", "words"), [(errno.ENOSPC, "is full"), (errno.EROFS, "Read-only")])
@on_a_loop
async def test_a_write_that_fails_leaves_no_file_and_shows_in_the_status(tmp_path, monkeypatch, code, words):
    def fail(_):
        raise OSError(code, os.strerror(code))

    for name in range(8):
        await filled(tmp_path, pages(name, 8))
    monkeypatch.setattr(tier, "_RETRY_S", 60)
    async with node(tmp_path) as failing:
        monkeypatch.setattr(os, "fdatasync", fail)
        for name in "abcdef":
            failing.save(keys := pages(name, 8)), failing.save(keys)
            status = await failing.written()
        assert words in status.error and status.skipped_writes >= 8
        assert len(files(tmp_path)) == status.entries / 8 >= 6  # it stops evicting, since that does not help
        assert (await failing.lease(keys + pages(7, 8)))[0] == keys + pages(7, 8)


@on_a_loop
async def test_a_disk_that_hangs_holds_up_no_lease_and_its_late_bytes_harm_nobody(tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "_SHORTEST_WAIT_S", 0.02)
    monkeypatch.setattr(reader, "_STUCK_S", 0.01)
    await filled(tmp_path, keys := pages("a", 8))
    back = asyncio.Event()

    class Hanging(Folder):
        async def read(self, *run):
            await back.wait()
            return await super().read(*run)

    async with node(tmp_path, pool_bytes=16 * PAGE, storage=Hanging) as slow:
        for words in ("took over", "does not answer"):
            found, fetched = await slow.lease(keys)
            assert not found and words in fetched.error
        assert slow.disk.speed().backlog_s > 1e9 and slow.disk.status().late_reads == 2
        assert slow.save(pages("b", 16)) == pages("b", 8)
        back.set()
        await slow.until(lambda status: status.bytes_read)
        assert (await slow.lease(keys + pages("b", 8)))[0] == keys + pages("b", 8)


@on_a_loop
async def test_a_write_that_hangs_does_not_fill_the_pool(tmp_path, monkeypatch):
    monkeypatch.setattr(tier, "_STALL_S", 0.02)

    class Hanging(Folder):
        async def write(self, *_):
            await asyncio.Event().wait()

    async with node(tmp_path, storage=Hanging) as slow:
        slow.save(pages("a", 4))
        await slow.until(lambda _: not slow.disk._queue.nbytes)
        slow.save(pages("b", 8))
        assert "has taken over" in (await slow.until(lambda status: status.error)).error
        slow.save(pages("c", 8))
        assert slow.pool.leases == 4


@on_a_loop
async def test_another_node_reads_through_this_one_and_proxies_hear_what_it_has(tmp_path):
    await filled(tmp_path, keys := pages("a", 8))
    async with node(tmp_path) as there, node(tmp_path, application="empty") as here:
        far, near = [await listen("127.0.0.1", side.server.handle) for side in (there, here)]
        peers = Peers()
        with await peers.open(far, m.FollowDisk()) as reports, await peers.open(far, m.Follow()) as of_pool:
            assert (await reports.next()).held == keys and not (await of_pool.next()).held
        with await peers.open(near, m.Lease(tuple(keys), "user", far, reads_disk=True)) as call:
            assert expect(m.Extents, await call.next()).fetched[:2] == (8 * PAGE, 8 * PAGE)
        assert (await here.lease(keys))[0] == keys


def _write_until_killed(path, first):
    asyncio.run(write_for_ever(path, first))


def test_a_kill_in_the_middle_of_writes_loses_only_those(tmp_path):
    rng = random.Random(0)

    async def survivors():
        async with node(tmp_path, size=4 * MIB) as opened:
            status, keys = opened.disk.status(), list(opened.disk._index.entries)
            for start in range(0, len(keys), 64):
                assert (await opened.lease(keys[start : start + 64]))[0] == keys[start : start + 64]
            assert disk_use(tmp_path) <= status.bytes_used <= 4 * MIB
            return len(keys)

    for number in range(8):
        before = set(files(tmp_path))
        writer = multiprocessing.get_context("fork").Process(target=_write_until_killed, args=(tmp_path, 1000 * number))
        writer.start()
        while len(set(files(tmp_path)) - before) < 3:
            assert writer.is_alive()
        time.sleep(rng.random() * 0.004)
        writer.kill(), writer.join()
        assert asyncio.run(survivors()) >= 32
