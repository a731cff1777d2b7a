"""Names the cause when the model's processor cannot use an item that was decoded well."""

from collections.abc import Mapping
from typing import Any

import numpy as np


def install(renderer: Any) -> None:
    """Wraps the renderer's processing of media, so that its errors give the reason, and empty sound is refused."""
    process = renderer._process_multimodal_async

    async def process_or_explain(prompt: Any, media: Mapping[str, Any], *args: Any, **options: Any) -> Any:
        if _has_empty_sound(media.get("audio")):  # the routes for transcription decode their upload themselves
            raise ValueError("Cannot use the audio of the request: it is a sound with no samples")
        try:
            return await process(prompt, media, *args, **options)
        except ValueError as error:
            # vLLM 0.32 prints the pixels and leaves out the reason, such as a picture that is too narrow.
            failure, _, _ = str(error).partition(" on data=")
            if failure.startswith("Failed to apply") and error.__cause__ and str(error.__cause__) not in failure:
                raise ValueError(f"{failure}: {error.__cause__}") from None
            raise

    renderer._process_multimodal_async = process_or_explain


def _has_empty_sound(sounds: Any) -> bool:
    """`sounds` may be an array of samples, a pair of samples and their rate, or a list of either."""
    if isinstance(sounds, list | tuple):
        return any(map(_has_empty_sound, sounds))
    return isinstance(sounds, np.ndarray) and sounds.size == 0
