"""One attempt at a request, from top to bottom: route, encode, prefill, decode.

A worker's failure ends the attempt with a `WorkerError`; `retry.py` decides what comes next. `holds.py` shows what an
attempt holds meanwhile, and `connectors/messages/jobs.py` what a worker may reply.
"""

import asyncio
from collections.abc import Collection
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Literal
from uuid import uuid4

from msgspec import structs

from ray_epd.app.proxy.observe.trace import Stage, Trace
from ray_epd.app.proxy.pipeline.byte_checks import compare_fetches, comparing_bytes
from ray_epd.app.proxy.pipeline.deadline import Deadline
from ray_epd.app.proxy.pipeline.encode import Media
from ray_epd.app.proxy.pipeline.errors import PixelsNeededError, UnservableError, blaming, check_files
from ray_epd.app.proxy.pipeline.failures import WORKER_WAIT_S
from ray_epd.app.proxy.pipeline.holds import Holds
from ray_epd.app.proxy.pipeline.partial_prefill import PartialPrefill
from ray_epd.app.proxy.pipeline.quarantine import QuarantineCheck
from ray_epd.app.proxy.pipeline.request import Request
from ray_epd.app.proxy.routing import policy
from ray_epd.app.proxy.routing.cost import gang_gap
from ray_epd.app.proxy.routing.membership import Membership
from ray_epd.app.proxy.routing.route import Demand, Route
from ray_epd.app.proxy.routing.snapshot import WorkerState
from ray_epd.configs.schema import Split
from ray_epd.connectors import messages as m
from ray_epd.connectors.rpc.wire import Call, expect
from ray_epd.connectors.step_time import attention_pairs

_AVOID_FAILED_S = 3.0  # how long to avoid a worker that failed; enough for the control plane to report it dead

_JobStage = Literal["prefill", "decode"]


async def find_route(
    membership: Membership, demand: Demand, split: Split, failed: Collection[str], deadline: float, weights: str = ""
) -> Route:
    """Returns a route, once some workers can serve the request. Workers in `failed` are the last resort.

    If `weights` is given, only workers with those weights are used: an answer that was continued with other weights
    would come from neither model.
    """

    def choose(avoid: Collection[str]) -> Route | None:
        return policy.choose(demand, split, membership.view.snapshot(avoid, weights))

    async def wait_for_route(avoid: Collection[str], until: float) -> Route:
        async with asyncio.timeout_at(until):
            while not (route := choose(avoid)):
                if membership.is_orphaned or membership.has_lost(weights):
                    raise UnservableError("The model has been replaced. Ask again.")
                await membership.changed()
            return route

    now = asyncio.get_running_loop().time()
    if now < deadline:
        if route := choose(failed):  # the usual case needs no timer
            return route
        with suppress(TimeoutError):
            return await wait_for_route(avoid=failed, until=now + _AVOID_FAILED_S)
        with suppress(TimeoutError):
            return await wait_for_route(avoid=(), until=deadline)
    raise UnservableError(f"No worker became ready in {WORKER_WAIT_S:g} s.")


def _unexpected(reply: m.Message | None) -> m.Output:
    """Raises the error for a reply that came in place of an output."""
    if isinstance(reply, m.NeedsPixels):
        raise PixelsNeededError
    return expect(m.Output, reply)


