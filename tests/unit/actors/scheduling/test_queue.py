import asyncio
import random
from contextlib import ExitStack

import pytest

from ray_epd.actors.scheduling import engine_admission
from ray_epd.actors.scheduling.engine_admission import EngineAdmission, Need
from ray_epd.actors.scheduling.queue import JobQueue, Waiter
from ray_epd.connectors import messages as m


def queue_of(*waiters):
    queue = JobQueue()
    for waiter in waiters:
        queue.add(waiter)
    return queue


def take(queue, now=0):
    queue.serve(waiter := queue.next(now))
    return waiter.value


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"start_by": 5}, {"start_by": 6}),
        ({"start_by": 9, "priority": -1}, {"start_by": 1}),
        ({"start_by": -5}, {"start_by": 1, "priority": 1}),
        ({"start_by": 9}, {"start_by": -1}),  # the second is late already
        ({"start_by": 9, "tenant": "b"}, {"start_by": 1, "priority": 1}),
    ],
)
def test_who_goes_first(first, second):
    assert take(queue_of(Waiter("second", 1, **second), Waiter("first", 1, **first))) == "first"


def test_an_urgent_job_always_goes_next_beside_a_flood():
    queue = queue_of(*(Waiter("flood", 1, n, priority=5) for n in range(100)))
    for now in range(50):
        queue.add(Waiter("urgent", 1, now + 10))
        assert [take(queue, now), take(queue, now)] == ["urgent", "flood"]


@pytest.mark.parametrize("old", [Waiter("old", 1, -9), Waiter("old", 1, 99, priority=9)], ids=["late", "low"])
def test_nothing_starves(old):
    queue, order = queue_of(old), []
    for _ in range(68):
        queue.add(Waiter("new", 0.3, 50))
        order.append(take(queue))
    assert order == [*["new"] * 67, "old"]  # after twenty times its own second


def test_a_tenant_of_milliseconds_gets_as_much_as_one_of_seconds_and_low_priority_a_twentieth():
    kinds = {"small": (0.002, 0), "large": (3, 0), "low": (1, 5)}
    used, queue = dict.fromkeys(kinds, 0), queue_of(*(Waiter(k, s, 0, p, k) for k, (s, p) in kinds.items()))
    while sum(used.values()) < 45:
        seconds, priority = kinds[kind := take(queue)]
        used[kind] += seconds
        queue.add(Waiter(kind, seconds, 0, priority, kind))
    assert abs(used["small"] - used["large"]) <= 3.01 and used["low"] == 2


def test_priorities_that_are_no_longer_used_take_no_memory():
    queue = JobQueue()
    for priority in range(500):
        queue.add(Waiter(priority, 1, priority=priority))
        assert take(queue) == priority
    assert len(queue._bands) < 20


def test_tenants_share_time_equally_whatever_their_priority_and_their_past():
    queue = queue_of(*(Waiter("a", 4, 0, -99, "a") for _ in range(200)))
    for _ in range(100):
        take(queue)
    for _ in range(200):
        queue.add(Waiter("b", 1, 50, 0, "b"))
    order = [take(queue) for _ in range(100)]
    assert 4 * order.count("a") == pytest.approx(order.count("b"), rel=0.15)


@pytest.mark.parametrize("places", [0, 1])
def test_tenants_share_time_and_places_by_their_weights(places):
    jobs = [Waiter(name, 1, tenant=name, places=places, weight=weight) for name, weight in [("a", 3), ("b", 1)] * 100]
    queue = queue_of(*jobs)
    assert [take(queue) for _ in range(100)].count("a") == pytest.approx(75, abs=1)


def test_overload_leaves_most_jobs_on_time():
    """A job takes 1 s, and may wait 5. In order of arrival, all but the first few would be late."""
    rng, queue, arrival, on_time = random.Random(0), JobQueue(), 0.0, 0
    for now in range(1000):
        while arrival <= now:
            queue.add(Waiter(arrival + 5, 1, arrival + 5))
            arrival += rng.expovariate(1.2)
        on_time += bool(queue) and now <= take(queue, now)
    assert on_time > 0.65 * 1200


class Worker:
    def __init__(self):
        self.admission, self.started, self.replies, self.jobs, self.computed = EngineAdmission(), [], {}, {}, {}

    async def send(self, name, seconds, held=0, priority=0, **more):
        async def job():
            with ExitStack() as until_end, ExitStack() as until_computed:
                self.computed[name] = until_computed.close
                urgency = m.Urgency(slack=60, gap=1, priority=priority)
                need = Need(seconds, held, may_stick=True, **more)
                await self.admission.take(urgency, need, (until_computed, until_end), replies.append)
                self.started.append(name)
                await asyncio.Future()

        replies = self.replies[name] = []
        self.jobs[name] = asyncio.create_task(job())
        await settle()


