"""Refuses requests that vLLM's API layer accepts, but that cannot be serialized or would crash an engine."""

import asyncio
import math
from collections import Counter
from collections.abc import Iterator
from http import HTTPStatus
from typing import Any

import msgspec
import torch
from vllm import envs
from vllm.config import VllmConfig
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.serial_utils import MsgpackDecoder

from ray_epd.actors.engine.encoding import encode
from ray_epd.app.proxy.admission.request_budget import RefusedError
from ray_epd.app.proxy.media.checks import MediaChecks
from ray_epd.connectors.upstream import vllm_version

_FLOAT32 = torch.finfo(torch.float32)
_MOST_TOKENS = 1 << 30  # the cap on `max_tokens`: with any prompt's length added, it fits an engine's 32-bit integer
# The options that need not fit into 32 bits, since an engine accepts any value for them that can be serialized.
_CLAMPED = ("top_k", "thinking_token_budget", "stream_interval")
# The large fields, which are left out when we test whether a request can be serialized.
_UNSENT = {"prompt_token_ids": None, "mm_features": None, "prompt_embeds": None}
_SERIALIZATION_ERRORS = (OverflowError, TypeError, ValueError, msgspec.MsgspecError)
# The sizes of the V2 model runner's per-request token lists. vLLM raises in mid-step if a request needs more.
_MOST_LISTED_TOKENS = 1024
_MOST_STOP_TOKENS = 128


class RequestChecks:
    def __init__(self, config: VllmConfig) -> None:
        model = config.model_config
        self._media = MediaChecks(model)
        self._takes_embeddings = bool(model.multimodal_config and model.multimodal_config.enable_mm_embeds)
        self._vocabulary = model.get_vocab_size()
        self._decode = MsgpackDecoder(EngineCoreRequest).decode
        # Each model runner has its own replay plugin, so the plugin that the worker chose tells us its runner. Asking
        # the config for the runner could give another answer here in the proxy than on the worker.
        plugins = str(model.logits_processors)
        self._v2_runner = not vllm_version.HAS_V1_RUNNER or "replay_plugin:" in plugins

    async def check(self, request: EngineCoreRequest) -> None:
        """Raises RefusedError if an engine could not run the request. The message names the field or the item.

        Also caps the request's `max_tokens`, in place.
        """
        if (params := request.sampling_params).min_tokens > _MOST_TOKENS:
            raise RefusedError(HTTPStatus.BAD_REQUEST, f"`min_tokens` may be at most {_MOST_TOKENS}.")
        if params.max_tokens:  # clients say "no limit" with a huge number
            params.max_tokens = min(params.max_tokens, _MOST_TOKENS)
        ready = [(name, f) for name, f in _named(request) if self._takes_embeddings or f.modality == "prompt_embeds"]
        problem = next(self._of_options(request), None) or next(self._of_embeddings(ready), None)
        if not problem:
            tensors = {name: parts for name, f in ready if (parts := self._media.embeddings_of(f.modality, f.data))}
            if request.prompt_embeds is not None:
                tensors["`prompt_embeds`"] = [request.prompt_embeds]
            problem = await asyncio.to_thread(self._first_not_finite, tensors) if tensors else None
        if problem:
            raise RefusedError(HTTPStatus.BAD_REQUEST, problem)

    def _of_options(self, request: EngineCoreRequest) -> Iterator[str]:
        """Yields an error message for each problem with the request's options."""
        params = request.sampling_params
        options = msgspec.structs.asdict(params)
        try:
            self._decode(encode(light := msgspec.structs.replace(request, **_UNSENT)))
        except _SERIALIZATION_ERRORS as error:
            fields = (options | msgspec.structs.asdict(light)).items()
            name = next(
                (f"`{name}`" for name, value in fields if not self._is_serializable(value)), "A field of the request"
            )
            yield f"{name} has a value that cannot be sent to an engine: {error}."
        for name, value in options.items():
            bits = 64 if name == "seed" else 32
            if isinstance(value, int) and name not in _CLAMPED and not -(2 ** (bits - 1)) <= value < 2 ** (bits - 1):
                with_n = ", also with the index of each of `n` sequences added" if name == "seed" else ""
                yield f"`{name}` must fit into {bits} bits{with_n}."
        if not _FLOAT32.tiny <= params.repetition_penalty <= _FLOAT32.max:
            yield "`repetition_penalty` must fit into a 32-bit float."
        if not all(abs(bias) <= _FLOAT32.max or bias == -math.inf for bias in (params.logit_bias or {}).values()):
            yield "Each value of `logit_bias` must fit into a 32-bit float."
        yield from self._of_token_lists(params)

    def _of_token_lists(self, params: Any) -> Iterator[str]:
        bad_words = params.bad_words_token_ids or ()
        banned = [token for word in bad_words for token in word]
        stops = params.all_stop_token_ids if params.min_tokens else ()  # an engine indexes logits with them only then
        # vLLM normally derives these token ids itself, and so does not check them. But a client of
        # /inference/v1/generate can set them directly.
        if not all(bad_words) or not all(0 <= t < self._vocabulary for t in (*banned, *stops)):
            yield "The tokens of `bad_words` and `stop_token_ids` must be in the model's vocabulary."
        if self._v2_runner:
            for what, tokens, most in (
                ("`allowed_token_ids`", params.allowed_token_ids, _MOST_LISTED_TOKENS),
                ("`logit_bias`", params.logit_bias, _MOST_LISTED_TOKENS),
                ("With `min_tokens`, `stop_token_ids`", stops, _MOST_STOP_TOKENS),
                ("`bad_words`", banned, envs.VLLM_MAX_BAD_WORDS_TOTAL_TOKENS),
            ):
                if len(tokens or ()) > most:
                    yield f"{what} may have at most {most} tokens, and has {len(tokens)}."

    def _of_embeddings(self, items: list[tuple[str, Any]]) -> Iterator[str]:
        for name, item in items:
            if problem := self._media.of_embeddings(item.modality, item.data, item.mm_position.get_num_embeds()):
                yield f"Cannot use {name} of the request: {problem}."

    def _first_not_finite(self, embeddings: dict[str, list[torch.Tensor]]) -> str | None:
        bad = (name for name, tensors in embeddings.items() if not self._media.finite(tensors))
        return next((f"The embeddings of {name} have values that are not finite." for name in bad), None)

    def _is_serializable(self, value: Any) -> bool:
        try:
            encode(value)
        except _SERIALIZATION_ERRORS:
            return False
        return True


def _named(request: EngineCoreRequest) -> Iterator[tuple[str, Any]]:
    """Each media item with a name such as `image 2`."""
    seen: Counter[str] = Counter()
    for feature in request.mm_features or ():
        seen[feature.modality] += 1
        yield f"{feature.modality} {seen[feature.modality]}", feature