class Attempt:
    def __init__(
        self,
        membership: Membership,
        request: Request,
        quarantine: QuarantineCheck,
        trace: Trace,
        deadline: Deadline,
        holds: Holds,
        *,
        trusts_caches: bool = False,
    ) -> None:
        """With `trusts_caches`, no pixels are sent for media within the prefix that the worker has cached.

        If the worker has evicted that prefix after all, `run` raises PixelsNeededError.
        """
        self._membership, self._request, self._trace, self._deadline = membership, request, trace, deadline
        self._quarantine, self._holds = quarantine, holds
        self._id, self._demand = uuid4().hex, request.demand
        self._media = Media(
            membership, request, quarantine, trace, deadline, holds, self._id, trusts_caches=trusts_caches
        )
        self._partial_prefill = PartialPrefill(membership, request, quarantine, trace, deadline, self._media, self._id)
        self._early_decode: Call | None = None  # the decode job, if it was opened while prefill still ran
        self._decode_is_booked = False
        # KV space reserved on decode while prefill runs, until the final decode worker is chosen
        self._room_on_decode = ExitStack()
        self._generators: set[str] = set()  # the prefill and decode workers that have been given a job
        self._has_lost_kv = False
        self._pinned_jobs: list[m.Job] = []
        self._loading_s = 0.0  # time that the current job has spent loading KV

    async def run(self, route: Route, avoid: Collection[str]) -> None:
        """Returns when the last output has been delivered. No worker in `avoid` is added to the route."""
        self._route, self._avoid = route, avoid
        self._uncached = self._demand.tokens - route.prompt.cached
        self._deadline.plan(route)
        own = self._book_route()
        if self._request.media:
            await self._partial_prefill.during(self._media.gather(route, own, avoid), route, own, avoid)
            self._uncached = min(self._uncached, self._demand.tokens - self._partial_prefill.tokens)
        kv = await self._prefill(route.prefill) if route.prefill else None
        await self._decode(self._receiver(), kv)

    @property
    def workers(self) -> set[str]:
        """The workers that have been given a job so far."""
        return self._generators | self._media.encoders

    @property
    def has_recomputed(self) -> bool:
        """Whether KV or an embedding was lost on the way. The trace cannot say, since sequences share it."""
        return self._has_lost_kv or self._media.has_lost or self._partial_prefill.has_lost

    def _book_route(self) -> m.Burden:
        """Books this attempt as load on its workers at once, so that the very next request's routing sees it.

        Returns the load that this adds to the worker that computes the prompt.
        """
        route, holds, view = self._route, self._holds, self._membership.view
        plan, pairs = route.prompt, attention_pairs(self._uncached, self._demand.tokens)
        is_late = route.first_token > self._deadline.left
        late_ms = round(1000 * plan.worker.speeds.prompt_seconds(self._demand.tokens, plan.cached)) * is_late
        holds.until_computed.enter_context(
            view.booked(plan.worker, tokens=self._uncached, pairs=pairs, late_ms=late_ms)
        )
        if route.prefill:
            holds.until_computed.enter_context(view.booked(route.prefill, reserved=self._demand.tokens))
            holds.until_loaded.enter_context(view.booked(route.prefill))
            # This booking adds no load, but a booked worker is not stopped. So `_receiver` can fall back on it.
            holds.until_loaded.enter_context(view.booked(route.decode))
            holds.until_loaded.enter_context(self._room_on_decode)
            self._room_on_decode.enter_context(view.booked(route.decode, reserved=self._demand.tokens))
        else:
            self._receiver()
        return m.Burden(tokens=self._uncached, jobs=int(not route.prefill), pairs=pairs)

    def _receiver(self) -> WorkerState:
        """Returns the worker that decodes. The first call books the stream on it.

        For a split request, that call first chooses the worker again, since the load may have changed during prefill.
        """
        route, holds, view, tokens = self._route, self._holds, self._membership.view, self._demand.tokens
        if not self._decode_is_booked:
            self._decode_is_booked = True
            self._room_on_decode.close()
            if route.prefill and route.reason != policy.PINNED:
                demand = replace(self._demand, targets=self._deadline.targets)
                chosen = policy.choose_receiver(demand, route, view.snapshot(self._avoid))
                route = self._route = replace(route, decode=chosen)
                self._trace.route.decode = chosen.member.id
            holds.until_end.enter_context(view.booked(route.decode, jobs=1, context=tokens))
            holds.until_loaded.enter_context(view.booked(route.decode, reserved=tokens))
        return route.decode

    async def _prefill(self, worker: WorkerState) -> m.Prefilled:
        with blaming(worker.member), self._trace.stage("prefill", worker.member.id) as self._stage:
            _, result = await self._first_result(worker, "prefill", None)
            self._trace.route.prefill = worker.member.id
            return expect(m.Prefilled, result)

    async def _decode(self, worker: WorkerState, kv: m.Prefilled | None) -> None:
        request, member = self._request, worker.member
        sent_before = request.sent

        def deliver(reply: m.Message | None) -> bool:
            """Passes one output to the client, and returns whether it was the last."""
            sent, output = request.sent, reply if type(reply) is m.Output else _unexpected(reply)
            request.deliver(output, kv, member)
            if request.sent > sent:
                self._deadline.token_sent()
            return output.finished

        with blaming(member), self._trace.stage("decode", member.id) as self._stage:
            call, reply = await self._first_result(worker, "decode", kv)
            self._holds.until_loaded.close()
            if self._pinned_jobs and not self._trace.recomputes:
                await compare_fetches(self._membership, self._pinned_jobs, self._media.pool_key)
            while not deliver(reply):
                # One new token shows that the request does not crash the engine. A request that is suspected of an
                # earlier crash must give `trial` more.
                if request.sent > sent_before + self._quarantine.trial:
                    self._quarantine.passed()
                    self._holds.until_output.close()
                    await call.drain(deliver)
                    return
                reply = await call.next(timeout=None)

    async def _first_result(
        self, worker: WorkerState, stage: _JobStage, kv: m.Prefilled | None
    ) -> tuple[Call, m.Message | None]:
        """Opens a job and waits for its first result.

        If the worker cannot fetch some embeddings, this opens a new job that carries those items as pixels.
        """
        while True:
            call = self._early_decode or await self._open(worker, stage, kv)
            self._early_decode = None
            result = await self._follow_progress(worker.member, call)
            if not isinstance(result, m.Missing):
                self._media.stop_claiming()
                self._holds.until_computed.close()
                return call, result
            self._media.lose(result.keys)

    async def _follow_progress(self, worker: m.Member, call: Call) -> m.Message | None:
        """Handles a job's progress messages, and returns the first reply that is not one.

        The wait needs no timeout, since the link's heartbeat detects a dead worker.
        """
        while True:
            match reply := await call.next(timeout=None):
                case m.Queued():
                    self._trace.queued(self._stage)
                case m.Waited(seconds=seconds):  # the engine's wait includes KV loads, which we trace separately
                    self._trace.waited(self._stage, seconds - self._loading_s)
                    self._loading_s = 0.0
                case m.Published():
                    await self._media.published(worker, reply)
                case m.Computed():
                    await self._open_decode_early(worker, reply)
                case m.Loaded():
                    self._holds.until_loaded.close()  # even if the load failed, decode will not read the pages again
                    self._record_load(worker, reply)
                case m.PrefixLoaded():
                    self._record_load(worker, reply)
                case m.NeedsPixels():
                    raise PixelsNeededError
                case _:
                    return check_files(reply)

    async def _open_decode_early(self, prefill: m.Member, chunk: m.Computed) -> None:
        """Opens the decode job during prefill, so that decode reads a long prompt's KV chunk by chunk.

        Does nothing if any item travels as pixels, since decode must then wait until prefill has encoded that item and
        stored its embedding in a pool.
        """
        assert prefill.address is not None
        if not self._media.pixels:
            kv = m.PendingKV(worker=prefill.address, job=chunk.job, tokens=chunk.total)
            decode = self._receiver()
            with blaming(decode.member):
                self._early_decode = await self._open(decode, "decode", kv)

    async def _open(self, worker: WorkerState, stage: _JobStage, kv: m.AnyKV | None) -> Call:
        request, pixels, prefills = self._request, self._media.pixels, stage == "prefill"
        job = m.Job(
            id=uuid4().hex,
            stage=stage,
            request=request.for_prefill(pixels) if prefills else request.for_decode(pixels),
            attempt=self._id,
            pool=self._membership.pool_of(worker.member),
            borrow=dict(self._media.pooled),
            publish={key: key for key in pixels},
            files=request.files(pixels),
            left_out=tuple(self._media.left_out),
            kv=kv,
            urgency=self._deadline.urgency(afterwards=self._route.decode.speeds.step * prefills),
            length=self._demand.tokens,
            speeds=worker.speeds,
            gang_gap=gang_gap(worker, self._deadline.targets),
        )
        if kv is None:
            job = self._with_prompt_plan(job)
        if self._route.reason == policy.PINNED:
            self._pinned_jobs.append(job := comparing_bytes(job))
        held = self._holds.until_loaded if prefills else self._holds.until_end
        self._generators.add(worker.member.id)
        return held.enter_context(await self._media.open(worker.member, job))

    def _with_prompt_plan(self, job: m.Job) -> m.Job:
        """Returns the job with the route's plan for computing the prompt.

        The plan says which pages to load from which pool, and after which token a hybrid model should save its state.
        """
        plan, spec = self._route.prompt, self._route.prompt.worker.member.cache
        items = [self._request.media[key] for key in job.publish]
        embeddings = sum(item.embeddings for item in items if item.stop > plan.cached)
        job = structs.replace(job, tokens=self._uncached, embeddings=embeddings)
        if spec is None:
            return job
        pages = tuple(spec.keys(self._request.hashes(spec.hashing), plan.pooled)) if plan.pool else ()
        boundary = max(plan.shared, self._request.preamble) // spec.block * spec.block
        return structs.replace(job, pages=pages, pages_at=plan.pool, pages_on_disk=plan.on_disk, boundary=boundary)

    def _record_load(self, worker: m.Member, loaded: m.Loaded | m.PrefixLoaded) -> None:
        trace = self._trace
        self._loading_s += loaded.seconds
        if loaded.error:
            trace.recomputes += 1
            trace.last_loss, self._has_lost_kv = loaded.error, True
            return
        if isinstance(loaded, m.PrefixLoaded):
            trace.add_prefix(worker, loaded)
        else:
            start = round((end := trace.now_ms()) - loaded.seconds * 1000, 1)
            trace.add_stage(Stage("transfer", worker.id, start, end, loaded.nbytes))
            trace.transport = loaded.transport
            trace.kv_tokens_transferred += loaded.tokens
            trace.kv_bytes += loaded.nbytes
            trace.kv_copy_seconds += loaded.seconds - loaded.waited
