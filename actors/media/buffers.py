"""The shared memory in which a preprocessor hands pixels to its worker.

A few buffers are used again and again, since getting and freeing fresh pages costs as much as resizing the image.
"""

import math
import mmap
import os
from collections import deque
from collections.abc import Mapping
from typing import NamedTuple
from weakref import finalize

import numpy as np
import torch

from ray_epd.actors.media.preprocessing import MemoryFile

_ALIGNMENT = 64
_LARGEST_SPARE_BYTES = 64 << 20


class Field(NamedTuple):
    """Where one tensor lies in a buffer."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    offset: int


class PixelBuffer:
    def __init__(self) -> None:
        self.file = MemoryFile("ray-epd-pixels")
        self._mapped: mmap.mmap | None = None

    def mapped(self) -> mmap.mmap:
        if self._mapped is None or len(self._mapped) != self._mapped.size():  # it has grown
            self._mapped = mmap.mmap(self.file.fd, 0, mmap.MAP_SHARED | mmap.MAP_POPULATE)
        return self._mapped


class PixelBuffers:
    def __init__(self, most_spare: int) -> None:
        self._spare: deque[PixelBuffer] = deque(maxlen=most_spare)

    def take(self) -> PixelBuffer:
        """Only `tensors` gives a buffer back. So one that a killed preprocessor may still write to is never reused."""
        return self._spare.pop() if self._spare else PixelBuffer()

    def tensors(self, buffer: PixelBuffer, fields: Mapping[str, Field]) -> dict[str, torch.Tensor]:
        """Returns what `write` has put there, with no copy. The buffer is spare again once no view of these is left."""
        memory = np.frombuffer(buffer.mapped(), np.uint8)
        if len(memory) <= _LARGEST_SPARE_BYTES:
            finalize(memory, self._spare.append, buffer)
        return {
            name: torch.frombuffer(memory, dtype=dtype, count=math.prod(shape), offset=offset).view(shape)
            for name, (dtype, shape, offset) in fields.items()
        }


def write(pixels: Mapping[str, torch.Tensor], path: str) -> dict[str, Field]:
    """Writes the tensors over what the buffer at this path had before."""
    fields = {}
    with os.fdopen(os.open(path, os.O_WRONLY), "wb") as file:
        for name, tensor in pixels.items():
            fields[name] = Field(tensor.dtype, tuple(tensor.shape), file.seek(-file.tell() % _ALIGNMENT, os.SEEK_CUR))
            file.write(tensor.contiguous().view(-1).view(torch.uint8).numpy().data)
    return fields
