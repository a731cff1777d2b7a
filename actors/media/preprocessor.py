"""A preprocessor: a process beside a worker's engine that turns one file at a time into pixels."""

import ctypes
import json
import logging
import os
import pickle
import resource
from functools import partial
from pathlib import Path
from typing import BinaryIO, Literal

import psutil
import torch
from PIL import Image
from vllm.multimodal.gpu_ipc_memory import maybe_init_mm_gpu_ipc_pool
from vllm.plugins import load_general_plugins

from ray_epd.actors.media import buffers, decoding, video
from ray_epd.actors.media.processor import ItemProcessor
from ray_epd.connectors import messages as m

logger = logging.getLogger(__name__)

_NICENESS = 10  # engines get the cores first, since a late step delays every stream
_KEPT_HEAP_BYTES = 512 << 20
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # glibc's names for `mallopt`
_SPARE_BYTES = 2 << 30  # beyond `limits.memory`, mostly for the stacks of a video decoder's threads


class Preprocessor:
    async def load(self, pickled_config: bytes, most_bytes: int | None) -> None:
        """Loads the model's processor. `most_bytes` bounds the memory for one item, and is None beside a device."""
        load_general_plugins()
        model = pickle.loads(pickled_config)[1].model_config  # from our own worker
        os.nice(_NICENESS)
        torch.set_num_threads(1)  # a worker has several preprocessors instead
        maybe_init_mm_gpu_ipc_pool(model.multimodal_config.mm_ipc_gpu_memory_gb)
        self._processor = ItemProcessor(model)
        try:
            self._processor.process("image", Image.new("RGB", (224, 224)), {})  # the first item also loads code
        except Exception as error:
            logger.info("The processor refused a trial image: %r", error)
        _keep_freed_memory()
        if most_bytes is not None:
            limit = psutil.Process().memory_info().data + most_bytes + _SPARE_BYTES
            resource.setrlimit(resource.RLIMIT_DATA, (limit, resource.getrlimit(resource.RLIMIT_DATA)[1]))

    async def ping(self) -> None:
        """Shows that the process was alive before an item, so that an earlier death is not blamed on that."""

    async def preprocess(
        self, work: m.FileWork, source: str, target: str
    ) -> dict[str, buffers.Field] | Literal["unreadable", "differs"]:
        """Reads the file at the path `source`, and writes its pixels to `target`, if they fit the outline."""
        try:
            with Path(source).open("rb") as file:
                pixels = self._segment(work, file) if work.segment else self._whole(work, file)
        except Exception as error:  # the proxy tries again itself, and tells the client the cause
            logger.info("An item could not be preprocessed (%s)", type(error).__name__)
            return "unreadable"
        return "differs" if pixels is None else buffers.write(pixels, target)

    def _whole(self, work: m.FileWork, file: BinaryIO) -> dict[str, torch.Tensor] | None:
        recipe = work.recipe
        processed = self._processor.process(
            recipe.modality, decoding.decode(recipe, file), json.loads(recipe.processor)
        )
        fits = self._processor.outline(processed, work.rows) == work.outline
        return {name: processed.item[name].data for name in work.rows} if fits else None

    def _segment(self, work: m.FileWork, file: BinaryIO) -> dict[str, torch.Tensor] | None:
        assert work.segment is not None
        if (
            frames := video.read_segment(file, work.segment, partial(self._processor.resized, work.segment.size))
        ) is None:
            return None
        processed = self._processor.process_segment(frames, json.loads(work.recipe.processor))
        pixels = {name: processed.item[name].data for name in work.rows}
        return pixels if self._processor.outline_of_segment(pixels) == work.outline else None


def _keep_freed_memory() -> None:
    """Has malloc reuse one item's memory for the next. Fresh pages would take about as long as the work on them."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, _KEPT_HEAP_BYTES)
