import mmap
import random
from contextlib import ExitStack
from itertools import count, pairwise

import pytest

from ray_epd.connectors.messages import Shape
from ray_epd.connectors.pool.allocator import Allocator
from ray_epd.connectors.pool.pool import Pool

_users = map(str, count())


def shape(nbytes=64, **rest):
    return Shape("uint8", (nbytes,), nbytes, **rest)


def store(pool, key, user=None, optional=False, **rest):
    with ExitStack() as held:
        room = pool.reserve(held, {key: shape(**rest)}, user or next(_users), optional=optional)
        return pool.publish(key, room[key]) if room else None


def use(pool, key, user=None):
    with ExitStack() as held:
        assert pool.borrow(held, [key], user or next(_users))


def kept(pool, keys):
    return "".join(key for key in keys if pool.find(key))


@pytest.mark.parametrize("seed", range(20))
def test_allocations_never_overlap_and_all_room_comes_back(seed):
    rng, memory, live = random.Random(seed), Allocator(1 << 14), {}
    for _ in range(300):
        if live and rng.random() < 0.45:
            memory.free(start := rng.choice(list(live)))
            del live[start]
        elif (start := memory.allocate(size := rng.randint(1, 2000))) is not None:
            live[start] = size
        assert all(a + live[a] <= b for a, b in pairwise([*sorted(live), 1 << 14]))
    for start in live:
        memory.free(start)
    assert (memory.used, memory.allocate(1 << 14)) == (0, 0)


def test_of_equals_the_least_recently_used_goes_first():
    pool = Pool(192)
    for key in "abcd":
        store(pool, key)
    assert kept(pool, "abcd") == "bcd"


@pytest.mark.parametrize(("users", "survives"), [("vwxyz", True), ("uuuuu", False)])
def test_what_many_requests_used_outlasts_newer_entries(users, survives):
    pool = Pool(192)
    store(pool, "a", "u")
    store(pool, "b")
    store(pool, "c")
    for user in users:
        use(pool, "a", user)
    for key in "def":
        store(pool, key)
    assert bool(pool.find("a")) == survives


def test_an_embedding_that_saves_much_is_not_displaced_by_pages_that_save_little():
    pool = Pool(128)
    store(pool, "e", worth=1e-3)
    for key in "pqrs":
        store(pool, key, optional=True, worth=1e-8)
    assert kept(pool, "epqrs") == "es"


def test_a_prefix_is_evicted_from_its_end():
    pool = Pool(192)
    for key, parent in zip("abc", [None, "a", "b"], strict=True):
        store(pool, key, parent=parent)
    assert [store(pool, key) and kept(pool, "abc") for key in "xyz"] == ["ab", "a", ""]


@pytest.mark.parametrize("seed", range(10))
def test_whatever_was_stored_can_be_evicted_and_the_heap_stays_small(seed):
    rng, pool = random.Random(seed), Pool(4096)
    for _ in range(1500):
        n = rng.randrange(1, 200)
        store(pool, str(n), optional=rng.random() < 0.5, nbytes=64 * (1 + n % 3), parent=str(n // 2))
        assert len(pool._evictable) <= 2 * 64 + 65
    assert pool.leases == 0 and pool.allocate(shape(4096))


@pytest.mark.parametrize("pages", [8, 30])
def test_a_large_entry_displaces_about_its_own_size_and_what_moves_stays_whole(pages):
    memory = mmap.mmap(-1, 64 * 1600)
    pool = Pool(len(memory), memory.move)
    keys = [f"{stream}/{block}" for block in range(100) for stream in range(16)]
    for key, parent in zip(keys, [None] * 16 + keys, strict=False):
        offset = store(pool, key, parent=parent).offset
        memory[offset : offset + 64] = key.encode().ljust(64)
    offset = store(pool, "image", nbytes=64 * pages).offset
    memory[offset : offset + 64 * pages] = bytes(64 * pages)
    left = {key: entry for key in keys if (entry := pool.find(key))}
    assert len(left) >= len(keys) - 2 * pages
    assert all(memory[entry.offset : entry.offset + 64].strip() == key.encode() for key, entry in left.items())


def test_leased_entries_are_never_evicted():
    pool = Pool(128)
    with ExitStack() as held:
        for key in "ab":
            held.enter_context(pool.lease(store(pool, key)))
        assert (pool.allocate(shape(1)), pool.leases) == (None, 2)
    assert pool.allocate(shape(128)) is not None


def test_an_entry_larger_than_the_pool_evicts_nothing():
    pool = Pool(128)
    store(pool, "a")
    assert pool.allocate(shape(129)) is None and pool.find("a")


def test_the_second_copy_of_a_key_is_freed():
    pool = Pool(256)
    assert store(pool, "a") is store(pool, "a")
    assert pool.memory.used == 64
