"""Fetches and decodes media as vLLM's `MediaConnector` does, but within our limits.

A request with a bad item gets a 4xx error that names the item.
"""

import asyncio
import os
from collections import Counter
from collections.abc import Sequence
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import Any

import aiohttp
from vllm import envs
from vllm.exceptions import GracefulHTTPError
from vllm.multimodal.media import MEDIA_CONNECTOR_REGISTRY, MediaConnector

from ray_epd.app.proxy.admission.request_budget import current_exchange, too_large
from ray_epd.app.proxy.media import decode
from ray_epd.app.proxy.media.addresses import Network, guarded_session
from ray_epd.app.proxy.media.download import Downloads
from ray_epd.app.proxy.media.file_item import MediaFile
from ray_epd.app.proxy.media.files.chat import current_chat
from ray_epd.app.proxy.media.files.reading import FileReader
from ray_epd.app.proxy.media.memory import ImageCosts
from ray_epd.connectors.rpc.background import Background


def install(networks: Sequence[Network], images: ImageCosts, reader: FileReader | None) -> None:
    """Has vLLM in this process load media through us, unless VLLM_MEDIA_CONNECTOR names another loader."""
    if envs.VLLM_MEDIA_CONNECTOR != "http":  # "http" is vLLM's default
        return
    connector = partial(_LimitedMediaConnector, guarded_session(networks), images, reader)
    MEDIA_CONNECTOR_REGISTRY.register("ray-epd")(connector)
    os.environ["VLLM_MEDIA_CONNECTOR"] = "ray-epd"


class _LimitedMediaConnector(MediaConnector):
    """A `MediaConnector` that enforces `limits`. vLLM makes one per conversation, and loads its items concurrently."""

    def __init__(
        self, session: aiohttp.ClientSession, images: ImageCosts, reader: FileReader | None = None, **options: Any
    ) -> None:
        """With a `reader`, a chat's items stay files if they can."""
        super().__init__(connection=Downloads(session), **options)
        self._decoders, self._reader = decode.Decoders(images), reader
        self._items: Counter[str] = Counter()
        self._loads = Background()
        self._failure: tuple[str, HTTPStatus] | None = None
        self._namespace = ""

    def _media_cache_path(self, url: str) -> Path:
        """Where vLLM keeps a download if VLLM_MEDIA_CACHE is set. Each namespace has files of its own."""
        return Path(super()._media_cache_path(f"{self._namespace}{url}"))

    async def load_from_url_async(self, url: str, media_io: Any, **options: Any) -> Any:
        """Loads one item, in a task that is cancelled when the client leaves or another item fails.

        The loads that are cancelled because an item failed raise that item's error too, so the client sees the first
        cause.
        """
        kind = type(media_io).__name__.removesuffix("MediaIO").lower()
        self._items[kind] += 1
        name, exchange = f"{kind} {self._items[kind]}", current_exchange.get()
        self._namespace = exchange.namespace  # for vLLM's threads, which do not see the request's context
        try:
            if self._items.total() > exchange.limits.items:
                raise too_large("the number of items", "items", exchange.limits.items)
            load = self._loads.start(self._load(url, media_io, kind, name, options))
            exchange.own(load)
            with exchange.trace.fetching():
                return await load
        except asyncio.CancelledError:
            if self._failure is None:
                raise
        except Exception as error:
            self._failure = self._failure or decode.refusal(name, error)
            error.__traceback__ = None  # breaks a cycle with `load`, which would keep the item's bytes in memory
            for load in self._loads:  # vLLM would wait for all of them before it answers
                load.cancel()
        raise GracefulHTTPError(*self._failure)

    async def _load(self, url: str, media_io: Any, kind: str, name: str, options: dict[str, Any]) -> Any:
        chat, exchange, reader = current_chat.get(), current_exchange.get(), self._reader
        if chat is None or reader is None:
            return await super().load_from_url_async(url, self._decoders.checked(media_io, exchange), **options)
        if chat.given and (item := chat.given.get((kind, url))) is not None:
            if not isinstance(item, MediaFile):
                return item
            self._decoders.count(item.pixels, exchange.limits.pixels)
            return await reader.as_loaded(item, exchange)
        decoder = self._decoders.checked(media_io, exchange, partial(reader.read, media_io, self.media_io_kwargs, name))
        item = await super().load_from_url_async(url, decoder, **options)
        chat.loaded.append((kind, url, item))
        return item
