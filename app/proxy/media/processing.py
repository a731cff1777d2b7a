"""Wraps vLLM's multimodal processing, to isolate its cache by namespace and to make its errors clearer.

Plain vLLM has one cache for all clients, and uses a `uuid` as the item's hash. Whoever sent a `uuid` first would then
decide which item it stands for, even in a request that brings other data. Here a request finds only the items of its
namespace, and finds them by their content.
"""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from contextvars import ContextVar, copy_context
from dataclasses import replace
from functools import partial
from pickle import UnpicklingError
from typing import Any

import numpy as np
from vllm.exceptions import VLLMValidationError
from vllm.multimodal.hasher import MultiModalHasher

from ray_epd.app.proxy.admission.namespaces import name_in
from ray_epd.app.proxy.admission.request_budget import current_exchange
from ray_epd.app.proxy.media.cache import Aliases, MediaCache
from ray_epd.app.proxy.media.keys import detached
from ray_epd.connectors.upstream.patches.media import APPLY_PROCESSOR, NAME_CACHE_MISSES, PROCESS_MEDIA

_Process = Callable[..., Awaitable[Any]]

# What vLLM raises, and answers with a 500, if a client's media is malformed.
MALFORMED = (ArithmeticError, AssertionError, AttributeError, EOFError, LookupError, RuntimeError, UnpicklingError)


def install(renderer: Any, media_cache: MediaCache) -> None:
    """Patches the renderer and its processor. Call it once, before the first request."""

    def around(process: _Process) -> _Process:
        if renderer.mm_processor_cache is not None:
            process = _confine_cache(renderer, media_cache)
        return partial(_process_or_refuse, process)

    PROCESS_MEDIA.wrap(renderer, around)


class Lookup:
    """Resolves a request's `uuid`s and limits its cache lookups to its namespace, for one run of the processor."""

    def __init__(self, namespace: str, cache: Any, aliases: Aliases, algorithm: str) -> None:
        """`cache` is vLLM's main processor cache, and `algorithm` its `mm_hasher_algorithm`."""
        self._namespace, self._cache, self._aliases, self._algorithm = namespace, cache, aliases, algorithm
        self.sent: dict[str, str] = {}  # the aliases that came with data, and the digest of that data
        self.unknown: list[str] = []  # the aliases that came without data, and that this replica does not know

    def confined(self, inputs: Any) -> Any:
        """Returns a copy of vLLM's ProcessorInputs that sees only this namespace's part of the cache.

        In the copy, each `uuid` is replaced by the digest of its item's content.
        """
        given = inputs.mm_uuid_items or {}
        digests = {
            modality: [self._digest(modality, uuid, items, index) for index, uuid in enumerate(given[modality])]
            for modality, items in inputs.mm_data_items.items()
            if modality in given
        }
        # vLLM gives /render and /tokenize a second cache, since its main cache may have to stay in step with a cache in
        # the engine. Our engines have no such cache, so all routes can share the main one.
        cache = None if inputs.cache is None else _CacheView(self._cache, self._namespace)
        return replace(inputs, mm_uuid_items=digests, cache=cache)

    def _digest(self, modality: str, uuid: object, items: Any, index: int) -> str | None:
        """Returns the content digest to use in place of the item's `uuid`, or None to let vLLM hash the item.

        An unknown `uuid` without data gets a name that no item has, so that vLLM reports a cache miss.
        """
        if uuid is None:
            return None
        alias = name_in(self._namespace, "uuid", modality, uuid)
        if items[index] is None:
            if (known := self.sent.get(alias) or self._aliases.recall(alias)) is None:
                self.unknown.append(alias)
            return known or alias
        data = detached(items.get_item_for_hash(index))
        self.sent[alias] = MultiModalHasher.hash_kwargs(self._algorithm, modality=modality, data=data)
        return self.sent[alias]


class _CacheView:
    """One namespace's view of vLLM's processor cache.

    It has only the methods that the processor calls, so that no other method can bypass the namespace.
    """

    def __init__(self, cache: Any, namespace: str) -> None:
        self._cache, self._namespace = cache, namespace

    def entry(self, mm_hash: str) -> str:
        """The name of this item in the whole cache."""
        return name_in(self._namespace, mm_hash)

    def is_cached(self, mm_hashes: list[str]) -> list[bool]:
        return [self._cache.is_cached_item(self.entry(mm_hash)) for mm_hash in mm_hashes]

    def get_cached_item(self, mm_hash: str) -> Any:
        return self._cache.get_cached_item(self.entry(mm_hash))

    def get_and_update_item(self, mm_item: Any, mm_hash: str) -> Any:
        return self._cache.get_and_update_item(mm_item, self.entry(mm_hash))

    def touch_sender_cache_item(self, mm_hash: str) -> None:
        self._cache.touch_sender_cache_item(self.entry(mm_hash))

    def release_sender_touches(self) -> None:
        self._cache.release_sender_touches()


