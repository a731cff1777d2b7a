"""Derives from one vLLM engine request the requests for the encoder, prefill and decode stages."""

import sys
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import cache
from typing import Any

import msgspec
from vllm.config import VllmConfig
from vllm.multimodal.utils import strip_covered_mm_data
from vllm.sampling_params import SamplingParams
from vllm.utils import length_from_prompt_token_ids_or_embeds
from vllm.utils.hashing import get_hash_fn_by_name
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.engine import EngineCoreEventType, EngineCoreOutput, EngineCoreOutputs, EngineCoreRequest
from vllm.v1.request import Request
from vllm.v1.serial_utils import MsgpackDecoder

from ray_epd.actors.engine.client import encode_request
from ray_epd.app.proxy.media.checks import embedding_width
from ray_epd.app.proxy.media.cutting import placeholders
from ray_epd.app.proxy.media.cutting.segments import Segmenting
from ray_epd.app.proxy.media.cutting.tiles import Tiling
from ray_epd.app.proxy.media.file_item import source_of, without_blanks
from ray_epd.app.proxy.media.keys import MediaKeys
from ray_epd.app.proxy.observe.trace import Trace
from ray_epd.app.proxy.routing.route import Demand
from ray_epd.app.proxy.vllm_api.resume import Progress
from ray_epd.connectors import messages as m
from ray_epd.connectors.layout.prefix_keys import BRIEF_DIGITS, Hashing
from ray_epd.connectors.messages.engine_limits import Item


class Model:
    """What all requests to the model share.

    `engine_cuts_last_token` is true if the KV connector drops the last token of a prefill prompt by itself, as stock
    connectors do. `digest` covers the settings that affect embeddings, and goes into every media key.
    """

    def __init__(self, config: VllmConfig, engine_cuts_last_token: bool, digest: str = "") -> None:
        self.config, self.engine_cuts_last_token = config, engine_cuts_last_token
        self.decode = MsgpackDecoder(EngineCoreOutputs).decode
        self.embedding_bytes = embedding_width(config.model_config) * config.model_config.dtype.itemsize
        self.hasher, self.media_keys = cache(_hasher), MediaKeys(config, digest)
        self._tiling, self._segmenting = Tiling(config.model_config), Segmenting(config.model_config)

    def cut(self, feature: Any) -> list[Any]:
        """Returns an image's tiles or a video's segments, or `[feature]` if the item must stay whole."""
        return (self._segmenting if feature.modality == "video" else self._tiling).cut(feature)


