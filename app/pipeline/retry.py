"""A request's whole way: route, encode, prefill, decode, and recovery from a stage that fails."""

import asyncio
import logging
from collections.abc import Collection
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Literal
from uuid import uuid4

from msgspec import structs

from ray_epd.app.observe.trace import Stage, Trace
from ray_epd.app.pipeline.dispatch import Dispatcher, Request, UnservableError, WorkerError, blaming
from ray_epd.app.pipeline.encode import Media
from ray_epd.app.pipeline.failures import WORKER_WAIT_S, Failures
from ray_epd.app.pipeline.quarantine import Case, Content, SuspectedError
from ray_epd.app.routing import policy
from ray_epd.configs.schema import Split
from ray_epd.connectors import messages as m
from ray_epd.connectors.rpc.wire import Call, CrashError, expect

logger = logging.getLogger(__name__)

_SUSPICION_S = 3.0
_SAVE_WAIT_S = 10.0

_JobStage = Literal["prefill", "decode"]


class Pipeline:
    def __init__(self, dispatcher: Dispatcher, split: Split) -> None:
        self._dispatcher = dispatcher
        self._split = split
        self._last_tries = asyncio.Lock()

    async def run(self, request: Request, trace: Trace, content: Content | None = None) -> None:
        """Delivers the request's outputs to the last. Cancelling it stops every stage and frees what they hold."""
        membership = self._dispatcher.membership
        case, failures, attempts = Case(membership, request, content or Content()), Failures(membership), 0
        while True:
            with ExitStack() as held:
                until_output = held.enter_context(ExitStack())
                await case.begin(until_output)
                await failures.wait_if_last_try(self._last_tries, until_output)
                subject, record = (case.screening, Trace()) if case.screening else (request, trace)
                demand = subject.demand
                if failures.of_handoff:  # it may have been a load from a pool, so the next worker loads nothing at all
                    demand = replace(demand, unsplittable="a hand-off failed", hashes=lambda _: ())
                route = await self._route(demand, failures.workers, failures.deadline)
                trace.attempts = max(trace.attempts, attempts := attempts + 1)
                trace.route.prefill, trace.route.decode, trace.reason = None, route.decode.member.id, route.reason
                sent, recomputes, connectors = request.sent, trace.recomputes, membership.members.connectors
                attempt = _Attempt(self._dispatcher, subject, case, record, route, held, until_output)
                try:
                    await attempt.run(failures.workers)
                except SuspectedError:
                    continue
                except WorkerError as failure:
                    logger.warning("A request failed on %s: %s", failure.worker.id, failure.cause)
                    if isinstance(failure.cause, CrashError):
                        case.crashed(failure.worker, failure.cause.crash)
                    if failures.add(failure, connectors, progressed=request.sent > sent):
                        trace.recomputes = max(trace.recomputes, recomputes + 1)  # a failed load has counted itself
                else:
                    case.passed()
                    if subject is request:
                        return
            await failures.give_up_if_hopeless()

    async def run_pinned(self, request: Request, trace: Trace, pin: policy.Pin) -> None:
        """One attempt and no other, so that a sound worker cannot cover for a broken one."""
        clock, membership = asyncio.get_running_loop().time, self._dispatcher.membership
        deadline = clock() + _SAVE_WAIT_S
        while route := policy.pinned(request.demand, pin, membership.view.snapshot()):
            if not pin.pool or route.prompt.pooled == pin.prefix or clock() > deadline:
                break
            await asyncio.sleep(0.05)  # a prefix reaches the pool some time after its request has ended
        if route is None:
            gone = [worker for worker in pin.workers if worker not in membership.view.workers]
            raise UnservableError(f"no longer ready: {', '.join(gone)}")
        trace.attempts, trace.route.decode, trace.reason = 1, pin.decode, route.reason
        trace.pool_offered = route.prompt.pooled
        other_encoders = [worker.id for worker in membership.ready("encoder") if worker.id != pin.encoder]
        with ExitStack() as held:
            case = Case(membership, request, Content())  # a broken worker is the likelier cause here
            attempt = _Attempt(self._dispatcher, request, case, trace, route, held, held.enter_context(ExitStack()))
            try:
                await attempt.run(other_encoders)
            except WorkerError as failure:
                raise UnservableError(f"{failure.worker.id} failed: {failure.cause}") from None

    async def _route(self, demand: policy.Demand, suspects: Collection[str], deadline: float) -> policy.Route:
        """Suspects are used only if there is nobody else, and the fleet has had a moment to say that they are dead."""
        now, view = asyncio.get_running_loop().time(), self._dispatcher.membership.view
        for avoid, until in ((suspects, now + _SUSPICION_S), ((), deadline)) if now < deadline else ():
            with suppress(TimeoutError):
                async with asyncio.timeout_at(until):
                    while not (route := policy.choose(demand, self._split, view.snapshot(avoid))):
                        await self._dispatcher.membership.changed()
                    return route
        raise UnservableError(f"No worker became ready in {WORKER_WAIT_S:g} s.")


