"""One attempt at a request, from top to bottom: route, encode, prefill, decode.

A worker's failure ends the attempt with a `WorkerError`; `retry.py` decides what comes next. `holds.py` shows what an
attempt holds meanwhile, and `connectors/messages/jobs.py` what a worker may reply.
"""

import asyncio
from collections.abc import Collection
from contextlib import suppress
from typing import Literal
from uuid import uuid4

from msgspec import structs

from ray_epd.app.observe.trace import Stage, Trace
from ray_epd.app.pipeline.dispatch import Dispatcher
from ray_epd.app.pipeline.encode import Media
from ray_epd.app.pipeline.errors import UnservableError, blaming
from ray_epd.app.pipeline.failures import WORKER_WAIT_S
from ray_epd.app.pipeline.holds import Holds
from ray_epd.app.pipeline.quarantine import Case
from ray_epd.app.pipeline.request import Request
from ray_epd.app.routing import policy
from ray_epd.app.routing.membership import Membership
from ray_epd.app.routing.route import Demand, Route
from ray_epd.configs.schema import Split
from ray_epd.connectors import messages as m
from ray_epd.connectors.rpc.wire import Call, expect

_AVOID_FAILED_S = 3.0  # enough for the fleet to say that a worker is dead

_JobStage = Literal["prefill", "decode"]


async def find_route(
    membership: Membership, demand: Demand, split: Split, failed: Collection[str], deadline: float
) -> Route:
    """Waits until some workers can serve the request. Those on which it has `failed` are the last resort."""

    async def wait_for_route(avoid: Collection[str], until: float) -> Route:
        async with asyncio.timeout_at(until):
            while not (route := policy.choose(demand, split, membership.view.snapshot(avoid))):
                await membership.changed()
            return route

    now = asyncio.get_running_loop().time()
    if now < deadline:
        with suppress(TimeoutError):
            return await wait_for_route(avoid=failed, until=now + _AVOID_FAILED_S)
        with suppress(TimeoutError):
            return await wait_for_route(avoid=(), until=deadline)
    raise UnservableError(f"No worker became ready in {WORKER_WAIT_S:g} s.")