class VllmRequest:
    """The pipeline's `Request`. `app/proxy/pipeline/request.py` says what each public member promises."""

    def __init__(
        self,
        request: EngineCoreRequest,
        features: list[Any],
        model: Model,
        trace: Trace,
        emit: Callable[[EngineCoreOutputs, m.Member], None],
        preamble: int,
    ) -> None:
        """`features` are the request's media items, with our keys as their identifiers.

        `emit` is called with the request's part of each step, for the client. `preamble` is the length in tokens of the
        system prompt and tools, or 0 if that is not known.
        """
        self._request, self._model, self._config, self._trace, self._emit = request, model, model.config, trace, emit
        self.preamble = preamble
        self._hashes: dict[tuple[Hashing, int], list[str]] = {}
        self._early = range(0)  # the prompt tokens that this request's partial prefills have computed
        self._uncut = placeholders.untangled(features)
        self._separable = _separable(request, self._uncut)
        parts = [(part, f) for f in self._uncut for part in (model.cut(f) if self._separable else [f])]
        self._sources = {part.identifier: source for part, _ in parts if (source := source_of(part.data))}
        self._files = {source.work.recipe.file: source.file.data for source in self._sources.values()}
        self._features = [replace(part, data=without_blanks(part.data)) for part, _ in parts]
        self.on_files_read: Callable[[], None] | None = None  # called once workers have preprocessed all its files
        items = [_item(part, whole) for part, whole in parts]
        self.media = {item.key: item for item in items} if self._separable else {}
        sizes = {key: item.embeddings * model.embedding_bytes for key, item in self.media.items()}
        tokens = length_from_prompt_token_ids_or_embeds(request.prompt_token_ids, request.prompt_embeds)
        unsplittable, sequence = self._why_unsplittable(tokens), self._sequence(tokens)
        self._demand = Demand(
            tokens, sizes, unsplittable, items=items, sequence=sequence, rank=request.data_parallel_rank
        )
        self._progress = Progress(request, must_replay=not self._separable or self._config.aux_output_config.enabled)

    @property
    def demand(self) -> Demand:
        def briefs(hashing: Hashing) -> list[str]:
            return [digest[-BRIEF_DIGITS:] for digest in self.hashes(hashing)]

        return replace(self._demand, tokens=self._demand.tokens + len(self._progress.extra_prompt), hashes=briefs)

    def hashes(self, hashing: Hashing) -> list[str]:
        """The prompt's block hashes, which cover media, LoRA and salt. Empty if no cache may serve the request."""
        request, extra = self._request, self._progress.extra_prompt
        if request.prompt_embeds is not None or request.sampling_params.skip_reading_prefix_cache:
            return []
        if (hashing, len(extra)) not in self._hashes:
            hashed = Request(
                "",
                [*request.prompt_token_ids, *extra],
                pooling_params=None,
                mm_features=self._features,
                lora_request=request.lora_request,
                cache_salt=request.cache_salt,
                block_hasher=self._model.hasher(hashing),
                **_no_sampling(),
            )
            self._hashes[hashing, len(extra)] = [digest.hex() for digest in hashed.block_hashes]
        return self._hashes[hashing, len(extra)]

    @property
    def sent(self) -> int:
        return len(self._progress.sent)

    @property
    def replayed(self) -> int:
        return self._progress.replayed

    def bare(self) -> "VllmRequest":
        """Returns a request for one token from the same prompt, with no sampling options. No client gets its output."""
        request = msgspec.structs.replace(self._request, **_no_sampling())
        return VllmRequest(request, self._uncut, self._model, Trace(), lambda *_: None, self.preamble)

    def for_encoder(self, key: str, name: str) -> m.Frames:
        """Returns an engine request for one item alone, with the item's placeholder tokens as the prompt."""
        feature = next(f for f in reversed(self._features) if f.identifier == key)
        place, lora = feature.mm_position, self._config.lora_config
        return self._render(
            prompt_token_ids=self._request.prompt_token_ids[place.offset : place.offset + place.length],
            mm_features=[replace(feature, identifier=name, mm_position=replace(place, offset=0))],
            lora_request=self._request.lora_request if lora and lora.enable_tower_connector_lora else None,
            **_no_sampling(),
        )

    @property
    def has_files(self) -> bool:
        return bool(self._sources)

    def files(self, pixels: Collection[str]) -> tuple[m.FileWork, ...]:
        keys = filter(self._sources.__contains__, pixels) if self._separable else self._sources
        return tuple(msgspec.structs.replace(self._sources[key].work, item=key) for key in keys)

    def file(self, name: str) -> bytes:
        return self._files[name]

    def for_head(self, length: int, pixels: Collection[str]) -> m.Frames:
        features = [f for f in self._features_with(pixels) or () if f.mm_position.offset < length]
        tokens = self._request.prompt_token_ids[:length]
        return self._render(prompt_token_ids=tokens, mm_features=features or None, **_no_sampling())

    def computed_early(self, tokens: range) -> None:
        known = self._early or tokens
        self._early = range(min(known.start, tokens.start), max(known.stop, tokens.stop))

    def for_prefill(self, pixels: Collection[str]) -> m.Frames:
        """Returns the engine request for prefill, which computes all of the prompt but its last token.

        Decode must compute that token in order to sample. If prefill had computed it too, decode would have to go back
        one token, which a recurrent layer (Mamba, GDN) cannot do. Stock KV connectors drop the token themselves.
        """
        self._note_files_read(unless=pixels)
        tokens = [*self._request.prompt_token_ids, *self._progress.extra_prompt]
        if not self._model.engine_cuts_last_token:
            tokens.pop()
        return self._render(prompt_token_ids=tokens, mm_features=self._features_with(pixels), **_no_sampling())

    def for_decode(self, pixels: Collection[str]) -> m.Frames:
        self._note_files_read(unless=pixels)
        return encode_request(
            msgspec.structs.replace(self._progress.restart(), mm_features=self._features_with(pixels))
        )

    def deliver(self, output: m.Output, kv: m.Prefilled | None, worker: m.Member) -> None:
        if output.frames:  # as the first one has
            self._note_files_read(unless=None)
            part = self._decoded(output.frames, kv, worker)
        else:
            plain = EngineCoreOutput(self._request.request_id, output.tokens)
            part = EngineCoreOutputs(outputs=[plain], timestamp=output.timestamp, weight_version=output.weight_version)
        if self._progress.advance(part):
            self._trace.output_tokens += len(part.outputs[0].new_token_ids)
            self._trace.first_token_ms = self._trace.first_token_ms or self._trace.now_ms()
            self._emit(part, worker)

    def _note_files_read(self, unless: Collection[str] | None) -> None:
        """`unless` has the items that a job is about to take as pixels. All others have been encoded."""
        if self.on_files_read and (unless is None or not self.files(unless)):
            self.on_files_read()
            self.on_files_read = None

    def _decoded(self, frames: m.Frames, kv: m.Prefilled | None, worker: m.Member) -> EngineCoreOutputs:
        """Deserializes the request's part of a step, and records its cached tokens and preemptions in the trace."""
        part = self._model.decode(frames)
        (decoded,) = part.outputs
        decoded.request_id = self._request.request_id
        if (stats := decoded.prefill_stats) and not self.sent:
            _count_true_reuse(stats, kv, self._early)
            self._trace.add_cached(worker, stats.num_cached_tokens)
        for event in decoded.events or ():
            self._trace.preemptions += event.type == EngineCoreEventType.PREEMPTED
        return part

    def _features_with(self, pixels: Collection[str]) -> list[Any] | None:
        """Returns the media items, with data only for those whose keys are in `pixels`.

        The others keep the small grid fields from which M-RoPE models compute positions.
        """
        if not self._separable:
            return self._features or None
        bare = strip_covered_mm_data(self._features, sys.maxsize, self._config.model_config.uses_mrope)
        return [f if f.identifier in pixels else b for f, b in zip(self._features, bare, strict=True)] or None

    def _render(self, **changes: Any) -> m.Frames:
        return encode_request(msgspec.structs.replace(self._request, **changes))

    def _sequence(self, tokens: int) -> int:
        """Returns the prompt's length plus `max_tokens`, or 0 if that sum reaches the model's context length.

        vLLM sets `max_tokens` to the rest of the context for a request that gives none. Such a request needs no
        particular length, so the 0 lets any worker take it.
        """
        sequence = tokens + (self._request.sampling_params.max_tokens or 0)
        return sequence if sequence < self._config.model_config.max_model_len else 0

    def _why_unsplittable(self, tokens: int) -> str | None:
        model = self._config.model_config
        if not self._separable:
            return "the prompt has embeddings or interleaved media"
        if self._request.sampling_params.skip_reading_prefix_cache or self._config.aux_output_config.enabled:
            return "the request asks about every prompt token"
        if tokens < 2:
            return "a prompt of one token leaves nothing to prefill"
        if any(f.mm_position.offset + f.mm_position.length >= tokens for f in self._features):
            return "the prompt ends inside a media item"
        if self._features and model.multimodal_config.is_multimodal_pruning_enabled():
            return "pruned media changes positions while the prompt is computed"
        return None


