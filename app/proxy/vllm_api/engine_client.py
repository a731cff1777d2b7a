"""Replaces the engine client of vLLM's API layer, and sends requests through our pipeline instead of to an engine."""

import asyncio
import logging
from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial
from http import HTTPStatus
from types import SimpleNamespace
from typing import Any

import msgspec
from vllm.exceptions import GracefulHTTPError
from vllm.v1.engine import EngineCoreOutputs, EngineCoreRequest

from ray_epd.actors.engine.step_outputs import JoinedStep
from ray_epd.app.proxy.admission.early_refusal import HeldStream, current_stream
from ray_epd.app.proxy.admission.namespaces import name_in, narrowed
from ray_epd.app.proxy.admission.request_budget import RefusedError, current_exchange
from ray_epd.app.proxy.observe.metrics import Observer
from ray_epd.app.proxy.observe.trace import Trace
from ray_epd.app.proxy.pipeline.deadline import Origin
from ray_epd.app.proxy.pipeline.errors import FileError, UnservableError
from ray_epd.app.proxy.pipeline.quarantine import Content
from ray_epd.app.proxy.pipeline.retry import Pipeline
from ray_epd.app.proxy.routing.policy import UnschedulableError
from ray_epd.app.proxy.vllm_api.fingerprints import fingerprints
from ray_epd.app.proxy.vllm_api.request import Model, VllmRequest
from ray_epd.app.proxy.vllm_api.request_checks import RequestChecks
from ray_epd.app.proxy.vllm_api.system_prompt import Preambles
from ray_epd.connectors import messages as m

logger = logging.getLogger(__name__)

_BYTES_PER_SEQUENCE = 64 << 10  # charged to `limits.memory` while a sequence runs
_FILE_PROBLEMS = {
    "crashed": "its decoder crashed or hung",
    "unreadable": "a worker could not decode it",
    "differs": "on a worker it turned out to differ from what its header said",
}


