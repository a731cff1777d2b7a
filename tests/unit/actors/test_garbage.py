import asyncio
import gc
import weakref

import pytest

from ray_epd.actors import garbage


class Cycle:
    def __init__(self):
        self.itself = self


class Memory:
    """Stands for the process's figures, which other tests would disturb."""

    rss, blocks = 0, 1_000_000

    def memory_info(self):
        return self


@pytest.fixture
def collecting(monkeypatch):
    """Runs a test's coroutine beside the collector. That gets the memory, and a function that waits for a check."""
    memory, thresholds = Memory(), gc.get_threshold()
    monkeypatch.setattr(garbage, "_PERIOD_S", 0)
    monkeypatch.setattr(garbage.psutil, "Process", lambda: memory)
    monkeypatch.setattr(garbage.sys, "getallocatedblocks", lambda: memory.blocks)

    async def checked():
        for _ in range(2 * garbage._PERIODS_PER_CHECK):
            await asyncio.sleep(0)

    async def main(test):
        collector = asyncio.create_task(garbage.collect())
        await checked()
        await test(memory, checked)
        collector.cancel()

    yield lambda test: asyncio.run(main(test))
    gc.unfreeze()
    gc.set_threshold(*thresholds)


def test_new_garbage_goes_at_once_and_open_requests_are_not_walked_again(collecting):
    async def test(_, checked):
        full, requests, dropped = gc.get_stats()[2]["collections"], [], weakref.ref(Cycle())
        for _ in range(100):
            requests.append([[] for _ in range(3000)])
            await checked()
        assert dropped() is None
        assert gc.get_stats()[2]["collections"] == full
        assert len(gc.get_objects(0)) + len(gc.get_objects(1)) < 3000

    collecting(test)


@pytest.mark.parametrize(
    ("blocks", "rss_mib", "is_collected"),
    [
        (0, [50], False),
        (0, [70], True),
        (0, [-500, -400], True),  # growth counts from the lowest point
        (100_000, [700], False),
        (400_000, [1000], False),
        (400_000, [1100], True),
        (5_000_000, [500], False),  # a few thousand open streams
        (11_000_000, [0], True),
    ],
)
def test_old_garbage_goes_once_the_process_has_grown(collecting, blocks, rss_mib, is_collected):
    async def test(memory, checked):
        old = Cycle()
        await checked()
        dropped, old = weakref.ref(old), None
        memory.blocks += blocks
        for mib in rss_mib:
            memory.rss = mib << 20
            await checked()
        assert (dropped() is None) == is_collected

    collecting(test)
