"""What one run of vLLM's media processor may find in its cache: items of the request's namespace, by their content.

Left to itself, vLLM has one cache for all clients, and takes a `uuid` for the item's hash. Whoever sent a `uuid` first
would then decide what it shows, even to a request that brings other data.
"""

from dataclasses import replace
from typing import Any

from vllm.multimodal.hasher import MultiModalHasher

from ray_epd.app.admission.namespaces import name_in
from ray_epd.app.media.aliases import Aliases
from ray_epd.app.media.keys import detached


class Lookup:
    def __init__(self, namespace: str, aliases: Aliases, algorithm: str) -> None:
        """`algorithm` is vLLM's `mm_hasher_algorithm`."""
        self._namespace, self._aliases, self._algorithm = namespace, aliases, algorithm
        self.sent: dict[str, str] = {}  # the aliases that came with data, and the digest of that data
        self.unknown: list[str] = []  # those that came without, and that this replica does not know

    def confined(self, inputs: Any) -> Any:
        """Returns vLLM's ProcessorInputs with the namespace's part of the cache, and a digest for each `uuid`."""
        given = inputs.mm_uuid_items or {}
        digests = {
            modality: [self._digest(modality, uuid, items, index) for index, uuid in enumerate(given[modality])]
            for modality, items in inputs.mm_data_items.items()
            if modality in given
        }
        cache = None if inputs.cache is None else _CacheView(inputs.cache, self._namespace)
        return replace(inputs, mm_uuid_items=digests, cache=cache)

    def _digest(self, modality: str, uuid: object, items: Any, index: int) -> str | None:
        """None lets vLLM hash the item. An unknown `uuid` gets a name that no item has, so that vLLM reports a miss."""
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
    """The methods of vLLM's cache that its processor calls. Any other is missing, so that none can bypass the view."""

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
