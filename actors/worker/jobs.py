"""Handles each call to a worker: runs jobs on its engine, and answers questions about the KV that they hold."""

import asyncio
import os
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, ExitStack, aclosing, contextmanager
from dataclasses import dataclass, field
from math import inf
from typing import Protocol

from msgspec.structs import replace

from ray_epd.actors import metrics
from ray_epd.actors.engine.description import describe
from ray_epd.actors.media.preprocessing import Preprocessing
from ray_epd.actors.scheduling.engine_admission import EngineAdmission, Need
from ray_epd.actors.scheduling.gang_margin import GangMargin
from ray_epd.actors.scheduling.meter import Meter
from ray_epd.actors.scheduling.step_fit import FEW_TOKENS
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
from ray_epd.connectors.step_time import EFFICIENT_STEP, Work, attention_pairs

HOLD_LIMIT_S = 600.0  # how long prefilled KV waits for its decode worker


class Engine(Protocol):
    """What jobs need of vLLM. `actors/engine/client.py` provides it, so nothing here imports vLLM."""

    def run(
        self, job: m.Job, embeddings: Mapping[str, m.Extent], pages: Mapping[str, m.Extent]
    ) -> AbstractAsyncContextManager[Inbox]:
        """Adds the job to the engine, and yields its results. Leaving the block aborts it and frees its pages."""

    async def release(self, job: str) -> None:
        """Lets the engine reuse the pages of a failed load. Safe only once no copy can write to them."""

    def status(self) -> m.WorkerStatus: ...
    def cache_used(self) -> float: ...
    def facts(self) -> EngineFacts: ...
    def metrics(self) -> list[Family]: ...


@dataclass
class _OpenJob:
    caller: Caller
    burden: m.Burden
    holds_kv: bool = False  # prefill has finished, and its pages are not yet released
    fetched: m.Gathered = field(default_factory=m.Gathered)  # for its cached pages
    kv: GrowingKV = field(default_factory=GrowingKV)
    # Released once the prompt is computed: the job's turn, its prefetched KV, and its leases on cached pages.
    until_computed: ExitStack = field(default_factory=ExitStack)
    until_end: ExitStack = field(default_factory=ExitStack)
    ended: asyncio.Event = field(default_factory=asyncio.Event)