class _Attempt:
    def __init__(
        self,
        dispatcher: Dispatcher,
        request: Request,
        case: Case,
        trace: Trace,
        route: policy.Route,
        held: ExitStack,
        until_output: ExitStack,
    ) -> None:
        self._dispatcher, self._request, self._trace, self._route = dispatcher, request, trace, route
        self._case, self._held, self._until_output = case, held, until_output
        self._until_loaded = held.enter_context(ExitStack())
        self._id = uuid4().hex
        self._media = Media(dispatcher, request, case, trace, held, self._id)
        self._uncached = request.demand.tokens - route.prompt.cached
        self._until_computed = held.enter_context(ExitStack())
        self._opened_early: Call | None = None

    async def run(self, suspects: Collection[str]) -> None:
        route, view = self._route, self._dispatcher.membership.view
        self._held.enter_context(view.booked(route.decode, jobs=1))
        self._until_computed.enter_context(view.booked(route.prompt.worker, tokens=self._uncached))
        if route.prefill:
            self._until_loaded.enter_context(view.booked(route.prefill, jobs=1))
        if self._request.media:
            await self._media.gather(route.use_encoders, route.prompt.cached, suspects)
        await self._decode(await self._prefill(route.prefill.member) if route.prefill else None)

    async def _prefill(self, worker: m.Member) -> m.HeldKV:
        await self._dispatcher.pace(self._until_loaded, worker, self._route.decode.member, self._request.demand.tokens)
        with blaming(worker), self._trace.stage("prefill", worker.id):
            _, reply = await self._start(worker, "prefill", None)
            self._trace.route.prefill = worker.id
            return expect(m.HeldKV, reply)

    async def _decode(self, kv: m.HeldKV | None) -> None:
        worker, sent = self._route.decode.member, self._request.sent

        def deliver(reply: m.Message | None) -> bool:
            self._request.deliver(output := expect(m.Output, reply), kv, worker)
            return output.finished

        with blaming(worker), self._trace.stage("decode", worker.id):
            call, reply = await self._start(worker, "decode", kv)
            self._until_loaded.close()
            while not deliver(reply):
                if self._request.sent > sent + self._case.trial:  # a replay's first outputs are not news
                    self._case.passed()
                    self._until_output.close()
                    return await call.drain(deliver)
                reply = await call.next(timeout=None)
        return None

    async def _start(self, worker: m.Member, stage: _JobStage, kv: m.HeldKV | None) -> tuple[Call, m.Message | None]:
        """Opens a job, and handles what it reports before its first result. The link's heartbeat bounds the wait."""
        while True:
            call, self._opened_early = self._opened_early or await self._open(worker, stage, kv), None
            while isinstance(reply := await call.next(timeout=None), m.Published | m.Loaded | m.Computed):
                if isinstance(reply, m.Loaded):
                    self._loaded(worker, reply)
                elif isinstance(reply, m.Computed):
                    await self._read_along(worker, reply)
                else:
                    await self._media.published(worker, reply)
            if not isinstance(reply, m.Missing):
                self._media.stop_claiming()
                self._until_computed.close()
                return call, reply
            self._media.lose(reply.keys)

    async def _read_along(self, prefill: m.Member, chunk: m.Computed) -> None:
        """Decode takes a long prompt's KV while it is computed, unless it must wait for embeddings from prefill."""
        assert prefill.address is not None
        if not self._media.pixels:
            kv = m.HeldKV(prefill.address, chunk.job, chunk.engine, chunk.total, 0, 0)
            with blaming(decode := self._route.decode.member):
                self._opened_early = await self._open(decode, "decode", kv)

    async def _open(self, worker: m.Member, stage: _JobStage, kv: m.HeldKV | None) -> Call:
        request, pixels, pool = self._request, self._media.pixels, self._dispatcher.membership.pool_of(worker)
        if stage == "prefill":
            held, frames, engine = self._until_loaded, request.for_prefill(pixels), None
        else:
            held, frames, engine = self._held, request.for_decode(pixels), request.engine
        job = m.Job(uuid4().hex, stage, frames, pool, dict(self._media.pooled), {k: k for k in pixels}, kv, engine)
        return await self._dispatcher.open(held, worker, self._case.stamped(self._with_plan(job)))

    def _with_plan(self, job: m.Job) -> m.Job:
        """Tells the worker that computes the prompt what to load, and where to keep a hybrid model's state."""
        plan, spec = self._route.prompt, self._route.prompt.worker.member.cache
        tokens = 0 if job.kv else self._uncached
        job = structs.replace(job, attempt=self._id, tokens=tokens, token_seconds=plan.worker.speeds.token)
        if job.kv or spec is None:
            return job
        pages = tuple(spec.keys(self._request.hashes(spec.hashing), plan.pooled)) if plan.pool else ()
        boundary = max(plan.shared, self._request.preamble) // spec.block * spec.block
        return structs.replace(job, pages=pages, pages_at=plan.pool, boundary=boundary)

    def _loaded(self, worker: m.Member, loaded: m.Loaded) -> None:
        trace, cached = self._trace, loaded.transport == m.POOL
        if not cached:
            self._until_loaded.close()
        if loaded.error:
            trace.recomputes += 1
            trace.last_loss = loaded.error
            return
        end = trace.now_ms()
        start = round(end - loaded.seconds * 1000, 1)
        trace.add_stage(Stage("load" if cached else "transfer", worker.id, start, end, loaded.nbytes))
        if cached:
            trace.pool_tokens += loaded.tokens
        else:
            trace.transport = loaded.transport
            trace.kv_tokens_transferred += loaded.tokens
            trace.kv_bytes += loaded.nbytes
            trace.kv_copy_seconds += loaded.seconds - loaded.waited
