"""Puts our handling of media into vLLM's API layer."""

from collections.abc import Sequence
from typing import Any

from ray_epd.app.proxy.media import fetch, processing
from ray_epd.app.proxy.media.addresses import Network
from ray_epd.app.proxy.media.cache import MediaCache
from ray_epd.app.proxy.media.decode import FileDecoder
from ray_epd.app.proxy.media.files import chat
from ray_epd.app.proxy.media.files.outlines import Outlines
from ray_epd.app.proxy.media.files.reading import FileReader
from ray_epd.app.proxy.media.memory import ImageCosts


def install(renderer: Any, cache: MediaCache, networks: Sequence[Network]) -> None:
    """Call it once, before the first request. `networks` are the private ones from which media may be fetched."""
    images = ImageCosts(renderer)
    if renderer.mm_processor is None:
        processing.install(renderer, cache)
        fetch.install(networks, images, None)
        return
    outlines = Outlines(renderer, images, decoder := FileDecoder(images))
    outlines.install()
    processing.install(renderer, cache)
    outlines.surround()
    algorithm = renderer.model_config.get_multimodal_config().mm_hasher_algorithm
    fetch.install(networks, images, FileReader(algorithm, outlines.modalities, decoder))
    chat.install(renderer, cache)