class Jobs:
    engine: Engine  # set once the engine has started; its ranks call `handle` before that
    preprocessing: Preprocessing | None = None  # set likewise, if the model takes media

    def __init__(self, *, prefetch: bool = False, spans_nodes: bool = False) -> None:
        self.ranks = Ranks()
        # Set to `SuspectTracker.admit`, which holds jobs back so that the suspect of a crash can start alone.
        self.admit: Callable[[m.Job], Awaitable[None]] | None = None
        self._prefetch = prefetch
        self.meter, self.admission = Meter(), EngineAdmission()
        self.step_tokens = 0  # the most tokens in one step; stays 0 on a CPU
        self.kv_tokens = inf  # the capacity of the engine's KV cache
        self._itl_target_s = 0.0  # the ITL target that the last job brought
        self._gang_gap, self._gang_margin = 0.0, GangMargin()  # likewise its `gang_gap`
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
            case m.HoldFile() if self.preprocessing:
                await self.preprocessing.hold(message, caller.link)
            case m.Follow():
                await self._report(caller)
            case m.GetStatus():
                status = self.engine.status()
                queued = self.admission.waiting + (self.preprocessing.waiting if self.preprocessing else 0)
                return replace(status, waiting=status.waiting + queued, usage=self._occupancy.read())
            case m.GetMetrics():
                busy = self._occupancy.read().busy_seconds
                ours = metrics.single("epd:worker_busy_seconds_total", "Time in which the engine had work.", busy)
                return m.Metrics([*self.engine.metrics(), ours])
            case m.GetSpeeds():
                chunk, cores = self.engine.facts().chunk, len(os.sched_getaffinity(0))
                return m.Measured(self.meter.speeds, self.meter.unhindered, chunk, cores)
            case m.Describe():
                ranks = self.ranks.with_kv or self.prefixes.ranks.with_kv
                return await asyncio.to_thread(describe, self.engine.facts(), [rank.layout for rank in ranks])
            case m.Drain():
                while self._open:
                    await next(iter(self._open.values())).ended.wait()

            # From the ranks of a decode worker
            case m.GetRanks():
                return m.RankList(self.ranks.with_kv)
            case m.AwaitKV(job=job):
                return await self._open[job].kv.follow(caller) if job in self._open else None
            case m.Checksum(endpoint=endpoint):
                return await self.ranks.by_endpoint[endpoint].call(message, timeout=None)
            case m.Confirm(job=job):
                return m.Confirmed() if job in self._open and self._open[job].holds_kv else None

            # From our own engine: its steps, KV, then cached prefixes, then embeddings
            case m.Stepped(steps=steps):
                pace = self.stepped(steps)
                self._load_changed()
                return pace
            case m.Rank() | m.Exporter() | m.Importer():
                self.ranks.add(message, caller.link)
            case m.Computed():
                self._computed(message, caller.link)
            case m.Loaded():
                self._loaded(message)
            case m.AwaitJobs(jobs=jobs):
                await asyncio.gather(*(self._open[job].ended.wait() for job in jobs if job in self._open))
            case m.JoinPrefixRanks():
                return await self.prefixes.join(message, caller.link)
            case m.CacheShape(spec=spec):
                await self.prefixes.learn_spec(spec)
            case m.CacheChanged():
                self.prefixes.cache_changed(message)
            case m.PrefixLoaded():
                self._prefix_loaded(message)
            case m.Save():
                await self.prefixes.save(message, caller.link)
            case m.FetchEmbeddings():
                return await self.embeddings.fetch(message)
            case m.ReadEmbedding():
                return self.embeddings.read(message)
            case _:
                raise UnknownMessageError(message)
        return None

    def stepped(self, steps: Sequence[tuple[Work, float]]) -> m.Pace:
        """Records the engine's steps, and returns what it needs to size the next ones."""
        self.meter.stepped(steps)
        if self._gang_gap and self._gang_gap == self._itl_target_s:  # a gang that only prefills has no ITL to keep
            self._gang_margin.stepped(steps, self._itl_target_s)
        return m.Pace(self._gang_margin.applied_to(self.meter.speeds), self._itl_target_s)

    async def _run(self, job: m.Job, caller: Caller) -> m.Message | None:
        """Gathers what the job needs, has the engine compute its prompt, and then holds the KV or streams the answer.

        `m.Job` lists the replies. Those about KV that is loaded or computed come from the ranks, through `handle`, and
        `Crashed` comes from `suspect_tracker.py`. When the caller closes the job, this coroutine is cancelled, and
        `held` frees all of the job's resources.
        """
        clock = asyncio.get_running_loop().time
        # The worker learns from its jobs where its pool is, what the ITL target is, and how fast its peers are.
        self.prefixes.pool = job.pool or self.prefixes.pool
        self._itl_target_s = job.urgency.gap if job.urgency else self._itl_target_s
        self._gang_gap = job.gang_gap
        if job.speeds:
            self.meter.assume(job.speeds)
        async with AsyncExitStack() as held:
            state = held.enter_context(self._opened(job, caller))

            embeddings = await self.embeddings.borrow(held, job)
            if missing := job.borrow.keys() - embeddings.keys():
                return m.Missing(tuple(missing))
            if job.publish:
                held.push_async_callback(self.embeddings.forget, job)
            await self._prefetch_kv(job, state)
            with ExitStack() as preprocessed:
                if job.files and self.preprocessing:
                    began = clock()
                    with self._occupancy.job("queued"):
                        if failure := await self.preprocessing.run(job, caller.link, preprocessed, caller.reply):
                            return failure
                    job = _after_waiting(job, clock() - began)
                pages = await self._queue_and_lease_pages(job, state)
                began = clock()
                results = await held.enter_async_context(self.engine.run(job, embeddings, pages))
            waits_for_prefill = isinstance(job.kv, m.PendingKV)  # that time is not this worker's work
            with self._occupancy.job("computing", counts=not waits_for_prefill):
                while isinstance(first := expect(m.Message, await results.next(timeout=None)), m.Waited):
                    caller.reply(first)
                encoded = await self.embeddings.computed(job)
            if job.stage == "encoder":
                self.meter.encoded(began, clock(), job.embeddings)
            state.until_computed.close()
            job.request.clear()  # its pixels would stay in memory for as long as the answer streams
            state.burden = m.Burden(jobs=state.burden.jobs, context=state.burden.context)
            self._load_changed()
            if job.publish:
                caller.reply(await self.embeddings.publish(held, job, encoded, clock() - began))

            if isinstance(first, m.Prefilled):
                await self._hold_kv(state, first)
            else:
                caller.reply(first)
                with self._occupancy.job("streaming", counts=job.stage == "decode"):
                    # Relays outputs until the caller closes the job: after decode's last output, or once it has leased
                    # an encoder's embeddings.
                    await results.drain(caller.reply)
            return None

    async def _queue_and_lease_pages(self, job: m.Job, state: _OpenJob) -> Mapping[str, m.Extent]:
        """Waits for the job's turn, and returns its cached pages.

        Pages on a disk are read first, so that no turn is spent on waiting for them. The queue goes by deadlines, so
        that costs the job no place in it.
        """
        clock = asyncio.get_running_loop().time
        if job.pages_on_disk:
            began, state.fetched = clock(), await self.prefixes.read_ahead(job)
            job = _after_waiting(job, clock() - began)
        with self._occupancy.job("queued"):
            await self._take_turn(job, state)
            if self.admit:
                await self.admit(job)
        # Leased only now, or queued jobs would pin the pool's entries. A disk that has failed is not asked again.
        leased = await self.prefixes.borrow(state.until_computed, job, reads_disk=not state.fetched.error)
        state.fetched = state.fetched.plus(leased.fetched)
        if state.fetched.error:
            state.caller.reply(m.PrefixLoaded(job=job.id, tokens=0, error=state.fetched.error))
        return leased.found

    async def _take_turn(self, job: m.Job, state: _OpenJob) -> None:
        """Estimates the job's work, and waits until `EngineAdmission` lets it into the engine.

        A job that brings its KV, or has only a few tokens to compute, delays no other job and skips the queue.
        """
        if job.urgency is None:
            return
        speeds = self.meter.speeds
        seconds = speeds.embedding * job.embeddings
        if job.tokens > FEW_TOKENS:
            seconds += speeds.prompt_seconds(job.length, job.length - job.tokens)
        if self.step_tokens:
            full = Work(embeddings=self.step_tokens) if job.stage == "encoder" else Work(tokens=self.step_tokens)
            # A full step is assumed to be no longer than an efficient one. Further work stays in our queue, where it
            # can still be reordered.
            longest_s = job.urgency.gap if job.stage == "decode" else job.gang_gap or inf
            self.admission.step_s = min(speeds.seconds(full), EFFICIENT_STEP * speeds.step, longest_s)
        held_tokens = job.length if job.stage == "prefill" else 0
        # A decode job of normal or high priority that lacks KV pages blocks the requests behind it in the engine's own
        # queue.
        blocks_others = job.stage == "decode" and job.urgency.priority <= 0
        need = Need(
            seconds,
            held_tokens,
            may_stick=job.stage != "encoder",
            on_trial=bool(job.trial),
            lacks_pages=lambda: blocks_others and job.tokens > (1 - self.engine.cache_used()) * self.kv_tokens,
        )
        await self.admission.take(job.urgency, need, (state.until_computed, state.until_end), state.caller.reply)

    async def _prefetch_kv(self, job: m.Job, state: _OpenJob) -> None:
        """In p2p's `put` modes, fetches the KV from prefill at once, before this engine has pages for it.

        If that fails, prefill goes on holding the KV, and the ranks read it once they have pages.
        """
        if self._prefetch and isinstance(job.kv, m.HeldKV) and job.pool:
            loaded = await self.ranks.prefetch(state.until_computed, m.Prefetch(job.id, job.kv, job.pool))
            if loaded.error is None:
                state.caller.reply(loaded)

    async def _hold_kv(self, state: _OpenJob, kv: m.Prefilled) -> None:
        """Offers a prefill job's KV to decode, and holds it until the job is closed or `HOLD_LIMIT_S` has passed."""
        state.holds_kv = True
        try:
            state.kv.end(kv)
            state.caller.reply(kv)
            await asyncio.sleep(HOLD_LIMIT_S)
        finally:
            state.holds_kv = False  # before `_run` lets the engine reuse the pages

    @contextmanager
    def _opened(self, job: m.Job, caller: Caller) -> Iterator[_OpenJob]:
        """Lists the job as open while the block lasts."""
        generates = job.stage == "decode"
        burden = m.Burden(job.tokens, job.embeddings, int(generates), job.length * generates, job.length)
        burden = burden._replace(pairs=attention_pairs(job.tokens, job.length))
        if job.urgency and job.urgency.slack < (
            seconds := self.meter.speeds.prompt_seconds(job.length, job.length - job.tokens)
        ):
            burden = burden._replace(late_ms=round(1000 * seconds))
        state = self._open[job.id] = _OpenJob(caller, burden)
        self._load_changed()
        try:
            with state.until_end, state.until_computed:
                yield state
        finally:
            self._open.pop(job.id).ended.set()
            state.kv.end(None)
            self._load_changed()

    def _load_changed(self) -> None:
        """Wakes `_report`, whose messages carry the load along with the cache's changes."""
        self.prefixes.feed.update()

    async def _report(self, proxy: Caller) -> None:
        """Streams to a proxy each change in the prefix cache, and in the load that other proxies put on this worker.

        The proxy's own jobs are left out of the load, because it counts those itself.
        """
        last = None
        async with aclosing(self.prefixes.feed.changes()) as changes:
            async for held, gone in changes:
                burdens = [state.burden for state in self._open.values() if state.caller.link is not proxy.link]
                others = m.Burden(*map(sum, zip(*burdens, strict=True)))
                used = round(self.engine.cache_used(), 2) if self._open else 0.0
                report = m.Report(held=held, gone=gone, speeds=self.meter.speeds, others=others, cache_used=used)
                if held or report != last:
                    proxy.reply(report)
                    last = report

    def _computed(self, chunk: m.Computed, rank: Link) -> None:
        """Records that a rank has computed more of a prompt.

        The proxy is told of the first chunk only, which is its signal to open the decode job.
        """
        if (state := self._open.get(chunk.job)) is None:
            return
        first = state.kv.so_far is None
        state.kv.grow(chunk, rank, len(self.ranks.with_kv))
        if first and state.kv.so_far:
            state.caller.reply(state.kv.so_far)

    def _loaded(self, part: m.Loaded) -> None:
        """Records that a rank has loaded its part of prefill's KV, or failed. After the last rank, tells the proxy."""
        if (loaded := self.ranks.gather(part)) is None:
            return
        # A spool holds prefetched KV, and `_prefetch_kv` has already reported that transfer to the proxy.
        is_news = loaded.error or not loaded.from_spool
        if is_news and (state := self._open.get(loaded.job)):
            state.caller.reply(loaded)
        if loaded.error:
            self._settling.start(self._release_when_settled(loaded))
        else:
            self.meter.crossed(loaded.seconds - loaded.waited, loaded.nbytes)

    def _prefix_loaded(self, part: m.PrefixLoaded) -> None:
        if (loaded := self.prefixes.ranks.gather(part)) is None:
            return
        if state := self._open.get(loaded.job):
            state.caller.reply(replace(loaded, fetched=state.fetched))
        self.meter.loaded(loaded)

    async def _release_when_settled(self, loaded: m.Loaded) -> None:
        """After a failed load, gives its pages back to the engine as soon as no copy can still write to them."""
        if loaded.unsettled:
            await self.ranks.settled(loaded.job)
        await self.engine.release(loaded.job)


def _after_waiting(job: m.Job, seconds: float) -> m.Job:
    """Returns the job with the slack that it has left."""
    if job.urgency is None or job.urgency.yields:
        return job
    return replace(job, urgency=replace(job.urgency, slack=job.urgency.slack - seconds))
