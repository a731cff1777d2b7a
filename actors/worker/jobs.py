"""What a worker does for each call: runs jobs on its engine, and answers for the KV that they hold."""

import asyncio
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack, ExitStack, aclosing, contextmanager
from dataclasses import dataclass, field
from typing import Protocol

from msgspec.structs import replace

from ray_epd.actors import metrics
from ray_epd.actors.engine.description import describe
from ray_epd.actors.engine.speeds import Meter
from ray_epd.actors.worker.embeddings import Embeddings
from ray_epd.actors.worker.occupancy import Occupancy
from ray_epd.actors.worker.pool_access import PoolAccess
from ray_epd.actors.worker.prefill_progress import GrowingKV
from ray_epd.actors.worker.prefix_leases import Prefixes
from ray_epd.actors.worker.ranks import Ranks
from ray_epd.connectors import messages as m
from ray_epd.connectors.records import EngineFacts, Family
from ray_epd.connectors.rpc.background import Background
from ray_epd.connectors.rpc.wire import Caller, Inbox, Link, UnknownMessageError, expect

HOLD_LIMIT_S = 600.0  # how long prefilled KV waits for its decode worker


class Engine(Protocol):
    engines: tuple[int, ...]  # more than one in a data-parallel group

    def run(
        self, job: m.Job, engine: int, embeddings: Mapping[str, m.Extent], pages: Mapping[str, m.Extent]
    ) -> AbstractAsyncContextManager[Inbox]: ...
    async def release(self, job: str, engine: int) -> None: ...
    def status(self) -> m.WorkerStatus: ...
    def facts(self) -> EngineFacts: ...
    def metrics(self) -> list[Family]: ...


@dataclass
class _OpenJob:
    engine: int
    caller: Caller
    tokens: int  # of its prompt, until they are computed
    holds_kv: bool = False
    kv: GrowingKV = field(default_factory=GrowingKV)
    until_computed: ExitStack = field(default_factory=ExitStack)  # holds KV that came early, and cached pages
    ended: asyncio.Event = field(default_factory=asyncio.Event)