async def settle():
    for _ in range(3):
        await asyncio.sleep(0)


def test_the_engine_gets_one_long_job_at_a_time_and_those_that_cost_nothing_at_once():
    async def main():
        worker = Worker()
        for name, seconds, priority in [("a", 1, 0), ("b", 1, 0), ("left", 1, -2), ("urgent", 1, -1), ("free", 0, 0)]:
            await worker.send(name, seconds, priority=priority)
        assert (worker.started, worker.admission.waiting) == (["a", "free"], 3)
        worker.jobs["left"].cancel()
        worker.computed["a"]()
        await settle()
        worker.jobs["urgent"].cancel()
        await settle()
        assert (worker.started, worker.admission.waiting) == (["a", "free", "urgent", "b"], 0)
        assert worker.replies["a"] == [] and [*map(type, worker.replies["b"])] == [m.Queued, m.Waited]

    asyncio.run(main())


@pytest.mark.parametrize(("lanes", "seconds", "expected"), [(1, 0.03, 4), (3, 5, 3)])
def test_short_jobs_are_batched_and_each_lane_has_a_job(lanes, seconds, expected):
    async def main():
        worker = Worker()
        worker.admission.lanes = lanes
        for name in range(9):
            await worker.send(name, seconds)
        assert len(worker.started) == expected

    asyncio.run(main())


def test_kv_that_waits_for_decode_cannot_fill_the_cache_but_any_one_prompt_fits():
    async def main():
        worker = Worker()
        worker.admission.most_held = 100
        for name, held in [("a", 60), ("huge", 500)]:
            await worker.send(name, 1, held)
        worker.computed["a"]()
        await settle()
        assert worker.started == ["a"]
        worker.jobs["a"].cancel()
        await settle()
        assert worker.started == ["a", "huge"]

    asyncio.run(main())


def test_a_job_that_waits_for_room_is_passed_only_by_those_that_need_none():
    async def main():
        worker = Worker()
        worker.admission.most_held = 100
        for name, seconds, held in [("a", 0, 10), ("large", 1, 95), ("small", 0, 10), ("whole", 1, 0)]:
            await worker.send(name, seconds, held)
        assert worker.started == ["a", "whole"]
        for name in ("a", "whole"):
            worker.jobs[name].cancel()
        await settle()
        assert worker.started == ["a", "whole", "large"]

    asyncio.run(main())


def test_a_job_that_the_engine_does_not_start_keeps_nobody_out_for_long(monkeypatch):
    monkeypatch.setattr(engine_admission, "_STUCK_S", 0.01)
    monkeypatch.setattr(engine_admission, "_STUCK_TIMES", 0)

    async def main():
        worker = Worker()
        for name in ("stuck", "next"):
            await worker.send(name, 1)
        await asyncio.sleep(0.05)
        assert worker.started == ["stuck", "next"]

    asyncio.run(main())


def test_a_job_that_waits_for_kv_cache_keeps_its_turn_until_there_is_room(monkeypatch):
    """Otherwise the jobs behind it would pass into the engine, whose queue knows nothing of their targets."""
    monkeypatch.setattr(engine_admission, "_STUCK_S", 0.01)
    monkeypatch.setattr(engine_admission, "_STUCK_TIMES", 0)

    async def main():
        worker, cache = Worker(), {"is_full": True}
        for name in ("waiting", "next"):
            await worker.send(name, 1, lacks_pages=lambda: cache["is_full"])
        await asyncio.sleep(0.05)
        assert worker.started == ["waiting"]
        cache["is_full"] = False
        await asyncio.sleep(0.05)
        assert worker.started == ["waiting", "next"]

    asyncio.run(main())


def test_a_job_behind_long_steps_is_not_taken_for_stuck(monkeypatch):
    """Otherwise all jobs would pass into the engine, where an overload makes every one of them late."""
    monkeypatch.setattr(engine_admission, "_STUCK_S", 0.0)

    async def main():
        worker = Worker()
        worker.admission.step_s = 1
        for name in range(600):
            await worker.send(name, 1 / 256)
        await asyncio.sleep(0.05)
        assert 512 <= len(worker.started) <= 513

    asyncio.run(main())
