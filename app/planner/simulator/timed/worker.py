"""A simulated worker: the production `Jobs`, with a timed engine and timed copies in place of vLLM and its ranks."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping, Sequence
from contextlib import asynccontextmanager, nullcontext
from functools import partial
from itertools import pairwise, takewhile
from math import inf
from typing import Any, cast

from ray_epd.actors.media.preprocessing import Preprocessing
from ray_epd.actors.worker.jobs import Engine, Jobs
from ray_epd.actors.worker.occupancy import Occupancy
from ray_epd.app.planner.simulator.simulation_config import SimulationConfig
from ray_epd.app.planner.simulator.timed.cores import SharedCores
from ray_epd.app.planner.simulator.timed.engine import TimedEngine
from ray_epd.app.planner.simulator.timed.links import DirectCall, DirectLink, Network
from ray_epd.app.planner.simulator.timed.meter import REPORT_S, ThrottledMeter
from ray_epd.app.planner.simulator.timed.pool import TimedEmbeddings
from ray_epd.app.planner.simulator.timed.preprocessors import TimedPreprocessors
from ray_epd.app.planner.simulator.timed.proxy import Chat, ChatReference
from ray_epd.app.planner.simulator.timed.streams import EngineRequest
from ray_epd.app.planner.simulator.workload import BLOCK
from ray_epd.app.proxy.routing.load import FleetView
from ray_epd.configs.schema import Role
from ray_epd.connectors import messages as m
from ray_epd.connectors.layout.layout import Layout
from ray_epd.connectors.layout.prefix_keys import CacheSpec, Group, Hashing
from ray_epd.connectors.messages.engine_limits import EngineLimits
from ray_epd.connectors.rpc.background import Background
from ray_epd.connectors.rpc.wire import Inbox, Peers, expect
from ray_epd.connectors.step_time import Work, measuring_prompts

_NOTHING = nullcontext()
_FIRST, _LAST = m.Output([], 0.0, False), m.Output([], 0.0, True)


class _Unwatched(Occupancy):
    def job(self, phase: str, counts: bool = True) -> Any:
        return _NOTHING


class _QuietJobs(Jobs):
    """`Jobs` that call `on_load` instead of sending load reports.

    With a single proxy, reports are not needed: the proxy has sent every job itself, and so lacks only the KV cache
    usage. `on_load` can write that straight into the proxy's view of the fleet.
    """

    def __init__(self, on_load: Callable[[], None]) -> None:
        super().__init__()
        self._occupancy, self._on_load = _Unwatched(), on_load

    def _load_changed(self) -> None:
        self._on_load()


class TimedWorker:
    """Implements `Engine` for its `Jobs`, without engine failures or client disconnects."""

    def __init__(
        self,
        network: Network,
        fleet: SimulationConfig,
        role: Role,
        name: str,
        pool: m.ConnectorInfo,
        engine: TimedEngine,
        views: Sequence[FleetView],
    ) -> None:
        self._kind = kind = fleet.kind(role)
        self._fleet, self._speeds, self._engine, self._loop = fleet, kind.speeds, engine, network
        self._group = Group(0, BLOCK, None, BLOCK * fleet.token_bytes)
        self._spec = CacheSpec(Hashing(BLOCK, ""), (self._group,), "kv", fleet.share_prefixes)
        self._background, self._pools = Background(), Peers()
        self._link_free_at = 0.0
        self._steps: list[tuple[Work, float]] = []  # since the last report
        self._report: asyncio.TimerHandle | None = None
        self._jobs = jobs = _QuietJobs(self._load_changed)
        self._views = views
        jobs.engine, jobs.meter = cast(Engine, self), ThrottledMeter(has_neighbours=engine.has_neighbours)
        jobs.kv_tokens, jobs.admission.most_held = kind.kv_tokens, kind.kv_tokens // 2  # as a worker's server sets them
        jobs.step_tokens = 0 if fleet.machine else kind.batch_tokens
        jobs.prefixes.spec = self._spec
        jobs.embeddings = TimedEmbeddings(kind.speeds, pool.address)
        self._to_jobs = DirectLink(jobs.handle)
        for ranks in (jobs.ranks, jobs.prefixes.ranks):
            ranks.add(m.Rank(Layout(0, ()), ""), self._to_jobs)
        engine.cache.on_change, engine.on_steps = self._cache_changed, self._stepped
        engine.believed = jobs.meter.speeds
        self._address, generates = network.serve(pool.node, jobs.handle), role != "encoder"
        self.member = m.Member(
            id=name,
            role=role,
            state="ready",
            node=pool.node,
            devices=() if fleet.machine else (name,),
            address=self._address,
            kv_tokens=kind.kv_tokens * generates,
            cache=self._spec if generates else None,
            limits=EngineLimits(sequence=kind.sequence, streams=kind.streams) if generates else EngineLimits(),
        )

    def join_gang(self, rank: int) -> None:
        """On accelerators, rank 0 times a few prompts and their answers while the gang has no other work."""
        if not self._fleet.machine:
            lengths = measuring_prompts(self.member.limits.sequence // 2)
            self._measure([step for n in lengths for step in (*self._chunks(n), Work(streams=1, context=n))])
        self._jobs.meter.join_gang(rank)

    def _chunks(self, length: int) -> list[Work]:
        spans = pairwise([*range(0, length, self._kind.batch_tokens), length])
        return [Work(tokens=end - start, pairs=(end**2 - start**2) // 2) for start, end in spans]

    def _measure(self, steps: list[Work]) -> None:
        """The steps run with no other work in the gang, whose idle ranks take their part of the experts' work."""
        saved = self._kind.shared_token * (1 - 1 / self._kind.per_replica)
        self._jobs.meter.stepped([(work, self._speeds.seconds(work) - saved * work.tokens) for work in steps])

    def add_preprocessors(self, cores: SharedCores | None) -> None:
        preprocessors = TimedPreprocessors(self._fleet.preprocessors, self._speeds, cores)
        self._jobs.preprocessing = Preprocessing(preprocessors, self._jobs.meter, inf)

    def measure_at_start(self) -> None:
        """Gives the meter the measurements that a real worker has before its first request.

        On accelerators, a starting prefill and decode worker measure their speeds by handing off a few test prompts.
        """
        meter, steps = self._jobs.meter, []
        for length in measuring_prompts(self.member.limits.sequence // 2):
            if self.member.role == "prefill":
                steps += self._chunks(length)
            else:
                steps.append(Work(streams=1, context=length))
                meter.crossed((nbytes := length * self._fleet.token_bytes) * self._speeds.link, nbytes)
        self._measure(steps)

    def cache_used(self) -> float:
        return self._engine.cache.share_used

    @asynccontextmanager
    async def run(
        self, job: m.Job, embeddings: Mapping[str, m.Extent], pages: Mapping[str, m.Extent]
    ) -> AsyncIterator[Inbox]:
        """Yields the job's results as `m.Job` lists them. A decode job gives only its first and last output."""
        chat, results = cast(ChatReference, job.request).chat, DirectCall()
        arrival, items = chat.arrival, [item for item in chat.media.values() if item.key in job.publish.values()]
        if job.stage == "encoder":
            (item,) = items
            request = EngineRequest(
                item.stop, 0, pixels=[item], computed=item.start, on_first=partial(self._reply, results, _LAST)
            )
        elif job.is_head:
            held = m.HeldKV(worker=self._address, job=job.id, tokens=job.length, tables=())
            request = EngineRequest(job.length, 0, arrival.hashes, items, on_first=partial(self._reply, results, held))
        elif job.stage == "prefill":
            request = EngineRequest(max(1, arrival.prompt - 1), 0, arrival.hashes, items)
            self._follow_prefill(job, chat, request, results)
        else:
            request = EngineRequest(arrival.prompt, arrival.answer, arrival.hashes, [] if job.kv else items)
            self._follow_decode(job, chat, request, results)
        request.gang_gap = job.gang_gap or inf
        if job.kv:
            request.load = lambda: self._start(self._hand_off(job, chat, request))
        elif pages:
            request.load = partial(self._start_prefix_load, job, request, pages)
        self._loop.call_later(self._fleet.call_s, self._engine.add, request)
        try:
            yield results
        finally:
            if job.stage == "prefill":
                self._engine.release(request)

    def _reply(self, results: Inbox, result: m.Message) -> None:
        self._loop.call_later(self._fleet.call_s, results.put, result)

    def _follow_prefill(self, job: m.Job, chat: Chat, request: EngineRequest, results: Inbox) -> None:
        sent = 0  # tokens that decode has been offered

        def chunk() -> None:
            nonlocal sent
            if not sent:
                offer = m.Computed(job=job.id, tokens=1, total=request.length, tables=(), preemptions=0)
                self._start(self._to_jobs.call(offer))
            sent = request.computed

        def computed() -> None:
            if not chat.prefilled.done():
                chat.prefilled.set_result(request.length - sent)
            self._reply(results, m.HeldKV(worker=self._address, job=job.id, tokens=request.length, tables=()))
            self._save(job, request)

        request.on_chunk, request.on_first = chunk, computed

    def _follow_decode(self, job: m.Job, chat: Chat, request: EngineRequest, results: Inbox) -> None:
        def first() -> None:
            results.put(_FIRST)
            self._save(job, request)

        def last() -> None:
            chat.longest_gap, chat.tokens_left = request.longest_gap, lambda: 0
            results.put(_LAST)

        request.on_first, request.on_last = first, last
        chat.tokens_left = partial(self._engine.streams.tokens_left, request)

    def _start(self, coroutine: Coroutine[Any, Any, Any]) -> bool:
        """Starts a background task. Returns True, which is how a request's `load` says that a copy has begun."""
        self._background.start(coroutine)
        return True

    async def _hand_off(self, job: m.Job, chat: Chat, request: EngineRequest) -> None:
        """Simulates the transfer of the KV that this engine lacks.

        Earlier chunks move while prefill computes later ones.
        """
        began, tokens = self._loop.now, request.length - 1 - request.computed
        token_seconds = self._fleet.token_bytes * self._speeds.link
        self._link_free_at = copied_at = max(self._link_free_at, began) + tokens * token_seconds
        last_chunk = min(tokens, await chat.prefilled)
        await asyncio.sleep(max(copied_at - self._loop.now, last_chunk * token_seconds))
        request.computed = request.length - 1
        seconds, nbytes = self._loop.now - began, tokens * self._fleet.token_bytes
        waited = max(0.0, seconds - tokens * token_seconds)
        loaded = m.Loaded(job=job.id, transport="", tokens=tokens, nbytes=nbytes, seconds=seconds, waited=waited)
        await self._to_jobs.call(loaded)
        self._engine.loaded(request)

    def _start_prefix_load(self, job: m.Job, request: EngineRequest, pages: Mapping[str, m.Extent]) -> bool:
        hashes = request.hashes[request.computed // BLOCK : (request.length - 1) // BLOCK]
        tokens = BLOCK * len(list(takewhile(lambda name: f"0/{name}" in pages, hashes)))

        async def load() -> None:
            nbytes = tokens * self._fleet.token_bytes
            await asyncio.sleep(seconds := nbytes * self._speeds.copy)
            request.computed += tokens
            await self._to_jobs.call(m.PrefixLoaded(job=job.id, tokens=tokens, nbytes=nbytes, seconds=seconds))
            self._engine.loaded(request)

        return bool(tokens) and self._start(load())

    def _save(self, job: m.Job, request: EngineRequest) -> None:
        """Offers the prompt's blocks to the node's pool."""

        async def save(pool: m.Address) -> None:
            spec, length = self._spec, request.length
            ends = range(BLOCK, BLOCK * min(len(request.hashes), length // BLOCK) + 1, BLOCK)
            pages = [spec.page(self._group, end, length, lambda n: request.hashes[n // BLOCK - 1]) for end in ends]
            reserve = m.Reserve(job.id, spec.shapes(pages, self._jobs.meter.speeds.token), job.attempt, optional=True)
            with await self._pools.open(pool, reserve) as call:
                room = expect(m.Extents, await call.next(timeout=None)).found
                nbytes = len(room) * self._group.page_bytes
                await asyncio.sleep(seconds := nbytes * self._speeds.copy)
                self._jobs.meter.saved(m.Copied(nbytes=nbytes, seconds=seconds))
                await self._pools.call(pool, m.Commit(job.id))

        if self._spec.pooled and request.hashes and job.pool:
            self._start(save(job.pool))

    def _cache_changed(self, added: list[str], removed: list[str]) -> None:
        table = self._spec.table(self._group)
        self._jobs.prefixes.feed.update([f"{table}/{name}" for name in added], [f"{table}/{name}" for name in removed])

    def _stepped(self, work: Work, seconds: float) -> None:
        """Records a step for the next report. An encoder's steps are left out, since its jobs are timed instead."""
        if self.member.role != "encoder":
            self._steps.append((work, seconds))
        if self._report is None:
            self._report = self._loop.call_later(REPORT_S, self._report_steps)

    def _report_steps(self) -> None:
        steps, self._steps, self._report = self._steps, [], None
        speeds = self._jobs.stepped(steps).speeds
        if speeds != self._engine.believed:
            self._engine.believed = speeds
            self._jobs.prefixes.feed.update()
        self._load_changed()

    def _load_changed(self) -> None:
        if len(self._views) > 1:
            self._jobs.prefixes.feed.update()
        elif seen := self._views[0].workers.get(self.member.id):
            seen.cache_used = self.cache_used()
