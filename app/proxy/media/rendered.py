"""Checks and completes the media of a *rendered* request: one to /inference/v1/generate, already preprocessed.

Such a request gives each item as a hash, with or without its data. Plain vLLM finds an item without data in a cache
inside its engine, which a chat or an earlier rendered request has filled. Our engines have no such cache, so the
proxies keep the items, and put them back into the request.
"""

import asyncio
import hashlib
from collections.abc import Callable
from functools import partial
from typing import Any

from vllm.entrypoints.scale_out.token_in_token_out.mm_features import merge_mm_kwargs_items
from vllm.entrypoints.scale_out.token_in_token_out.mm_serde import decode_mm_kwargs_item, encode_mm_kwargs_item
from vllm.exceptions import VLLMValidationError

from ray_epd.app.proxy.admission.namespaces import name_in
from ray_epd.app.proxy.admission.request_budget import current_exchange
from ray_epd.app.proxy.media.cache import MediaCache, reserve
from ray_epd.app.proxy.media.checks import MediaChecks
from ray_epd.connectors.upstream import vllm_version
from ray_epd.connectors.upstream.patches.media import CHECK_RENDERED_MEDIA

_COPIES_OF_AN_ITEM = 3  # in base64, as bytes, and as tensors


class RenderedMedia:
    def __init__(self, cache: MediaCache, checks: MediaChecks) -> None:
        self._cache, self._checks = cache, checks

    def attach(self, route: Any) -> None:
        """Wraps vLLM's handler of the route, so that each request's media is completed and checked first."""
        processor = route.renderer.mm_processor
        self._limits = processor.info.allowed_mm_limits if processor else {}
        CHECK_RENDERED_MEDIA.wrap(route, lambda serve: partial(self._complete_and_serve, serve))

    async def _complete_and_serve(self, serve: Callable[..., Any], request: Any, raw_request: Any = None) -> Any:
        if request.features:
            await self._complete(request.features, request.token_ids)
        return await serve(request, raw_request)

    async def _complete(self, features: Any, prompt: list[int]) -> None:
        """Checks every item, and fills `features.kwargs_data` with those that came as a hash alone."""
        data = features.kwargs_data or {kind: [None] * len(hashes) for kind, hashes in features.mm_hashes.items()}
        references = (features.kwargs_refs or {}) if vllm_version.RENDERS_REFERENCES else {}
        for modality, hashes in features.mm_hashes.items():
            for index, (name, place) in enumerate(zip(hashes, features.mm_placeholders[modality], strict=True)):
                if modality in references and references[modality][index]:
                    continue
                sent, metadata = data[modality][index], features.mm_metadata and features.mm_metadata[modality][index]
                try:
                    tokens = _embedded_tokens(place, prompt)
                    data[modality][index] = await self._checked(modality, name, sent, metadata, tokens)
                except ValueError as error:
                    message = f"Cannot use {modality[:20]} {index + 1} of the request: {error}."
                    raise VLLMValidationError(message, parameter="features") from None
        features.kwargs_data = data

    async def _checked(self, modality: str, name: str, sent: str | None, metadata: str | None, tokens: int) -> str:
        """Checks one item, and returns its encoded data.

        If the client `sent` data, that is cached and returned. Otherwise the data comes from the cache. Raises
        ValueError if the item is not found, or if the model could not take it.
        """
        namespace = current_exchange.get().namespace
        # What a client sends is kept under an alias, so that it never replaces an item that the processor has made.
        processed, alias = name_in(namespace, name), name_in(namespace, "hash", modality, tokens, name)
        if sent is not None:
            item = await asyncio.to_thread(_decode, sent, "kwargs_data")
        elif (item := await self._cache.item(processed) or await self._cache.kept_item(alias)) is None:
            raise ValueError("it has no `kwargs_data`, and no item with its hash is cached; send it with its data")
        # vLLM lays the fields of `metadata` over the item's own, so the result of that is what an engine gets.
        overrides = None if metadata is None else await asyncio.to_thread(_decode, metadata, "mm_metadata")
        await self._check(modality, merge_mm_kwargs_items(item, overrides), tokens)
        if sent is not None:
            await self._cache.keep(alias, await asyncio.to_thread(_name_by_content, namespace, sent), item)
            return sent
        encoded: str = await asyncio.to_thread(encode_mm_kwargs_item, item)
        reserve(_COPIES_OF_AN_ITEM * len(encoded))
        return encoded

    async def _check(self, modality: str, item: Any, tokens: int) -> None:
        """Raises ValueError if the model could not take the item."""
        # A modality whose limit is 0 may still be given as embeddings.
        takes_it = self._limits.get(modality) or (
            modality in self._limits and self._checks.embeddings_of(modality, item)
        )
        if not takes_it:
            raise ValueError("the model takes no such items")
        if problem := self._checks.of_processed(modality, item, tokens):
            raise ValueError(problem)
        if not await asyncio.to_thread(self._checks.finite, item.get_data()):
            raise ValueError("it has values that are not finite")


def _embedded_tokens(place: Any, prompt: list[int]) -> int:
    """How many of a placeholder's tokens stand for the item. On some models, text lies between them."""
    if vllm_version.RENDERS_EMBED_MASKS:
        return int(place.length if place.is_embed is None else sum(place.is_embed))
    if len(set(prompt[place.offset : place.offset + place.length])) > 1:
        raise ValueError("its placeholder has text in it, and vLLM 0.32 cannot say where; send it as a chat")
    return int(place.length)


def _name_by_content(namespace: str, sent: str) -> str:
    return name_in(namespace, "kwargs_data", hashlib.sha256(sent.encode()).hexdigest())


def _decode(sent: str, field: str) -> Any:
    try:
        return decode_mm_kwargs_item(sent)
    except Exception as error:  # vLLM's decoder trusts its input, and fails in many ways
        raise ValueError(f"its `{field}` cannot be decoded ({type(error).__name__})") from None
