"""What docs/scheduling.md promises of a worker's queue, for random jobs on a virtual clock."""

import asyncio
import random
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import accumulate
from math import exp, inf, log

import pytest

from ray_epd.actors.scheduling.engine_admission import EngineAdmission, Need
from ray_epd.app.planner.simulator.clock import VirtualLoop
from ray_epd.connectors import messages as m

SHARE = 0.05  # that work which is passed over may take
IN_ENGINE_S = 0.1  # of work, besides one job
SIZES = {"gpu": (0.002, 0.5), "cpu": (0.1, 20), "both": (0.002, 20)}  # the shortest and the longest job, in seconds


@dataclass(eq=False)
class Job:
    seconds: float
    tenant: str = ""
    priority: int = 0
    held: int = 0  # tokens of KV, which it holds until `hold` seconds after it is computed
    hold: float = 0.0
    slack: float = inf
    arrived: float = inf
    began: float = inf
    yields: bool = False


class Worker:
    """Its engine computes one job after the other."""

    def __init__(self, seed, sizes):
        self.rng, self.loop, self.admission, self.engine = (
            random.Random(seed),
            VirtualLoop(),
            EngineAdmission(),
            asyncio.Lock(),
        )
        self.shortest, self.longest = sizes
        self.jobs, self.tasks = [], []

    def size(self):
        return exp(self.rng.uniform(log(self.shortest), log(self.longest)))

    async def do(self, job):
        job.arrived = self.loop.now
        self.jobs.append(job)
        urgency = m.Urgency(slack=job.slack, gap=1, priority=job.priority, tenant=job.tenant, yields=job.yields)
        with ExitStack() as until_end:
            with ExitStack() as until_computed:
                await self.admission.take(
                    urgency, Need(job.seconds, job.held), (until_computed, until_end), lambda _: None
                )
                async with self.engine:
                    job.began = self.loop.now
                    await asyncio.sleep(job.seconds)
            await asyncio.sleep(job.hold)

    def send(self, job, at=0.0):
        self.loop.call_at(at, lambda: self.tasks.append(self.loop.create_task(self.do(job))))
        return job

    def flood(self, size=None, at=0.0, **fields):
        """From that time on, such jobs are always waiting. They are of about that size, or else of all sizes."""

        async def client():
            await asyncio.sleep(at)
            while True:
                await self.do(Job(self.rng.uniform(size, 1.2 * size) if size else self.size(), **fields))

        clients = 4 + int(IN_ENGINE_S / (size or self.shortest))
        self.tasks += [self.loop.create_task(client()) for _ in range(clients)]

    def run(self, seconds):
        self.loop.run_until_complete(asyncio.sleep(seconds))

    def used(self, since=0.0, **fields):
        """The seconds that the engine has spent on such jobs."""
        jobs = (job for job in self.jobs if fields.items() <= vars(job).items())
        return sum(max(0, min(job.began + job.seconds, self.loop.now) - max(job.began, since)) for job in jobs)


@pytest.fixture(params=list(enumerate(SIZES)), ids=str)
def worker(request):
    seed, kind = request.param
    yield (worker := Worker(seed, SIZES[kind]))
    worker.loop.finish()


def sizes_far_apart(worker, count):
    """The longest, one that is up to 200 times shorter, and random ones between them."""
    least = max(worker.shortest, worker.longest / 200)
    sizes = [worker.longest / 1.2, least, *(max(least, worker.size() / 1.2) for _ in range(count - 2))]
    return worker.rng.sample(sizes, count)


@pytest.mark.parametrize("priority", [0, 3])
def test_tenants_share_equally_whatever_has_waited_at_another_priority(worker, priority):
    joined, (first, second, third) = 15 * worker.longest, sizes_far_apart(worker, 3)
    worker.flood(first, tenant="early", priority=priority or worker.rng.choice([0, -7]))
    worker.flood(second, at=joined, tenant="late", priority=priority)
    for tenant in ("third", worker.rng.choice(["early", "late"])):
        worker.flood(third, tenant=tenant, priority=priority + worker.rng.randint(1, 9))
    worker.run(2 * joined)
    early, late = (
        sum(worker.used(joined, tenant=tenant, priority=p) for p in {priority, priority or -7})
        for tenant in ("early", "late")
    )
    assert abs(early - late) <= 3 * worker.longest and early + late >= (1 - SHARE) * joined - 2 * worker.longest


