"""What a worker does for each call: runs jobs on its engine, and answers for the KV that they hold."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack, ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Protocol

from ray_epd.actors.embeddings import Embeddings
from ray_epd.actors.ranks import Ranks
from ray_epd.connectors import messages as m
from ray_epd.connectors.background import Background
from ray_epd.connectors.wire import Caller, CallError, Link

HOLD_LIMIT_S = 600.0  # how long prefilled KV waits for its decode worker

Steps = asyncio.Queue[m.Output | m.HeldKV | m.Loaded | CallError]
Reply = Callable[[m.Message], None]


class Engine(Protocol):
    engines: tuple[int, ...]  # more than one in a data-parallel group

    def run(
        self, job: m.Job, engine: int, embeddings: Mapping[str, m.Extent]
    ) -> AbstractAsyncContextManager[Steps]: ...
    async def release(self, job: str, engine: int) -> None: ...
    def status(self) -> m.WorkerStatus: ...


@dataclass
class _Open:
    engine: int
    reply: Reply
    holds_kv: bool = False
    early_kv: ExitStack = field(default_factory=ExitStack)
    ended: asyncio.Event = field(default_factory=asyncio.Event)


class Jobs:
    engine: Engine  # set once it has started; its ranks call before that

    def __init__(self, *, prefetch: bool = False, spans_nodes: bool = False) -> None:
        self.ranks = Ranks()
        self._prefetch = prefetch
        self._embeddings = Embeddings(self.ranks, inline=spans_nodes)
        self._open: dict[str, _Open] = {}
        self._settling = Background()

    async def handle(self, message: m.Message, caller: Caller) -> m.Message | None:
        match message:
            case m.Job():
                return await self._run(message, caller.reply)
            case m.Confirm(job=job) if job in self._open and self._open[job].holds_kv:
                return message
            case m.AwaitJobs(jobs=jobs):
                await asyncio.gather(*(self._open[job].ended.wait() for job in jobs if job in self._open))
            case m.GetRanks(engine=engine):
                return self.ranks.of(engine)
            case m.Loaded():
                self._loaded(message, caller.link)
            case m.Rank() | m.Exporter():
                self.ranks.add(message, caller.link)
            case m.GetStatus():
                return self.engine.status()
        return None

    async def _run(self, job: m.Job, reply: Reply) -> m.Message | None:
        async with AsyncExitStack() as held:
            state = held.enter_context(self._opened(job, reply))
            embeddings = await self._embeddings.borrow(held, job)
            if missing := job.borrow.keys() - embeddings.keys():
                return m.Missing(tuple(missing))
            if job.publish:
                held.push_async_callback(self._embeddings.forget, job)
            if self._prefetch and job.kv and job.pool:
                prefetch = m.Prefetch(job.id, job.kv, job.pool)
                if (loaded := await self.ranks.prefetch(state.early_kv, state.engine, prefetch)).error is None:
                    reply(loaded)  # if not, prefill goes on holding the pages, and the ranks read them when they can
            steps = await held.enter_async_context(self.engine.run(job, state.engine, embeddings))
            step = await _next(steps)
            state.early_kv.close()
            if job.publish:
                reply(await self._embeddings.publish(held, job))
            if isinstance(step, m.HeldKV):
                state.holds_kv = True
                held.callback(setattr, state, "holds_kv", False)  # before the engine lets the pages go
                reply(step)
                await asyncio.sleep(HOLD_LIMIT_S)
                return None
            while True:  # the caller closes the job, once it has leased what was published
                reply(step)
                step = await _next(steps)

    @contextmanager
    def _opened(self, job: m.Job, reply: Reply) -> Iterator[_Open]:
        engines = self.engine.engines
        engine = job.engine if job.engine in engines else None
        if engine is None:
            load = Counter(other.engine for other in self._open.values()) if len(engines) > 1 else Counter()
            engine = min(engines, key=load.__getitem__)
        state = self._open[job.id] = _Open(engine, reply)
        try:
            with state.early_kv:
                yield state
        finally:
            self._open.pop(job.id).ended.set()

    def _loaded(self, report: m.Loaded, rank: Link) -> None:
        if (gathered := self.ranks.gather(report, rank)) is None:
            return
        loaded, engine = gathered
        if (state := self._open.get(loaded.job)) and (loaded.tokens or loaded.error):
            state.reply(loaded)
        if loaded.error:
            self._settling.start(self._release_when_settled(loaded, engine))

    async def _release_when_settled(self, loaded: m.Loaded, engine: int) -> None:
        if loaded.unsettled:
            await self.ranks.settled(engine)
        await self.engine.release(loaded.job, engine)


async def _next(steps: Steps) -> m.Message:
    if isinstance(step := await steps.get(), CallError):
        raise step
    return step
