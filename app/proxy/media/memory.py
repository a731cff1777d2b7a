"""Estimates the memory that a media item takes, from its size alone.

The figures are peaks of resident memory, measured with the processors of Qwen3-VL, LLaVA-OneVision, SmolVLM and
Qwen2-Audio, and rounded up.
"""

import logging
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from vllm.config.multimodal import MultiModalDummyOptions
from vllm.multimodal.processing import TimingContext
from vllm.utils.torch_utils import set_default_torch_num_threads

logger = logging.getLogger(__name__)

_MIB = 1 << 20
_MIN_HELD_BYTES = 16 * _MIB
_MOST_PROCESSED_VIDEO_PIXELS = 32_000_000  # processors shrink a video to a budget of about this size
_MODEL_SAMPLE_RATE = 16_000


class Cost(NamedTuple):
    """An item's memory in bytes. `decoding` and `processing` come on top of `held`, but never both at once."""

    held: int = 0  # until the request ends: the decoded item, and then the processed one and its copy in a job
    decoding: int = 0  # while its decoder runs
    processing: int = 0  # while the model's processor has it

    @property
    def peak(self) -> int:
        return self.held + max(self.decoding, self.processing)


def video_cost(frames: int, frame_pixels: int) -> Cost:
    """Estimates a video's memory.

    It is not simply proportional to the pixels: a decoder's threads buffer frames, and processors upscale small frames.
    """
    pixels = frames * frame_pixels
    return Cost(
        held=max(4 * pixels, 2 * _MIB * frames, _MIN_HELD_BYTES),
        decoding=3 * pixels + 48 * frame_pixels,
        processing=max(7 * pixels, 4 * _MIB * frames) + 12 * min(pixels, _MOST_PROCESSED_VIDEO_PIXELS),
    )


def audio_cost(samples: int, channels: int, rate: float) -> Cost:
    """Estimates an audio clip's memory. Most of it goes to resampling, whose input or output may be the larger."""
    resampled = int(samples / rate * _MODEL_SAMPLE_RATE)
    return Cost(
        held=max(4 * samples, _MIN_HELD_BYTES),
        decoding=12 * samples * channels,
        processing=60 * samples + 12 * resampled + 32 * _MIB,
    )


class _ProcessorTrial(NamedTuple):
    pixels: int
    result: int  # the bytes of the processor's output
    floats: int  # how many of those bytes are floats; rescaling and normalizing them takes several float32 copies


class ImageCosts:
    """Estimates an image's memory from trial runs, in which the model's processor is given blank images of three sizes.

    No one formula would do: one processor shrinks an image to 1 MiB, and another cuts any image into 60 MiB of tiles.
    """

    def __init__(self, renderer: Any) -> None:
        self._samples = renderer._mm_executor.submit(_try_images, renderer.mm_processor)  # the processor's thread

    def of(self, width: int, height: int, file_format: str | None) -> Cost:
        """Interpolates between the trials. Blocks until they have run, so do not call it on the event loop."""
        # Each row or column also costs a pointer and weights for resizing, which matter for a very thin image.
        pixels = width * height + 8 * max(width, height)
        sizes, *columns = zip(*self._samples.result(), strict=True)
        result, floats = (int(np.interp(pixels, sizes, column)) for column in columns)
        held, peak = max(4 * pixels, 2 * result), 14 * pixels + 3 * result + 6 * floats
        # Pillow keeps 4 bytes a pixel, and rotating an image or removing its transparency takes up to three copies.
        decoding = (21 if file_format == "JPEG2000" else 12) * pixels
        return Cost(max(held, _MIN_HELD_BYTES), decoding, processing=peak - held)


def _try_images(processor: Any) -> list[_ProcessorTrial]:
    """Processes three blank images: a small, a medium and a large one.

    The large one is at least as big as any image that the processor takes without shrinking it.
    """
    samples = []
    if processor is not None and processor.info.allowed_mm_limits.get("image"):
        try:
            with set_default_torch_num_threads(1):  # as in vLLM's warm-up
                length = processor.info.ctx.model_config.max_model_len
                inputs = processor.get_dummy_inputs(length, {"image": 1}, MultiModalDummyOptions())
                width, height = inputs.mm_data_items["image"].get_image_size(0)
                largest = (width, height) if width * height > 2048 * 2048 else (2048, 2048)
                for size in ((64, 64), (1024, 1024), largest):
                    samples.append(_try_image(processor, inputs, Image.new("RGB", size)))
        except Exception as error:
            cause = type(error).__name__
            logger.warning("The processor refused a trial image (%s), so `limits.memory` may count too little", cause)
    return samples or [_ProcessorTrial(0, 0, 0)]


def _try_image(processor: Any, inputs: Any, image: Image.Image) -> _ProcessorTrial:
    inputs = replace(inputs, mm_data_items=processor.info.parse_mm_data({"image": [image]}))
    fields = processor.apply(inputs, TimingContext(enabled=False))["mm_kwargs"]["image"][0].values()
    tensors = _tensors([field.data for field in fields])
    floats = sum(tensor.nbytes for tensor in tensors if tensor.is_floating_point())
    return _ProcessorTrial(image.width * image.height, sum(tensor.nbytes for tensor in tensors), floats)


def _tensors(data: Any) -> list[torch.Tensor]:
    if isinstance(data, list | tuple):
        return [tensor for part in data for tensor in _tensors(part)]
    return [data] if isinstance(data, torch.Tensor) else []