def test_tenants_share_equally_whether_or_not_their_jobs_hold_kv(worker):
    worker.admission.most_held = 10**6
    for tenant, size, held in zip("abc", sizes_far_apart(worker, 3), (0, 100, 100), strict=True):
        worker.flood(size, tenant=tenant, held=held)
    worker.run(30 * worker.longest)
    used = [worker.used(tenant=tenant) for tenant in "abc"]
    assert max(used) - min(used) <= 2 * worker.longest


def test_tenants_share_the_room_for_kv_when_that_is_what_they_wait_for(worker):
    """The prompts of one are cached, so they cost the engine nothing."""
    worker.admission.most_held = 100
    for _ in range(200):
        worker.send(Job(0, "cached", held=50, hold=1))
        worker.send(Job(min(0.2, worker.size()), "new", held=50, hold=1))
    worker.run(50)
    started = [job.tenant for job in worker.jobs if job.began < inf]
    assert started.count("new") == pytest.approx(started.count("cached"), rel=0.25)


@pytest.mark.parametrize(
    ("urgent", "other"),
    [
        ({}, {"priority": 10}),
        ({"held": 9}, {"priority": 10, "tenant": "b"}),
        ({}, {"priority": 10, "held": 9}),
        ({"priority": 1}, {"priority": 2}),
        ({"priority": -1}, {"priority": 0}),
        ({}, {"slack": -1}),
    ],
    ids=str,
)
def test_work_that_is_passed_over_gets_a_twentieth_of_the_time(worker, urgent, other):
    small, large = sorted(worker.rng.uniform(worker.longest / 40, worker.longest) * part for part in (0.1, 0.8))
    sizes = worker.rng.choice([(large / 20, large), (large, small)])
    worker.flood(sizes[0], **urgent)
    worker.flood(sizes[1], at=1e-6, **other)
    worker.run(seconds := 70 * large)
    assert 0.9 * SHARE * seconds - 1.3 * large <= worker.used(**other) <= SHARE * seconds + IN_ENGINE_S


def test_many_low_priorities_together_get_no_more_than_one(worker):
    worker.flood(worker.longest / 10)
    for priority in range(1, 30):
        for _ in range(3):
            worker.send(Job(worker.size(), worker.rng.choice("abc"), priority), at=1e-6)
    worker.run(seconds := 100 * worker.longest)
    assert 0 < seconds - worker.used(priority=0) <= SHARE * seconds + IN_ENGINE_S


def test_an_urgent_job_waits_for_at_most_two_of_low_priority(worker):
    """Urgent jobs alone would keep the worker half busy. Each also waits for those of them that came earlier."""
    worker.admission.most_held, rng, size = 10**6, worker.rng, max(worker.shortest, worker.longest / 100)
    for tenant, priority, held in [("", 10, 0), ("b", 1, 9)]:
        worker.flood(worker.longest / 1.2, tenant=tenant, priority=priority, held=held)
        worker.flood(tenant=tenant, priority=priority)
    times = accumulate(rng.expovariate(0.5 / size) for _ in range(1000))
    urgent = [worker.send(Job(size, held=rng.choice([0, 9])), at) for at in times]
    worker.run(2000 * size + 10 * worker.longest)
    low = [job for job in worker.jobs if job.priority and job.began < inf]
    for job in urgent:
        delay = sum(
            max(0, min(other.began + other.seconds, job.began) - max(other.began, job.arrived)) for other in low
        )
        assert job.began < inf and delay <= 2 * worker.longest + IN_ENGINE_S
    assert max(job.began - job.arrived for job in urgent) <= 2.5 * worker.longest + IN_ENGINE_S


@pytest.mark.parametrize(
    "fields",
    [{"priority": 9}, {"slack": -1}, {"priority": 9, "held": 100}, {"held": 100, "tenant": "a"}],
    ids=["low", "late", "low and needs all room", "needs all room"],
)
def test_the_longest_job_waits_for_about_twenty_times_its_length(worker, fields):
    worker.admission.most_held = 100
    worker.flood(worker.longest / 20, held=20, hold=min(worker.longest, 1) / 20)
    if "held" in fields:
        worker.flood(worker.longest / 20, tenant="a")
    job = worker.send(Job(worker.longest, **fields), at=worker.longest)
    worker.run(26 * worker.longest)
    assert job.began < inf


