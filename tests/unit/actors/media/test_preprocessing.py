"""A worker's queue for files, with preprocessors that take a second for each item, on a virtual clock."""

import asyncio
import functools
import gc
from contextlib import ExitStack, suppress
from math import inf
from pathlib import Path

import pytest

from ray_epd.actors.media.preprocessing import Preprocessed, Preprocessing
from ray_epd.actors.scheduling.meter import Meter
from ray_epd.app.planner.simulator.clock import VirtualLoop
from ray_epd.connectors import messages as m
from ray_epd.connectors.messages.media import Recipe
from ray_epd.connectors.rpc.background import Background
from ray_epd.connectors.rpc.wire import CallError


def on_a_virtual_clock(test):
    def run(**fixtures):
        with asyncio.Runner(loop_factory=VirtualLoop) as runner:
            runner.run(test(**fixtures))

    return functools.wraps(test)(run)


class Worker:
    count = 2

    def __init__(self, most_bytes=inf, engine_s=0.0):
        self._holds = Background()
        self.meter, self.read, self.ready, self.most_ready = Meter(), [], 0, 0
        self.preprocessing, self._engine, self._engine_s = (
            Preprocessing(self, self.meter, most_bytes),
            asyncio.Lock(),
            engine_s,
        )

    async def preprocess(self, work, file):
        self.read.append(Path(file.path).read_bytes())
        await asyncio.sleep(1)
        if self.read[-1] == b"unlucky":
            raise CallError("no preprocessor starts")
        return "differs" if self.read[-1] == b"lies" else Preprocessed({}, 1.0)

    def fill(self, request, results):
        return [*results]

    async def hold(self, name, link="proxy"):
        holding = self._holds.start(self.preprocessing.hold(m.HoldFile(name, [name.encode()]), link))
        await asyncio.sleep(0.001)
        return holding

    async def job(self, file, *pages, attempt="one", nbytes=1, priority=0):
        """Returns the failure, or else the time at which the engine took the job."""
        works = [m.FileWork(f"item {n}", file, Recipe("image", file, "", page=n), "", {}, 100, nbytes) for n in pages]
        job = m.Job(
            id="",
            stage="encoder",
            request=[],
            attempt=attempt,
            urgency=m.Urgency(slack=999, gap=1, priority=priority),
            files=works,
        )
        with ExitStack() as place:
            if failure := await self.preprocessing.run(job, "proxy", place, lambda _: None):
                return failure
            assert job.request == list(dict.fromkeys(work.item for work in works))
            self.ready += 1
            self.most_ready = max(self.most_ready, self.ready)
            async with self._engine:
                self.ready -= 1
                await asyncio.sleep(self._engine_s)
        return round(asyncio.get_running_loop().time())


@on_a_virtual_clock
async def test_the_tiles_of_an_image_share_one_decoding_and_the_speed_is_measured():
    await (worker := Worker()).hold("photo")
    assert await asyncio.gather(*(worker.job("photo", 0) for _ in range(17))) == [1] * 17
    assert worker.read == [b"photo"] and worker.meter.speeds.preprocess == 1 / 2 / 100


@pytest.mark.parametrize("jobs", [[[n] for n in range(40)], [range(40)]], ids=["on an encoder", "in one job"])
@on_a_virtual_clock
async def test_an_image_passes_a_long_document(jobs):
    worker = Worker()
    await worker.hold("book"), await worker.hold("photo")
    book = asyncio.gather(*(worker.job("book", *pages) for pages in jobs))
    await asyncio.sleep(0.5)
    assert await worker.job("photo", 0, attempt="two") == 2
    assert max(await book) == 21


@pytest.mark.parametrize(("most_bytes", "most_ready"), [(inf, 5), (250, 2)])
@on_a_virtual_clock
async def test_only_a_few_items_wait_for_a_slow_engine_as_pixels_and_it_never_idles(most_bytes, most_ready):
    await (worker := Worker(most_bytes, engine_s=10)).hold("file")
    ends = await asyncio.gather(*(worker.job("file", n, attempt=str(n), nbytes=100) for n in range(20)))
    assert 0 < worker.most_ready <= most_ready and max(ends) == 1 + 20 * 10


@on_a_virtual_clock
async def test_jobs_of_low_priority_that_wait_for_the_engine_leave_places_to_others():
    await (worker := Worker(engine_s=100)).hold("file")
    await worker.hold("urgent")
    jobs = [worker.job("file", n, attempt=str(n), priority=1) for n in range(9)]
    running = asyncio.gather(*jobs)
    await asyncio.sleep(10)
    assert worker.preprocessing.waiting + worker.ready == len(jobs) - 1
    urgent = asyncio.create_task(worker.job("urgent", 0))
    await asyncio.sleep(2)
    assert b"urgent" in worker.read
    await asyncio.gather(running, urgent)


@on_a_virtual_clock
async def test_a_failure_names_its_item_and_frees_its_place():
    await (worker := Worker()).hold("lies")
    for number in range(10):
        assert await worker.job("lies", number) == m.NotPreprocessed("lies", "differs")


@on_a_virtual_clock
async def test_a_file_is_kept_for_its_own_link_until_it_is_released_and_its_jobs_are_done():
    worker = Worker()
    holding, _ = await worker.hold("mine"), await worker.hold("theirs", "another proxy")
    running = asyncio.create_task(worker.job("mine", *range(6)))
    await asyncio.sleep(0.5)
    holding.cancel()
    del holding
    assert await running == 3
    for name in ("mine", "theirs"):
        with pytest.raises(CallError, match="without its file"):
            await worker.job(name, 0)


@on_a_virtual_clock
async def test_a_job_that_fails_leaves_no_file_to_the_garbage_collector():
    holding = await (worker := Worker()).hold("unlucky")
    gc.disable()
    try:
        with suppress(CallError):
            await worker.job("unlucky", 0, 1)
        holding.cancel()
        del holding
        await asyncio.sleep(1)
        assert not worker.preprocessing._files and not worker.preprocessing.waiting
    finally:
        gc.enable()
