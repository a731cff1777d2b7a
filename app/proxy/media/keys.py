"""The key under which the fleet shares a media item's embedding, and the KV of the prompts that contain it.

vLLM's own identifier will not do. It may be a counter (when both of vLLM's caches are off), a client's `uuid`, an id
from an image's metadata, or any hash that a client of /inference/v1/generate sends. Two processes could then give the
same name to different items. So we hash the item's content. For a file, that is its bytes with all options, the
processor's settings and the libraries' versions. For any other item it is the result of processing.
"""

import asyncio
import hashlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from importlib.metadata import version
from typing import Any
from weakref import finalize

import cv2
import PIL
import transformers
import vllm
from torch import Tensor
from vllm.config import VllmConfig
from vllm.multimodal.hasher import MultiModalHasher
from vllm.utils.jsontree import json_map_leaves
from vllm.v1.engine import EngineCoreRequest

from ray_epd.app.proxy.media.file_item import source_of

_KEY_DIGITS = 40
# A disk cache outlives an upgrade of the libraries that make pixels of a file.
_VERSIONS = *(library.__version__ for library in (vllm, transformers, PIL, cv2)), version("pypdfium2")


class MediaKeys:
    def __init__(self, config: VllmConfig, model: str = "") -> None:
        """`model` is the model's digest. It is part of each key, so a pool never serves an earlier model's entries."""
        self._config, self._model = config, model
        # One thread, so that an item which several sequences share is hashed once. vLLM processes items on one too.
        self._thread = ThreadPoolExecutor(1, "media-keys")
        self._digests: dict[int, str] = {}  # by `id(item)`; an entry is dropped when its item is garbage-collected

    async def keyed(self, request: EngineCoreRequest) -> list[Any]:
        """Returns copies of the request's media features, with our keys as identifiers.

        Every feature must have its data. The keys cover the request's `cache_salt`, into which `Relay` has already put
        the request's namespace.
        """
        lora, tuned = self._config.lora_config, request.lora_request
        tower = tuned.lora_int_id if tuned and lora and lora.enable_tower_connector_lora else None
        features = []
        for feature in request.mm_features or ():
            digest = _of_file(feature.data) or self._digests.get(id(feature.data))
            digest = digest or await asyncio.wrap_future(self._thread.submit(self._digest, feature.data))
            embeddings = feature.mm_position.get_num_embeds()
            parts = (self._model, digest, feature.modality, embeddings, tower, request.cache_salt)
            key = hashlib.sha256(ascii(parts).encode()).hexdigest()[:_KEY_DIGITS]
            features.append(replace(feature, identifier=key))
        return features

    def _digest(self, item: Any) -> str:
        if id(item) not in self._digests:
            algorithm = self._config.model_config.get_multimodal_config().mm_hasher_algorithm
            # vLLM lists an item's fields in the order of a set, which differs from one process to the next.
            fields = dict(sorted(item.get_data().items()))
            self._digests[id(item)] = MultiModalHasher.hash_kwargs(algorithm, item=detached(fields))
            finalize(item, self._digests.pop, id(item))
        return self._digests[id(item)]


def _of_file(item: Any) -> str | None:
    if (source := source_of(item)) is None:
        return None
    return ascii((source.work.recipe, source.work.outline, _VERSIONS))


def detached(fields: Any) -> Any:
    """Returns `fields` with every tensor detached.

    A client may have saved its embeddings with `requires_grad`, and vLLM's hasher cannot read such a tensor.
    """
    return json_map_leaves(lambda leaf: leaf.detach() if isinstance(leaf, Tensor) else leaf, fields)