def _hasher(hashing: Hashing) -> Any:
    init_none_hash(function := get_hash_fn_by_name(hashing.algorithm))
    return get_request_block_hasher(hashing.unit, function, *([hashing.lookahead] if hashing.lookahead else []))


def _item(feature: Any, whole: Any) -> Item:
    return Item.of(feature, tile_of="" if feature is whole else whole.identifier)


def _separable(request: EngineCoreRequest, features: list[Any]) -> bool:
    """Whether each media item can be encoded on its own, and the rest of the prompt is token ids."""
    if request.prompt_embeds is not None or any(f.modality == "prompt_embeds" for f in features):
        return False
    return not placeholders.overlap(features)


def _no_sampling() -> dict[str, Any]:
    return {"sampling_params": SamplingParams(max_tokens=1, temperature=0)}


def _count_true_reuse(stats: Any, kv: m.Prefilled | None, early: range) -> None:
    """Corrects decode's `stats` to count as cached only the tokens that were cached before the request arrived.

    Decode counts all KV from prefill as a cache hit, and also the `early` tokens, which the request's own partial
    prefills computed.
    """
    if kv is None and not early:
        return

    def reused(cached: int) -> int:
        return cached - len(range(early.start, min(early.stop, cached)))

    cacheable = stats.num_cached_tokens + stats.num_cache_creation_tokens if stats.num_cache_creation_tokens else 0
    if kv is None:
        cached, cacheable = reused(stats.num_cached_tokens), max(cacheable, stats.num_cached_tokens)
    else:
        cached = max(stats.num_local_cached_tokens, reused(kv.cached_tokens))
        cacheable = max(cacheable, kv.cacheable_tokens)
    stats.set(stats.num_prompt_tokens, cached, 0)
    stats.finalize(cacheable)
