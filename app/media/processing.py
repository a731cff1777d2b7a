"""Has vLLM's renderer process each request's media through a `Lookup`, and borrow from other replicas after a miss."""

import asyncio
from collections.abc import Callable
from contextvars import ContextVar, copy_context
from functools import partial
from typing import Any

from ray_epd.app.admission.request_budget import current_exchange
from ray_epd.app.media.cache import MediaCache
from ray_epd.app.media.lookup import Lookup

_current_lookup: ContextVar[Lookup] = ContextVar("current_lookup")


class _MissError(ValueError):
    """vLLM's own error, and the cache's names for the items that came without data."""

    def __init__(self, error: ValueError, entries: list[str]) -> None:
        super().__init__(*error.args)
        self.entries = entries


def install(renderer: Any, cache: MediaCache) -> None:
    """Call before anything else wraps `_process_multimodal_async`. Does nothing if the processor cache is off."""
    if renderer.mm_processor_cache is None:
        return
    processor, algorithm = renderer.mm_processor, renderer.model_config.get_multimodal_config().mm_hasher_algorithm
    apply = processor.apply

    def new_lookup() -> Lookup:
        return Lookup(current_exchange.get().namespace, cache.aliases, algorithm)

    def apply_confined(inputs: Any, *args: Any, **options: Any) -> Any:
        if current_exchange.get(None):  # a warm-up has none
            inputs = (_current_lookup.get(None) or new_lookup()).confined(inputs)
        return apply(inputs, *args, **options)

    async def process_with(lookup: Lookup, process: Callable[[], Any]) -> Any:
        """As vLLM does it, but the processor's thread sees the request's context."""
        context = copy_context()
        context.run(_current_lookup.set, lookup)
        result = await asyncio.get_running_loop().run_in_executor(renderer._mm_executor, context.run, process)
        await cache.aliases.assign(lookup.sent)
        return result

    async def process_or_borrow(*args: Any, **options: Any) -> Any:
        """A first miss may be for want of an alias, and only the second then tells which item is wanted."""
        process, borrowed = partial(renderer._process_multimodal, *args, **options), 0
        while True:
            try:
                return await process_with(lookup := new_lookup(), process)
            except _MissError as miss:
                if borrowed == 2 or not await cache.borrow(lookup.unknown or miss.entries):
                    raise ValueError(*miss.args) from None
                borrowed += 1

    processor.apply, processor._get_cache_missing_items = apply_confined, _naming_misses(processor)
    renderer._process_multimodal_async = process_or_borrow


def _naming_misses(processor: Any) -> Callable[..., Any]:
    find_missing = processor._get_cache_missing_items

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