def test_jobs_that_hold_no_kv_keep_the_promises_while_others_wait_for_room(worker):
    worker.admission.most_held = 100
    for _ in range(2):
        worker.send(Job(worker.shortest, "stuck", held=100, hold=inf))
    for tenant, size in zip("ab", sizes_far_apart(worker, 2), strict=True):
        worker.flood(size, at=1e-6, tenant=tenant)
    worker.flood(worker.longest / 4, at=2e-6, tenant="low", priority=1)
    worker.run(seconds := 30 * worker.longest)
    assert abs(worker.used(tenant="a") - worker.used(tenant="b")) <= 3 * worker.longest
    assert 0 < worker.used(tenant="low") <= SHARE * seconds + IN_ENGINE_S
    assert worker.used() == pytest.approx(seconds)


def test_every_job_is_computed_unless_it_leaves_and_nothing_stays_held(worker):
    rng, worker.admission.most_held = worker.rng, 100
    for _ in range(300):
        fields = rng.choice("abc"), rng.randint(-2, 40), rng.choice([0, 0, 10, 60, 500]), worker.size(), worker.size()
        worker.send(Job(rng.choice([0, worker.size()]), *fields), at=rng.uniform(0, 10 * worker.longest))
    worker.run(10 * worker.longest)
    left = rng.sample(range(300), 100)
    for index in left:
        worker.tasks[index].cancel()
        worker.run(worker.size())
    worker.run(600 * worker.longest)
    assert all(job.began < inf for index, job in enumerate(worker.jobs) if index not in left)
    assert all(task.cancelled() or task.result() is None for task in worker.tasks) and not worker.admission.waiting
    last = worker.send(Job(1, held=100), worker.loop.now)
    worker.run(1)
    assert last.began == last.arrived


def longest_urgent_wait(worker):
    worker.loop.finish()
    return max(job.began - job.arrived for job in worker.jobs if not job.priority and job.began < inf)


def test_urgent_jobs_wait_only_briefly_for_the_room_that_a_low_priority_one_needs():
    worker = Worker(0, SIZES["gpu"])
    worker.admission.most_held = 100
    worker.send(Job(0.1, "b", 10, held=30, hold=30))
    worker.flood(0.05, held=2, at=0.001)
    large = worker.send(Job(0.3, "b", 10, held=80), at=0.01)
    worker.run(40)
    assert longest_urgent_wait(worker) < 2.5 and 30 < large.began < 32


def test_time_that_was_saved_for_a_large_job_is_not_spent_on_a_burst_of_small_ones():
    worker = Worker(0, SIZES["gpu"])
    worker.flood(0.2)
    worker.send(Job(20, "b", 10), at=0.01)
    for _ in range(300):
        worker.send(Job(0.2, "c", 5), at=380)
    worker.run(410)
    assert longest_urgent_wait(worker) < 1.5


def test_small_jobs_that_pass_a_large_one_take_only_their_own_time_from_its_savings():
    worker = Worker(0, SIZES["gpu"])
    worker.flood(0.2)
    large = worker.send(Job(1, "b", 10), at=0.01)
    for second in range(5, 40, 5):
        worker.send(Job(0.05, "c", 5), at=second)
    worker.run(60)
    worker.loop.finish()
    assert large.began < 45


@pytest.mark.parametrize("size", [0.02, 0.3, 2])
def test_a_device_has_two_full_steps_of_work_in_hand_and_little_more(size):
    worker, in_hand = Worker(0, SIZES["gpu"]), []
    worker.admission.step_s = 0.2
    for _ in range(60):
        worker.send(Job(size))
    for _ in range(50):
        worker.run(size * 0.6)
        in_hand.append((60 - worker.admission.waiting) * size - worker.used())
    worker.loop.finish()
    assert min(in_hand) > 0.37 and max(in_hand) < 0.41 + size


@pytest.mark.parametrize("segment_s", [0.016, 0.3])
def test_an_image_waits_for_one_segment_of_a_video_and_the_engine_never_idles(segment_s):
    worker = Worker(0, SIZES["gpu"])
    worker.admission.step_s = 0.1
    segments = [worker.send(Job(segment_s, slack=400, yields=True)) for _ in range(100)]
    images = [worker.send(Job(0.002, slack=2), at=segment_s * 7.13 * n) for n in range(1, 12)]
    worker.run(60)
    worker.loop.finish()
    assert max(image.began - image.arrived for image in images) <= segment_s + 0.012
    assert segments[-1].began == pytest.approx(99 * segment_s + 11 * 0.002)
