"""Forgetting a holder: at once in every answer, and a little at a time in memory. Work is counted, never timed."""

import asyncio
import random
from types import SimpleNamespace

import pytest

from ray_epd.app.proxy.routing import cache_index
from ray_epd.app.proxy.routing.cache_index import CacheIndex
from ray_epd.app.proxy.routing.load import FleetView
from ray_epd.connectors import messages as m
from ray_epd.connectors.layout.prefix_keys import CacheSpec, Group, Hashing
from ray_epd.connectors.rpc.wire import UnreachableError

KEYS = [f"/0/{n}" for n in range(20_000)]
A_LITTLE = len(KEYS) // 10


@pytest.fixture
def reads(monkeypatch):
    """Grows by one for each entry that the index reads."""
    seen, number = [], cache_index._number
    monkeypatch.setattr(cache_index, "_number", lambda bits: seen.append(bits) or number(bits))
    return seen


def entries(index):
    return sum(map(len, index._tables.values()))


def test_clearing_a_holder_that_has_nothing_reads_no_entry(reads):
    index = CacheIndex()
    full, emptied, new = index.join(), index.join(), index.join()
    index.update(full, KEYS, ())
    index.update(emptied, KEYS[:5], ())
    index.clear(emptied)
    while index.sweep(emptied):
        pass
    reads.clear()
    for holder in (emptied, new):
        index.clear(holder)
        assert not index.sweep(holder)
    index.update(full, (), ())
    assert not reads


def test_the_entries_of_a_holder_that_has_left_go_with_the_reports_of_others(reads):
    index = CacheIndex()
    leaving, staying = index.join(), index.join()
    index.update(leaving, KEYS, ())
    reads.clear()
    index.leave(leaving)
    assert not reads and index.holders(KEYS[0]) == 0
    for _ in range(1000):
        reads.clear()
        index.update(staying, KEYS[:1], ())
        assert len(reads) < A_LITTLE
    assert entries(index) == 1 and index.join() == leaving


def test_unreachable_workers_are_forgotten_in_short_turns_of_the_loop_and_then_cost_nothing(reads, monkeypatch):
    view, tries, sleep = FleetView(), [], asyncio.sleep
    pools = [m.ConnectorInfo(str(n), str(n), 0, m.Address("", n, "")) for n in range(20)]
    view.update(m.Members(connectors=tuple(pools)))
    for n, pool in enumerate(pools):
        view.index.update(view.holders[pool.address], KEYS[n :: len(pools)], ())

    async def refuse(address, _):
        tries.append(address)
        raise UnreachableError

    async def main():
        following = [asyncio.create_task(view.follow(SimpleNamespace(open=refuse), p.address)) for p in pools[1:]]
        turns = []
        for _ in range(200):
            reads.clear()
            await sleep(0)
            turns.append(len(reads))
        assert not any(task.done() for task in following)
        return turns

    monkeypatch.setattr(asyncio, "sleep", lambda _: sleep(0))
    turns = asyncio.run(main())
    assert max(turns) < 2 * A_LITTLE and not any(turns[-50:])
    assert entries(view.index) == len(KEYS) // len(pools) and len(tries) > 50 * len(pools)


@pytest.mark.parametrize("seed", range(30))
def test_answers_are_right_at_every_moment_of_a_sweep(seed, monkeypatch):
    monkeypatch.setattr(cache_index, "_SWEPT_AT_ONCE", 3)
    monkeypatch.setattr(cache_index, "_SWEPT_WITH_UPDATE", 1)
    rng, index, hashes = random.Random(seed), CacheIndex(), [str(n) for n in range(12)]
    spec = CacheSpec(Hashing(1, ""), (Group(0, 1, None), Group(1, 1, 1)))
    keys = [f"/{group}/{digest}" for group in (0, 1) for digest in hashes]
    model = {index.join(): set() for _ in range(rng.choice([3, 60]))}  # 60 soon outgrow a word
    for _ in range(200):
        holder = rng.choice(list(model))
        match rng.choice(["update", "update", "clear", "sweep", "replace", "join"]):
            case "update":
                held, gone = rng.sample(keys, rng.choice([1, 22])), rng.sample(keys, 1)
                index.update(holder, held, gone)
                model[holder] = (model[holder] | set(held)) - set(gone)
            case "clear":
                index.clear(holder)
                model[holder] = set()
            case "sweep":
                index.sweep(holder)
            case "replace":
                index.leave(holder)
                del model[holder]
                model[index.join()] = set()
            case "join":
                model[index.join()] = set()
        key = rng.choice(keys)
        assert index.holders(key) == sum(holder for holder, held in model.items() if key in held)
        assert index.match(spec, hashes, 12).tokens == {
            holder: end
            for holder, held in model.items()
            for end in range(1, 13)
            if held >= {*keys[:end], f"/1/{end - 1}"}
        }
