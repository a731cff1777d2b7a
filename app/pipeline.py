"""A request's whole way: route, encode, prefill, decode, and recovery from a stage that fails."""

import asyncio
import logging
from collections.abc import Callable, Collection
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Literal
from uuid import uuid4

from ray_epd.app import routing
from ray_epd.app.dispatch import Dispatcher, Request
from ray_epd.app.media import Media
from ray_epd.app.trace import Stage, Trace
from ray_epd.configs.schema import Split
from ray_epd.connectors import messages as m
from ray_epd.connectors.wire import Call, CallError, LinkError, expect

logger = logging.getLogger(__name__)

_MAX_ATTEMPTS = 3
_SUSPICION_S = 3.0
_WORKER_WAIT_S = 900.0  # long enough for a replacement to load a large model


class UnservableError(Exception):
    """The request was given up. The message is for the client."""


class Pipeline:
    def __init__(self, dispatcher: Dispatcher, split: Split) -> None:
        self._dispatcher = dispatcher
        self._split = split

    async def run(self, request: Request, trace: Trace) -> None:
        """Delivers the request's outputs to the last. Cancelling it stops every stage and frees what they hold."""
        demand, failed = request.demand, list[str]()
        while len(failed) < _MAX_ATTEMPTS:
            route = await self._route(demand, failed)
            trace.attempts = max(trace.attempts, len(failed) + 1)
            trace.route.prefill, trace.route.decode, trace.reason = None, route.decode.id, route.reason
            with ExitStack() as held:
                attempt = _Attempt(self._dispatcher, request, trace, route, held)
                try:
                    return await attempt.run()
                except CallError as error:
                    logger.warning("A request failed on %s: %s", attempt.worker.id, error)
                    failed.append(attempt.worker.id)
                    trace.recomputes += 1
                    if not isinstance(error, LinkError):
                        demand = replace(demand, unsplittable="the hand-off from prefill failed")
            if request.started:
                break
        raise UnservableError(f"The request was given up after it failed on {', '.join(failed)}.")

    async def _route(self, demand: routing.Demand, suspects: Collection[str]) -> routing.Route:
        """Suspects are used only if there is nobody else, and the fleet has had a moment to say that they are dead."""
        for avoid, patience in ((suspects, _SUSPICION_S), ((), _WORKER_WAIT_S)):
            with suppress(TimeoutError):
                async with asyncio.timeout(patience):
                    while not (route := routing.choose(demand, self._split, self._dispatcher.snapshot(avoid))):
                        await self._dispatcher.membership.changed()
                    return route
        raise UnservableError(f"No worker became ready in {_WORKER_WAIT_S:g} s.")


class _Attempt:
    def __init__(
        self, dispatcher: Dispatcher, request: Request, trace: Trace, route: routing.Route, held: ExitStack
    ) -> None:
        self._dispatcher, self._request, self._trace, self._route, self._held = dispatcher, request, trace, route, held
        self._media = Media(dispatcher, request, trace, held)
        self._prefill_job = held.enter_context(ExitStack())
        self.worker = route.decode  # the one to blame if the attempt fails

    async def run(self) -> None:
        route = self._route
        self._held.enter_context(self._dispatcher.booked(route.decode))
        if route.prefill:
            self._prefill_job.enter_context(self._dispatcher.booked(route.prefill))
        if self._request.media:
            await self._media.gather(route.use_encoders)
        await self._decode(await self._prefill(route.prefill) if route.prefill else None)

    async def _prefill(self, worker: m.Member) -> m.HeldKV:
        with self._trace.stage("prefill", worker.id):
            _, reply = await self._start(self._prefill_job, worker, "prefill", self._request.for_prefill, None)
        self._trace.route.prefill = worker.id
        return expect(m.HeldKV, reply)

    async def _decode(self, kv: m.HeldKV | None) -> None:
        worker = self._route.decode
        with self._trace.stage("decode", worker.id):
            call, reply = await self._start(self._held, worker, "decode", self._request.for_decode, kv)
            self._prefill_job.close()
            while True:
                output = expect(m.Output, reply)
                self._request.deliver(output, kv)
                if output.finished:
                    return
                reply = await call.next(timeout=None)

    async def _start(
        self,
        held: ExitStack,
        worker: m.Member,
        stage: Literal["prefill", "decode"],
        render: Callable[[Collection[str]], m.Frames],
        kv: m.HeldKV | None,
    ) -> tuple[Call, m.Message | None]:
        """Opens a job, and handles what it reports before its first result. The link's heartbeat bounds the wait."""
        self.worker, media, engine = worker, self._media, self._request.engine if stage == "decode" else None
        while True:
            pool, publish = self._dispatcher.membership.pool_of(worker), {key: key for key in media.pixels}
            job = m.Job(uuid4().hex, stage, render(media.pixels), pool, dict(media.pooled), publish, kv, engine)
            call = await self._dispatcher.open(held, worker, job)
            while isinstance(reply := await call.next(timeout=None), m.Published | m.Loaded):
                if isinstance(reply, m.Loaded):
                    self._loaded(reply)
                else:
                    await media.published(worker, reply)
            if not isinstance(reply, m.Missing):
                media.stop_claiming()
                return call, reply
            media.lose(reply.keys)

    def _loaded(self, loaded: m.Loaded) -> None:
        self._prefill_job.close()
        trace = self._trace
        if loaded.error:
            trace.recomputes += 1
            return
        end = trace.now_ms()
        trace.stages.append(
            Stage("transfer", self.worker.id, round(end - loaded.seconds * 1000, 1), end, loaded.nbytes)
        )
        trace.transport = loaded.transport
        trace.kv_tokens_transferred += loaded.tokens
        trace.kv_bytes += loaded.nbytes
