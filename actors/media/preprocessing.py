"""Holds the files that proxies send to a worker, and has each job's files preprocessed before its turn in the engine.

A job first waits for a *place*, in the same order as for the engine. It keeps the place until the engine has its
pixels. There are about twice as many places as preprocessors. So the next items are ready when the device is, and a
long queue holds only files, which are far smaller than their pixels.
"""

import asyncio
import os
from collections.abc import Callable, Hashable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from heapq import nlargest
from pathlib import Path
from typing import Any, Literal, NoReturn, Protocol
from weakref import WeakValueDictionary, finalize

from ray_epd.actors.scheduling.engine_admission import EngineAdmission, Need
from ray_epd.actors.scheduling.meter import Meter
from ray_epd.connectors import messages as m
from ray_epd.connectors.rpc.wire import CallError, until_closed

Cause = Literal["unreadable", "differs", "crashed"]

_SHORTEST_S = 0.1  # `EngineAdmission` would let more jobs in than it has lanes if they were shorter
_QUICK_BYTES = 4 << 20  # a smaller file is copied on the event loop


class MemoryFile:
    """A file in memory that a preprocessor can open by its path, for as long as this object lives."""

    def __init__(self, name: str = "ray-epd-media") -> None:
        self._name = name

    @cached_property
    def fd(self) -> int:
        finalize(self, os.close, fd := os.memfd_create(self._name))
        return fd

    @property
    def path(self) -> str:
        return f"/proc/{os.getpid()}/fd/{self.fd}"


@dataclass(frozen=True)
class Preprocessed:
    pixels: Mapping[str, Any]  # tensors, by the name of their field
    seconds: float  # that it took one preprocessor


class Preprocessors(Protocol):
    """`processes.py` provides it, and the simulator has its own."""

    count: int  # how many items they can work on at once

    async def preprocess(self, work: m.FileWork, file: MemoryFile) -> Preprocessed | Cause: ...

    def fill(self, request: m.Frames, results: Mapping[str, tuple[m.FileWork, Preprocessed]]) -> m.Frames:
        """Returns the request with the pixels of these items, which are given by their identifiers."""


class _HeldFile:
    def __init__(self) -> None:
        self.file, self.is_whole = MemoryFile(), asyncio.Event()


class _SharedResult:
    """The pixels of one recipe. The jobs for an image's tiles share them, and they are freed after the last."""

    def __init__(self) -> None:
        self.lock = asyncio.Lock()
        self.result: Preprocessed | Cause | None = None


class Preprocessing:
    def __init__(self, preprocessors: Preprocessors, meter: Meter, most_bytes: float) -> None:
        """The jobs that have places take at most `most_bytes` of memory together, unless one alone takes more."""
        self._preprocessors, self._meter = preprocessors, meter
        self._places = EngineAdmission()
        self._places.lanes, self._places.most_held = 2 * preprocessors.count + 1, most_bytes
        self._running = asyncio.Semaphore(preprocessors.count)
        self._files: WeakValueDictionary[tuple[object, str], _HeldFile] = WeakValueDictionary()
        self._results: WeakValueDictionary[Hashable, _SharedResult] = WeakValueDictionary()
        # One attempt may take only about half of the places, so that a long video or document keeps no image out.
        # The same holds for all jobs of low priority together, which may wait long for the engine.
        self._shares: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()
        self.waiting = 0  # jobs whose pixels are not ready

    async def hold(self, message: m.HoldFile, link: object) -> NoReturn:
        """Keeps the file for the jobs that come over this link, until it is cancelled and none of them needs it."""
        if (held := self._files.get((link, message.name))) is None:
            held = self._files[link, message.name] = _HeldFile()
            await asyncio.shield(_store(held, message.data[0]))
        message.data.clear()
        await until_closed()

    async def run(
        self, job: m.Job, link: object, place: ExitStack, reply: Callable[[m.Message], None]
    ) -> m.NotPreprocessed | None:
        """Puts the pixels into `job.request`, or returns why it cannot. Close `place` once the engine has the job."""
        self.waiting += 1
        try:
            return await self._run(job, link, place, reply)
        finally:
            self.waiting -= 1

    async def _run(
        self, job: m.Job, link: object, place: ExitStack, reply: Callable[[m.Message], None]
    ) -> m.NotPreprocessed | None:
        try:
            files = [self._files[link, work.recipe.file] for work in job.files]
        except KeyError:
            raise CallError("a job has come without its file") from None
        shared = [self._results.setdefault(_result_key(job, work), _SharedResult()) for work in job.files]
        await self._take_place(job, place, reply)
        one_by_one = asyncio.Semaphore(self._preprocessors.count)  # so that other jobs get in between this one's items
        tasks = [
            asyncio.create_task(self._result(*item, one_by_one)) for item in zip(job.files, files, shared, strict=True)
        ]
        results = {}
        try:
            for index, work in enumerate(job.files):
                if not isinstance(result := await tasks[index], Preprocessed):
                    return m.NotPreprocessed(work.label, result)
                results[work.item] = work, result
        finally:
            while tasks:  # a failed task that stayed in this frame would keep the files in a reference cycle
                tasks.pop().cancel()
        job.request[:] = self._preprocessors.fill(job.request, results)
        return None

    async def _take_place(self, job: m.Job, place: ExitStack, reply: Callable[[m.Message], None]) -> None:
        if job.urgency is None:
            return
        count, clock = self._preprocessors.count, asyncio.get_running_loop().time
        share = self._shares.setdefault("" if job.urgency.priority > 0 else job.attempt, asyncio.Semaphore(count + 1))
        began, must_wait = clock(), share.locked()
        if must_wait:
            reply(m.Queued())
        await share.acquire()
        place.callback(share.release)
        if must_wait:
            reply(m.Waited(clock() - began))
        seconds = count * self._meter.speeds.preprocess * sum(work.embeddings for work in job.files)
        results = {_result_key(job, work): work for work in job.files}.values()
        nbytes = sum(work.nbytes for work in results) + sum(nlargest(count, (work.peak_bytes for work in results)))
        await self._places.take(job.urgency, Need(max(seconds, _SHORTEST_S), nbytes), (place, place), reply)

    async def _result(
        self, work: m.FileWork, held: _HeldFile, shared: _SharedResult, of_job: asyncio.Semaphore
    ) -> Preprocessed | Cause:
        await held.is_whole.wait()
        async with shared.lock:
            if shared.result is None:
                async with of_job, self._running:
                    shared.result = await self._preprocessors.preprocess(work, held.file)
                if isinstance(shared.result, Preprocessed):
                    self._meter.preprocessed(shared.result.seconds / self._preprocessors.count, work.embeddings)
            return shared.result


def _result_key(job: m.Job, work: m.FileWork) -> Hashable:
    return job.attempt, work.recipe, work.outline, work.segment


async def _store(held: _HeldFile, data: bytearray) -> None:
    try:
        if len(data) > _QUICK_BYTES:
            await asyncio.to_thread(Path(held.file.path).write_bytes, data)
        elif data:  # a simulated file has none
            Path(held.file.path).write_bytes(data)
    finally:
        held.is_whole.set()
