"""Builds the vLLM decoder that a recipe describes, and decodes a whole item with it."""

import json
from typing import Any, BinaryIO

from vllm.multimodal.media import ImageMediaIO, VideoMediaIO

from ray_epd.actors.media import images, video
from ray_epd.connectors.messages.media import Recipe


def decoder_of(recipe: Recipe) -> Any:
    options = json.loads(recipe.decoder)
    of_images = ImageMediaIO(**options.get("image", {}))
    return of_images if recipe.modality == "image" else VideoMediaIO(of_images, **options["video"])


def decode(recipe: Recipe, file: BinaryIO) -> Any:
    """Returns the item as vLLM's processor takes it. It checks none of `limits`, so the proxy must have done that."""
    decoder = decoder_of(recipe)
    if recipe.page is not None:
        return images.decode_page(file, recipe.page, decoder, apart=False)
    data = file.read()
    if recipe.video is None:
        return decoder.load_bytes(data)
    with video.watched(decoder, video.WatchedVideo(data, recipe.video)) as watched:
        return watched.load_bytes(data)