class Jobs:
    engine: Engine  # set once it has started; its ranks call before that

    def __init__(self, *, prefetch: bool = False, spans_nodes: bool = False) -> None:
        self.ranks = Ranks()
        self._prefetch = prefetch
        self.meter = Meter()
        pools = PoolAccess(self.meter)
        self.embeddings = Embeddings(self.ranks, pools)
        self.prefixes = Prefixes(pools, self.meter, near_pool=not spans_nodes)
        self._open: dict[str, _OpenJob] = {}
        self._settling = Background()
        self._occupancy = Occupancy()

    async def handle(self, message: m.Message, caller: Caller) -> m.Message | None:
        """Every call to a worker arrives here. `connectors/messages` says what each one means."""
        match message:
            # From proxies and the fleet
            case m.Job():
                return await self._run(message, caller)
            case m.Follow():
                await self._report(caller)
            case m.GetStatus():
                return replace(self.engine.status(), usage=self._occupancy.read())
            case m.GetMetrics():
                busy = self._occupancy.read().busy_seconds
                ours = metrics.single("epd:worker_busy_seconds_total", "Time in which the engine had work.", busy)
                return m.Metrics([*self.engine.metrics(), ours])
            case m.Describe():
                ranks = self.ranks.of(0).ranks or self.prefixes.ranks.of(0).ranks
                return await asyncio.to_thread(describe, self.engine.facts(), [rank.layout for rank in ranks])
            case m.Drain():
                while self._open:
                    await next(iter(self._open.values())).ended.wait()

            # From the ranks of a decode worker
            case m.GetRanks(engine=engine):
                return self.ranks.of(engine)
            case m.AwaitKV(job=job):
                return await self._open[job].kv.follow(caller) if job in self._open else None
            case m.Confirm(job=job):
                return m.Confirmed() if job in self._open and self._open[job].holds_kv else None

            # From our own engine: KV, then cached prefixes, then embeddings
            case m.Rank() | m.Exporter() | m.Importer():
                self.ranks.add(message, caller.link)
            case m.Computed():
                self._computed(message, caller.link)
            case m.Loaded():
                self._loaded(message, caller.link)
            case m.AwaitJobs(jobs=jobs):
                await asyncio.gather(*(self._open[job].ended.wait() for job in jobs if job in self._open))
            case m.JoinPrefixRanks():
                return await self.prefixes.join(message, caller.link)
            case m.CacheShape(spec=spec):
                await self.prefixes.learn_spec(spec)
            case m.CacheChanged():
                self.prefixes.cache_changed(message)
            case m.PrefixLoaded():
                self._prefix_loaded(message, caller.link)
            case m.Save():
                await self.prefixes.save(message, caller.link)
            case m.FetchEmbeddings():
                return await self.embeddings.fetch(message)
            case m.ReadEmbedding():
                return self.embeddings.read(message)
            case _:
                raise UnknownMessageError(message)
        return None

    async def _run(self, job: m.Job, caller: Caller) -> m.Message | None:
        reply, clock = caller.reply, asyncio.get_running_loop().time
        self.prefixes.pool = job.pool or self.prefixes.pool
        if job.token_seconds:
            self.meter.assume(job.token_seconds)
        async with AsyncExitStack() as held:
            state = held.enter_context(self._opened(job, caller))
            embeddings = await self.embeddings.borrow(held, job, state.engine)
            if missing := job.borrow.keys() - embeddings.keys():
                return m.Missing(tuple(missing))
            if job.publish:
                held.push_async_callback(self.embeddings.forget, job)
            if self._prefetch and isinstance(job.kv, m.HeldKV) and job.pool:
                prefetch = m.Prefetch(job.id, job.kv, job.pool)
                if (loaded := await self.ranks.prefetch(state.until_computed, state.engine, prefetch)).error is None:
                    reply(loaded)  # if not, prefill goes on holding the pages, and the ranks read them when they can
            pages, began = await self.prefixes.borrow(state.until_computed, job), clock()
            steps = await held.enter_async_context(self.engine.run(job, state.engine, embeddings, pages))
            reads_along = isinstance(job.kv, m.PendingKV)  # so it is prefill that it waits for
            with self._occupancy.job("computing", counts=not reads_along):
                step = expect(m.Message, await steps.next(timeout=None))
                computed = await self.embeddings.computed(job)
            if job.stage == "encoder":
                self.meter.encoded(began, clock(), job.tokens)
            state.until_computed.close()
            state.tokens = 0
            self.prefixes.feed.update()
            if job.publish:
                reply(await self.embeddings.publish(held, job, computed, clock() - began))
            if isinstance(step, m.Prefilled):
                state.holds_kv = True
                held.callback(setattr, state, "holds_kv", False)  # before the engine lets the pages go
                state.kv.end(step)
                reply(step)
                await asyncio.sleep(HOLD_LIMIT_S)
                return None
            reply(step)
            with self._occupancy.job("streaming", counts=job.stage == "decode"):
                await steps.drain(reply)  # the caller closes the job, once it has leased what was published
            return None

    @contextmanager
    def _opened(self, job: m.Job, caller: Caller) -> Iterator[_OpenJob]:
        engines = self.engine.engines
        engine = job.engine if job.engine in engines else None
        if engine is None:
            load = Counter(other.engine for other in self._open.values()) if len(engines) > 1 else Counter()
            engine = min(engines, key=load.__getitem__)
        state = self._open[job.id] = _OpenJob(engine, caller, job.tokens)
        self.prefixes.feed.update()
        try:
            with state.until_computed:
                yield state
        finally:
            self._open.pop(job.id).ended.set()
            state.kv.end(None)
            self.prefixes.feed.update()

    async def _report(self, proxy: Caller) -> None:
        """A proxy counts its own jobs, and sooner than we can."""
        last = None
        async with aclosing(self.prefixes.feed.changes()) as changes:
            async for held, gone in changes:
                others = [state.tokens for state in self._open.values() if state.caller.link is not proxy.link]
                if (
                    report := m.Report(
                        held=held, gone=gone, speeds=self.meter.speeds, tokens=sum(others), jobs=len(others)
                    )
                ) != last or held:
                    proxy.reply(last := report)

    def _computed(self, chunk: m.Computed, rank: Link) -> None:
        if (state := self._open.get(chunk.job)) is None:
            return
        first = state.kv.so_far is None
        state.kv.grow(chunk, rank, len(self.ranks.of(state.engine).ranks))
        if first and state.kv.so_far:
            state.caller.reply(state.kv.so_far)

    def _loaded(self, part: m.Loaded, rank: Link) -> None:
        if (gathered := self.ranks.gather(part, rank)) is None:
            return
        loaded, engine = gathered
        if (state := self._open.get(loaded.job)) and (loaded.error or not loaded.from_spool):
            state.caller.reply(loaded)
        if loaded.error:
            self._settling.start(self._release_when_settled(loaded, engine))
        else:
            self.meter.crossed(loaded.seconds - loaded.waited, loaded.nbytes)

    def _prefix_loaded(self, part: m.PrefixLoaded, rank: Link) -> None:
        if (gathered := self.prefixes.ranks.gather(part, rank)) is None:
            return
        loaded, _ = gathered
        if state := self._open.get(loaded.job):
            state.caller.reply(loaded)
        self.meter.copied(loaded)

    async def _release_when_settled(self, loaded: m.Loaded, engine: int) -> None:
        if loaded.unsettled:
            await self.ranks.settled(engine)
        await self.engine.release(loaded.job, engine)
