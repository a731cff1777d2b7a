"""vLLM's `AsyncLLM` as a proxy needs it: with no engine, and with our checks in front of each prompt."""

from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from typing import Any
from weakref import WeakKeyDictionary

from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.core_client import EngineCoreClient

from ray_epd.app.proxy.admission.guard import INTERNAL_FIELDS, internal_field
from ray_epd.app.proxy.admission.request_budget import Exchange, RefusedError, current_exchange
from ray_epd.app.proxy.observe import spans
from ray_epd.app.proxy.observe.trace import Trace
from ray_epd.app.proxy.vllm_api import metering
from ray_epd.app.proxy.vllm_api.engine_client import Relay
from ray_epd.app.proxy.vllm_api.patches import grammars
from ray_epd.app.proxy.vllm_api.patches.refusals import refusing
from ray_epd.connectors.upstream.patches import api as patches

# The limit on `n` times the prompt's tokens. vLLM copies the prompt for each of `n` detokenizers without yielding to
# the event loop, and this many tokens take half a second.
_MOST_COPIED_TOKENS = 25_000_000
_BYTES_PER_COPIED_TOKEN = 20


class RelayedLLM(AsyncLLM):  # type: ignore[misc]
    def __init__(self, config: Any, relay: Relay, *, log_requests: bool, loggers: list[type]) -> None:
        """Uses `relay` instead of starting an engine, and sets `relay.end`."""
        with _taking_client(relay):
            super().__init__(config, None, log_stats=bool(loggers), log_requests=log_requests, stat_loggers=loggers)
        self.renderer.start_mm_warmup_in_background()  # as vLLM's own client does
        relay.end = self._end_request
        self._traces: WeakKeyDictionary[Any, Trace] = WeakKeyDictionary()  # by the queue of a prompt's outputs
        if self.output_processor.tracing_enabled:
            spans.add_waiting(self.output_processor, self._traces.get)

    def generate(self, prompt: Any, sampling_params: Any, request_id: str, **options: Any) -> Any:
        outputs = super().generate(prompt, sampling_params, request_id, **options)
        return metering.of_generation(outputs, prompt, sampling_params)

    async def add_request(self, request_id: str, prompt: Any, params: Any, *args: Any, **options: Any) -> Any:
        """Checks a prompt's options, and waits for its turn, before vLLM prepares it for the `Relay`.

        vLLM would prepare all the prompts of a batch in one turn of the event loop, and stall every stream meanwhile.
        """
        exchange = current_exchange.get()
        tokens = params.n * len((prompt.get("prompt_token_ids") if isinstance(prompt, dict) else None) or ())
        with refusing():
            _refuse_internal_options(params)
            await grammars.check_aside(params, self.input_processor, exchange)
            _reserve_copies(params, tokens, exchange)
        await exchange.sequence_turn(tokens)
        outputs = await super().add_request(request_id, prompt, params, *args, **options)
        self._traces[outputs] = exchange.trace
        return outputs

    def _end_request(self, request_id: str, error: Exception | None) -> None:
        if state := self.output_processor.request_states.get(request_id):
            if error is not None:
                state.queue.put(error)
            self.output_processor.abort_requests([request_id], internal=True)


@contextmanager
def _taking_client(relay: Relay) -> Iterator[None]:
    def make_client(
        *,
        vllm_config: Any,
        executor_class: None,
        client_addresses: None,
        client_count: int,
        client_index: int,
        renderer: Any,
        collect_stats: bool = False,
        log_stats: bool = False,  # the name of `collect_stats` in 0.32
    ) -> Relay:
        return relay

    with patches.ENGINE_CLIENT.temporarily(EngineCoreClient, staticmethod(make_client)):
        yield


def _refuse_internal_options(params: Any) -> None:
    """Refuses `vllm_xargs` that set a field of our plugins. vLLM reads some of them before it calls the `Relay`."""
    for field in INTERNAL_FIELDS:
        if field in (params.extra_args or ()):
            raise internal_field(field)


def _reserve_copies(params: Any, tokens: int, exchange: Exchange) -> None:
    """Reserves memory for the `n` copies of a prompt, which have this many tokens in all."""
    if tokens > _MOST_COPIED_TOKENS:
        problem = f"`n` times the prompt's tokens is over {_MOST_COPIED_TOKENS}. Spread `n` over more requests."
        raise RefusedError(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, problem)
    # A step of a beam search is not detokenized and is soon over, so nothing is reserved for it.
    if params.detokenize or params.n > 1:
        exchange.reserve(_BYTES_PER_COPIED_TOKEN * tokens)
