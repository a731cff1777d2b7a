"""A suspect's trial on a busy worker: the real suspect tracker, jobs and queue, on a virtual clock."""

import asyncio
import random
from contextlib import asynccontextmanager
from math import inf

import pytest

from ray_epd.actors.worker.jobs import Jobs
from ray_epd.actors.worker.suspect_tracker import SuspectTracker
from ray_epd.app.planner.simulator.clock import VirtualLoop
from ray_epd.app.planner.simulator.timed.links import DirectCall
from ray_epd.connectors import messages as m
from ray_epd.connectors.rpc.wire import Caller

STEP_S = 0.01
TOKEN_S = m.Speeds().token
PENDING = m.PendingKV(worker=("node", 1), job="", tokens=9)


class Worker:
    """Its engine computes one prompt after the other, lowest priority first, and runs up to `streams` jobs."""

    def __init__(self, streams=inf):
        self.loop, self.jobs, self.free = VirtualLoop(), Jobs(), streams
        self.suspect_tracker = SuspectTracker(self.jobs.handle, lambda: asyncio.sleep(STEP_S))
        self.jobs.engine, self.jobs.admit = self, self.suspect_tracker.admit
        self.computing, self.waiting, self.answers = asyncio.Lock(), [], {}
        self.began, self.crashes, self.tasks = {}, {}, []

    @asynccontextmanager
    async def run(self, job, *_):
        steps = asyncio.create_task(self.compute(job, results := DirectCall()))
        try:
            yield results
        finally:
            steps.cancel()

    async def compute(self, job, results):
        if job.kv:  # prefill takes so long
            await asyncio.sleep(30)
        self.waiting.append(job)
        while not self.free or job is not min(self.waiting, key=lambda other: other.urgency.priority):
            await asyncio.sleep(STEP_S)
        self.waiting.remove(job)
        self.free -= 1
        async with self.computing:
            self.began[job.id] = self.loop.now
            await asyncio.sleep(job.tokens * TOKEN_S)
            if job.id == "poison":
                await self.suspect_tracker.report_crash("ValueError")
                await asyncio.Future()
        for left in reversed(range(self.answers[job.id])):
            results.put(m.Output([], 0, finished=not left))
            await asyncio.sleep(STEP_S)
        self.free += 1

    def cache_used(self):
        return 0

    def send(self, name, at, seconds=0.0, priority=0, tenant="", answer=5, **fields):
        fields.setdefault("request", [])
        tokens, urgency = int(seconds / TOKEN_S), m.Urgency(slack=1e6, gap=1, priority=priority, tenant=tenant)
        job = m.Job(
            id=name,
            stage="decode",
            fingerprint=name,
            urgency=urgency,
            length=tokens,
            tokens=tokens,
            **fields,
        )

        def reply(message):
            if isinstance(message, m.Crashed):
                self.crashes[name] = message

        async def call():
            await asyncio.sleep(at)
            await self.suspect_tracker.handle(job, Caller(None, reply))

        self.answers[name] = answer
        self.tasks.append(self.loop.create_task(call()))
        return self.tasks[-1]

    def finish(self, after):
        self.loop.run_until_complete(asyncio.sleep(after))
        self.loop.finish()


@pytest.mark.parametrize("seconds", [0.05, 2], ids=["gpu", "cpu"])
@pytest.mark.parametrize("suspect", [0, 10], ids=["urgent suspect", "low suspect"])
def test_a_trial_keeps_nobody_waiting_for_the_backlog(seconds, suspect):
    worker = Worker()
    for n in range(25):
        worker.send(f"backlog {n}", 0, seconds, priority=10)
    worker.send("suspect", seconds / 4, seconds, suspect, trial=3)
    worker.send("urgent", seconds / 2, seconds)
    worker.send("short", seconds / 2)
    worker.finish(30 * seconds)
    assert max(worker.began["urgent"], worker.began["short"]) <= 3 * seconds + 0.2
    assert len(worker.began) == 28
    assert (worker.began["suspect"] > 20 * seconds) == bool(suspect)  # a trial does not jump the queue


@pytest.mark.parametrize("backlog", [{"priority": 1, "answer": 50}, {"kv": PENDING}], ids=["full", "waits for prefill"])
def test_a_trial_holds_back_no_job_that_would_pass_those_that_wait_in_the_engine(backlog):
    worker = Worker(streams=2)
    for n in range(12):
        worker.send(f"backlog {n}", 0, **backlog)
    worker.send("poison", 0.1, trial=3)
    worker.send("new", 0.2)
    worker.finish(35)
    assert worker.began["new"] < 1 and worker.crashes["poison"].alone


def test_a_suspect_that_leaves_while_it_waits_to_be_alone_holds_nobody_back():
    worker = Worker()
    worker.send("long", 0, kv=PENDING)
    worker.loop.call_at(1, worker.send("suspect", 0.1, trial=3).cancel)
    worker.send("new", 0.2, kv=PENDING)
    worker.finish(32)
    assert worker.began.keys() == {"long", "new"}


@pytest.mark.parametrize("seed", range(12))
def test_a_crash_in_a_trial_is_blamed_on_it_alone_however_busy_the_worker(seed):
    rng, worker = random.Random(seed), Worker()
    longest = rng.choice([0.1, 2])
    for name in [*map(str, range(60)), "poison"]:
        seconds, trial = rng.choice([0, 0.04, rng.uniform(0.04, longest)]), name == "poison" or rng.random() < 0.1
        worker.send(
            name, rng.uniform(0, 8 * longest), seconds, rng.choice([-1, 0, 5]), rng.choice("ab"), trial=2 * trial
        )
    worker.finish(60 * longest)
    assert {name: crash.alone for name, crash in worker.crashes.items() if crash.suspect} == {"poison": True}


def test_a_long_trial_that_waits_to_be_alone_soon_gives_up_its_turn():
    worker = Worker()
    worker.send("long", 0, kv=PENDING)
    worker.send("suspect", 0.1, 5, trial=3)
    worker.send("new", 0.2, 0.5)
    worker.finish(40)
    assert worker.began["new"] < 2.5 and "suspect" in worker.began


def test_a_job_that_streams_no_longer_holds_its_pixels():
    worker, frames = Worker(), [bytearray(8)]
    streaming = worker.send("image", 0, answer=1000, request=frames)
    worker.loop.run_until_complete(asyncio.sleep(1))
    assert not frames and not streaming.done()
    worker.finish(0)
