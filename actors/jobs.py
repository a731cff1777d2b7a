"""What a worker does for each call: runs jobs on its engine, and answers for the KV that they hold."""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from typing import Protocol

from ray_epd.actors.embeddings import Embeddings
from ray_epd.actors.ranks import Ranks
from ray_epd.connectors import messages as m
from ray_epd.connectors.mooncake import SETTLE_S
from ray_epd.connectors.wire import Caller, CallError, Link

HOLD_LIMIT_S = 600.0  # how long prefilled KV waits for its decode worker

Steps = asyncio.Queue[m.Output | m.HeldKV | CallError]


class Engine(Protocol):
    def run(self, job: m.Job, embeddings: Mapping[str, m.Extent]) -> AbstractAsyncContextManager[Steps]: ...
    async def release(self, job: str, engine: int) -> None: ...
    async def ping(self) -> None: ...
    def status(self) -> m.WorkerStatus: ...


class Jobs:
    engine: Engine  # set once it has started; its ranks call before that

    def __init__(self) -> None:
        self.ranks = Ranks()
        self._embeddings = Embeddings(self.ranks)
        self._holding: set[str] = set()
        self._replies: dict[str, Callable[[m.Message], None]] = {}
        self._settling: set[asyncio.Task[None]] = set()

    async def handle(self, message: m.Message, caller: Caller) -> m.Message | None:
        match message:
            case m.Job():
                return await self._run(message, caller.reply)
            case m.Confirm(job=job) if job in self._holding:
                return message
            case m.GetRanks(engine=engine):
                return self.ranks.of(engine)
            case m.Loaded():
                self._loaded(message, caller.link)
            case m.Rank() | m.Exporter():
                self.ranks.add(message, caller.link)
            case m.GetStatus():
                await self.ranks.ping()
                return self.engine.status()
        return None

    async def _run(self, job: m.Job, reply: Callable[[m.Message], None]) -> m.Message | None:
        async with AsyncExitStack() as held:
            embeddings = await self._embeddings.borrow(held, job)
            if missing := job.borrow.keys() - embeddings.keys():
                return m.Missing(tuple(missing))
            if job.publish:
                held.push_async_callback(self._embeddings.forget, job)
            self._replies[job.id] = reply
            held.callback(self._replies.pop, job.id)
            steps = await held.enter_async_context(self.engine.run(job, embeddings))
            step = await _next(steps)
            if job.publish:
                reply(await self._embeddings.publish(held, job))
            if isinstance(step, m.HeldKV):
                self._holding.add(job.id)
                held.callback(self._holding.remove, job.id)
                reply(step)
                await asyncio.sleep(HOLD_LIMIT_S)
                return None
            while True:  # the caller closes the job, once it has leased what was published
                reply(step)
                step = await _next(steps)

    def _loaded(self, report: m.Loaded, rank: Link) -> None:
        if (gathered := self.ranks.gather(report, rank)) is None:
            return
        loaded, engine = gathered
        if reply := self._replies.get(loaded.job):
            reply(loaded)
        if loaded.error:
            task = asyncio.create_task(self._release_when_settled(loaded, engine))
            self._settling.add(task)
            task.add_done_callback(self._settling.discard)

    async def _release_when_settled(self, loaded: m.Loaded, engine: int) -> None:
        await asyncio.sleep(SETTLE_S if loaded.unsettled else 0)
        await self.engine.release(loaded.job, engine)


async def _next(steps: Steps) -> m.Output | m.HeldKV:
    if isinstance(step := await steps.get(), CallError):
        raise step
    return step
