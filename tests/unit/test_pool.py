import random
from contextlib import ExitStack
from itertools import pairwise

import pytest

from ray_epd.connectors.messages import Shape
from ray_epd.connectors.pool import Allocator, Pool


def shape(nbytes):
    return Shape("uint8", (nbytes,), nbytes)


def store(pool, key, nbytes=64):
    with pool.lease(pool.allocate(shape(nbytes))) as entry:
        return pool.publish(key, entry)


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


def test_the_least_recently_used_entry_goes_first():
    pool = Pool(192)
    first, *_ = (store(pool, key) for key in "abc")
    with pool.lease(first):
        pass
    store(pool, "d")
    assert [key for key in "abcd" if pool.find(key)] == ["a", "c", "d"]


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