class Relay:
    """The part of vLLM's EngineCoreClient that AsyncLLM uses. Each sequence runs through the pipeline as a task."""

    engine_ranks_managed = (0,)
    resources = SimpleNamespace(engine_dead=False, stop_requested=False)  # a worker's death must not end the proxy
    tasks: tuple[str, ...]
    answering: m.Member  # the worker whose outputs the API layer took last
    preambles: Preambles | None = None  # finds where a system prompt ends; set only for hybrid models
    end: Callable[[str, Exception | None], None]  # ends a request in the API layer, with an error or as aborted

    def __init__(
        self, model: Model, pipeline: Pipeline, observer: Observer, add_lora: Callable[[Any], Awaitable[None]]
    ) -> None:
        self._model, self._pipeline, self._observer, self._add_lora = model, pipeline, observer, add_lora
        self._checks = RequestChecks(model.config)
        self._running: dict[str, asyncio.Task[None]] = {}
        self._steps: deque[tuple[JoinedStep, m.Member]] = deque()
        self._has_steps = asyncio.Event()

    async def add_request_async(self, request: EngineCoreRequest) -> None:
        # vLLM sends such a request only to make a stock connector free its KV. Our jobs release their own pages.
        if request.abort_immediately:
            return
        exchange = current_exchange.get()
        exchange.processed()
        self._observer.begin(request.external_req_id, exchange.trace, len(request.prompt_token_ids or ()))
        exchange.afterwards = partial(self._observer.finish, exchange.trace)
        (stream := current_stream.get()).announce()
        task = self._running[request.request_id] = asyncio.create_task(self._run(request, exchange.trace, stream))
        task.add_done_callback(partial(self._ended, request, exchange.trace))
        exchange.own(task)

    def _ended(self, request: EngineCoreRequest, trace: Trace, task: asyncio.Task[None]) -> None:
        self._running.pop(request.request_id, None)
        trace.end_sequence()
        if task.cancelled():
            self.end(request.request_id, None)

    async def abort_requests_async(self, request_ids: list[str]) -> None:
        for request_id in request_ids:
            if task := self._running.pop(request_id, None):
                task.cancel()

    async def get_output_async(self) -> EngineCoreOutputs:
        """Returns the next batch of outputs, and sets `answering` to the worker that made them.

        This must never raise, since an exception would end vLLM's output loop.
        """
        while not self._steps:
            self._has_steps.clear()
            await self._has_steps.wait()
        step, self.answering = self._steps.popleft()
        return step.whole()

    async def get_supported_tasks_async(self) -> tuple[str, ...]:
        return self.tasks

    async def add_lora_async(self, lora_request: Any) -> bool:
        await self._add_lora(lora_request)
        return True

    def shutdown(self, timeout: float | None = None) -> None:
        """Does nothing: the workers belong to the fleet, and drop this proxy's jobs when its links close."""

    async def _run(self, request: EngineCoreRequest, trace: Trace, stream: HeldStream) -> None:
        try:
            with current_exchange.get().borrow(_BYTES_PER_SEQUENCE):
                await self._check_and_send(request, trace, stream)
        except UnservableError as error:
            trace.error = str(error)
            self._fail(request, stream, str(error), HTTPStatus.SERVICE_UNAVAILABLE)
        except FileError as error:
            self._fail_on_file(request, trace, stream, error.failure)
        except UnschedulableError as error:
            self._refuse(request, trace, stream, RefusedError(HTTPStatus.BAD_REQUEST, str(error)))
        except RefusedError as error:
            self._refuse(request, trace, stream, error)
        except Exception as error:
            trace.error = type(error).__name__
            logger.exception("Request %.100s failed", request.external_req_id)
            self.end(request.request_id, error)

    async def _check_and_send(self, request: EngineCoreRequest, trace: Trace, stream: HeldStream) -> None:
        exchange = current_exchange.get()
        await exchange.sequence_turn(len(request.prompt_token_ids or ()))
        await self._checks.check(request)
        preamble = await self.preambles.end(exchange, request.prompt_token_ids or ()) if self.preambles else 0
        # The salt is part of every cache key in engines and pools, so we put the namespace into it. A client's exchange
        # has the request's own salt in its namespace already, but one of `epd verify` does not, so it is added here.
        namespace = narrowed(exchange.namespace, "salt", request.cache_salt)
        request = msgspec.structs.replace(request, cache_salt=namespace or None)
        features = await self._model.media_keys.keyed(request)
        # vLLM's caches key on an adapter's name and path, which another adapter may reuse, so add its id to the salt.
        if lora := request.lora_request:
            request.cache_salt = narrowed(namespace, "lora", lora.lora_int_id)
        ours = VllmRequest(request, features, self._model, trace, self._emit, preamble)
        items = tuple(dict.fromkeys(item.whole for item in ours.media.values()))
        content = Content(*await fingerprints(request, features, exchange.key_namespace), items, ours.bare)
        if ours.has_files:
            stream.await_files()
            ours.on_files_read = stream.files_are_read
        stream.admit()
        if exchange.pin:
            await self._pipeline.run_pinned(ours, trace, exchange.pin)
        else:
            name = request.session_id or exchange.prompt_cache_key
            session = name_in(namespace, "session", name) if name else ""
            weight = exchange.account.tenant.weight if exchange.account else 1.0
            await self._pipeline.run(ours, trace, content, Origin(exchange.tenant, request.priority, session, weight))

    def _fail_on_file(
        self, request: EngineCoreRequest, trace: Trace, stream: HeldStream, failure: m.NotPreprocessed
    ) -> None:
        """Has the request start over, and be decoded in the proxy. An item that crashed a decoder would crash that."""
        exchange, cause = current_exchange.get(), _FILE_PROBLEMS[failure.cause]
        message = f"Cannot use {failure.label} of the request: {cause}"
        if failure.cause == "crashed":
            return self._refuse(request, trace, stream, RefusedError(HTTPStatus.BAD_REQUEST, message))
        if exchange.may_start_over:
            exchange.void_because = f"{failure.label}: {cause}"
        trace.error = message
        return self._fail(request, stream, message, HTTPStatus.SERVICE_UNAVAILABLE)

    def _refuse(self, request: EngineCoreRequest, trace: Trace, stream: HeldStream, refusal: RefusedError) -> None:
        trace.error = str(refusal)
        stream.refuse(refusal)
        self._fail(request, stream, str(refusal), refusal.status)

    def _fail(self, request: EngineCoreRequest, stream: HeldStream, message: str, status: HTTPStatus) -> None:
        stream.errors.append(error := GracefulHTTPError(message, status))
        self.end(request.request_id, error)

    def _emit(self, part: EngineCoreOutputs, worker: m.Member) -> None:
        """Queues a request's part of a step for vLLM, together with the other parts of that step."""
        if not (self._steps and self._steps[-1][0].add(part)):
            self._steps.append((JoinedStep(part), worker))
            self._has_steps.set()