_current_lookup: ContextVar[Lookup] = ContextVar("current_lookup")


class _MissError(ValueError):
    """vLLM's cache-miss error, with the cache keys of the items that came without data."""

    def __init__(self, error: ValueError, entries: list[str]) -> None:
        super().__init__(*error.args)
        self.entries = entries


def _confine_cache(renderer: Any, cache: MediaCache) -> _Process:
    """Makes each request use the cache through a `Lookup`.

    Returns what takes the place of the renderer's `_process_multimodal_async`.
    """
    algorithm = renderer.model_config.get_multimodal_config().mm_hasher_algorithm

    def new_lookup() -> Lookup:
        return Lookup(current_exchange.get().namespace, renderer.mm_processor_cache, cache.aliases, algorithm)

    def apply_confined(apply: Callable[..., Any], inputs: Any, timing_ctx: Any) -> Any:
        if current_exchange.get(None):  # vLLM's warm-up runs outside any request
            inputs = (_current_lookup.get(None) or new_lookup()).confined(inputs)
        return apply(inputs, timing_ctx)

    async def process_with(lookup: Lookup, process: Callable[[], Any]) -> Any:
        """Runs `process` on the processor's thread, as vLLM does, but with the request's context variables."""
        context = copy_context()
        context.run(_current_lookup.set, lookup)
        result = await asyncio.get_running_loop().run_in_executor(renderer._mm_executor, context.run, process)
        await cache.aliases.assign(lookup.sent)
        return result

    async def process_or_borrow(*args: Any, **options: Any) -> Any:
        """Processes the media. After a cache miss, copies what is missing from another replica and tries again.

        That can take two rounds: the first fetches an unknown alias, and the second the item that it points to.
        """
        process, borrowed = partial(renderer._process_multimodal, *args, **options), 0
        while True:
            try:
                return await process_with(lookup := new_lookup(), process)
            except _MissError as miss:
                if borrowed == 2 or not await cache.borrow(lookup.unknown or miss.entries):
                    raise ValueError(*miss.args) from None
                borrowed += 1

    APPLY_PROCESSOR.wrap(renderer.mm_processor, lambda apply: partial(apply_confined, apply))
    NAME_CACHE_MISSES.wrap(renderer.mm_processor, _naming_misses)
    return process_or_borrow


def _naming_misses(find_missing: Callable[..., Any]) -> Callable[..., Any]:
    def find_missing_by_name(cache: Any, mm_data_items: Any, mm_hashes: dict[str, list[str]]) -> Any:
        try:
            return find_missing(cache=cache, mm_data_items=mm_data_items, mm_hashes=mm_hashes)
        except ValueError as error:
            without_data = [
                cache.entry(mm_hash)
                for modality, hashes in mm_hashes.items()
                for index, mm_hash in enumerate(hashes)
                if mm_data_items[modality][index] is None
            ]
            raise _MissError(error, without_data) from None

    return find_missing_by_name


async def _process_or_refuse(
    process: _Process, prompt: Any, mm_data: Mapping[str, Any], *args: Any, **options: Any
) -> Any:
    """Processes the media. If it is empty, malformed or does not fit its prompt, raises an error that becomes a 400."""
    # Transcription routes decode their upload themselves, so `decode.py` has not checked this audio.
    if _has_empty_audio(mm_data.get("audio")):
        raise ValueError("Cannot use the audio of the request: it is an audio clip with no samples")
    try:
        return await process(prompt, mm_data, *args, **options)
    except MALFORMED as error:
        raise VLLMValidationError(
            "The media of the request is malformed or does not fit its prompt, as when `truncate_prompt_tokens` "
            f"cuts an item off. {type(error).__name__}: {error!s:.200}"
        ) from error
    except ValueError as error:
        # vLLM 0.32's message dumps the pixels, and leaves out the cause, such as an image that is too narrow.
        failure, _, _ = str(error).partition(" on data=")
        if failure.startswith("Failed to apply") and error.__cause__ and str(error.__cause__) not in failure:
            raise ValueError(f"{failure}: {error.__cause__}") from None
        raise


def _has_empty_audio(audios: Any) -> bool:
    """`audios` may be an array of samples, a pair of samples and their rate, or a list of either."""
    if isinstance(audios, list | tuple):
        return any(map(_has_empty_audio, audios))
    return isinstance(audios, np.ndarray) and audios.size == 0