class Attempt:
    def __init__(
        self, dispatcher: Dispatcher, request: Request, case: Case, trace: Trace, route: Route, holds: Holds
    ) -> None:
        self._dispatcher, self._request, self._trace, self._route = dispatcher, request, trace, route
        self._case, self._holds = case, holds
        self._id = uuid4().hex
        self._media = Media(dispatcher, request, case, trace, holds.until_end, self._id)
        self._uncached = request.demand.tokens - route.prompt.cached
        self._early_decode: Call | None = None  # the decode job, if it was opened while prefill still ran

    async def run(self, avoid_encoders: Collection[str]) -> None:
        """Returns when the last output has been delivered."""
        route = self._route
        self._book_route()
        if self._request.media:
            await self._media.gather(route.use_encoders, route.prompt.cached, avoid_encoders)
        kv = await self._prefill(route.prefill.member) if route.prefill else None
        await self._decode(route.decode.member, kv)

    def _book_route(self) -> None:
        """Counts this attempt as load at once, so that the very next request is routed around it."""
        route, holds, view = self._route, self._holds, self._dispatcher.membership.view
        holds.until_end.enter_context(view.booked(route.decode, jobs=1))
        holds.until_computed.enter_context(view.booked(route.prompt.worker, tokens=self._uncached))
        if route.prefill:
            holds.until_loaded.enter_context(view.booked(route.prefill, jobs=1))

    async def _prefill(self, worker: m.Member) -> m.Prefilled:
        decode, tokens = self._route.decode.member, self._request.demand.tokens
        await self._dispatcher.pace(self._holds.until_loaded, worker, decode, tokens)
        with blaming(worker), self._trace.stage("prefill", worker.id):
            _, result = await self._first_result(worker, "prefill", None)
            self._trace.route.prefill = worker.id
            return expect(m.Prefilled, result)

    async def _decode(self, worker: m.Member, kv: m.Prefilled | None) -> None:
        sent_before = self._request.sent

        def deliver(reply: m.Message | None) -> bool:
            """Returns whether it was the last."""
            self._request.deliver(output := expect(m.Output, reply), kv, worker)
            return output.finished

        with blaming(worker), self._trace.stage("decode", worker.id):
            call, reply = await self._first_result(worker, "decode", kv)
            self._holds.until_loaded.close()
            while not deliver(reply):
                # The attempt has proved itself once the client has a new token, or as many as a trial asks for.
                if self._request.sent > sent_before + self._case.trial:
                    self._case.passed()
                    self._holds.until_output.close()
                    await call.drain(deliver)
                    return
                reply = await call.next(timeout=None)

    async def _first_result(
        self, worker: m.Member, stage: _JobStage, kv: m.Prefilled | None
    ) -> tuple[Call, m.Message | None]:
        """Opens a job and waits for its first result. If embeddings were lost, it opens another with their pixels."""
        while True:
            call = self._early_decode or await self._open(worker, stage, kv)
            self._early_decode = None
            result = await self._follow_progress(worker, call)
            if not isinstance(result, m.Missing):
                self._media.stop_claiming()
                self._holds.until_computed.close()
                return call, result
            self._media.lose(result.keys)

    async def _follow_progress(self, worker: m.Member, call: Call) -> m.Message | None:
        """Acts on what a job reports on the way, and returns its first other reply. The heartbeat bounds the wait."""
        while True:
            match reply := await call.next(timeout=None):
                case m.Published():
                    await self._media.published(worker, reply)
                case m.Computed():
                    await self._open_decode_early(worker, reply)
                case m.Loaded():
                    self._holds.until_loaded.close()  # arrived or not, decode will not read the pages again
                    self._record_load(worker, reply)
                case m.PrefixLoaded():
                    self._record_load(worker, reply)
                case _:
                    return reply

    async def _open_decode_early(self, prefill: m.Member, chunk: m.Computed) -> None:
        """Lets decode read a long prompt's KV while it is computed, unless it must wait for embeddings from prefill."""
        assert prefill.address is not None
        if not self._media.pixels:
            kv = m.PendingKV(worker=prefill.address, job=chunk.job, engine=chunk.engine, tokens=chunk.total)
            with blaming(decode := self._route.decode.member):
                self._early_decode = await self._open(decode, "decode", kv)

    async def _open(self, worker: m.Member, stage: _JobStage, kv: m.AnyKV | None) -> Call:
        request, pixels, prefills = self._request, self._media.pixels, stage == "prefill"
        job = m.Job(
            id=uuid4().hex,
            stage=stage,
            request=request.for_prefill(pixels) if prefills else request.for_decode(pixels),
            attempt=self._id,
            engine=None if prefills else request.engine,
            pool=self._dispatcher.membership.pool_of(worker),
            borrow=dict(self._media.pooled),
            publish={key: key for key in pixels},
            kv=kv,
            token_seconds=self._route.prompt.worker.speeds.token,
        )
        if kv is None:
            job = self._with_prompt_plan(job)
        held = self._holds.until_loaded if prefills else self._holds.until_end
        return await self._dispatcher.open(held, worker, self._case.stamped(job))

    def _with_prompt_plan(self, job: m.Job) -> m.Job:
        """Tells the worker that computes the prompt what to load, and where to keep a hybrid model's state."""
        plan, spec = self._route.prompt, self._route.prompt.worker.member.cache
        job = structs.replace(job, tokens=self._uncached)
        if spec is None:
            return job
        pages = tuple(spec.keys(self._request.hashes(spec.hashing), plan.pooled)) if plan.pool else ()
        boundary = max(plan.shared, self._request.preamble) // spec.block * spec.block
        return structs.replace(job, pages=pages, pages_at=plan.pool, boundary=boundary)

    def _record_load(self, worker: m.Member, loaded: m.Loaded | m.PrefixLoaded) -> None:
        trace = self._trace
        if loaded.error:
            trace.recomputes += 1
            trace.last_loss = loaded.error
            return
        end = trace.now_ms()
        start = round(end - loaded.seconds * 1000, 1)
        if isinstance(loaded, m.PrefixLoaded):
            trace.add_stage(Stage("load", worker.id, start, end, loaded.nbytes))
            trace.pool_tokens += loaded.tokens
        else:
            trace.add_stage(Stage("transfer", worker.id, start, end, loaded.nbytes))
            trace.transport = loaded.transport
            trace.kv_tokens_transferred += loaded.tokens
            trace.kv_bytes += loaded.nbytes
            trace.kv_copy_seconds += loaded.seconds - loaded.waited
