"""Resumes output files of format 1, whose image digests cover only the file's size and its first and last bytes.

Such a digest misses a change in the middle of an image. Format 1 results stay unchanged in OUTPUT, the job's file of
results. A job that resumes them saves each image's full digest in a hidden file beside OUTPUT, so that later runs
detect any change. The hidden file is a NumPy array of pairs: each request's digests in formats 1 and 2.
"""

import os
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

_END_BYTES = 4096


def size_and_ends(image: BinaryIO) -> tuple[str, bytes, bytes]:
    image.seek(0)
    head, size = image.read(_END_BYTES), image.seek(0, os.SEEK_END)
    image.seek(max(0, size - _END_BYTES))
    return str(size), head, image.read(_END_BYTES)


def noted_digests(output: Path) -> NDArray[np.uint64]:
    try:
        return np.asarray(np.load(_notes(output)), np.uint64)
    except FileNotFoundError:
        return np.empty((0, 2), np.uint64)
    except (ValueError, EOFError):
        raise OSError(None, "it is damaged; delete it", _notes(output)) from None


def note_digests(output: Path, pairs: NDArray[np.uint64]) -> None:
    partial = _notes(output).with_suffix(".partial")
    with suppress(PermissionError):  # the user may have write access to OUTPUT but not to its folder
        with partial.open("wb") as file:
            np.save(file, pairs)
        partial.replace(_notes(output))


def _notes(output: Path) -> Path:
    target = output.resolve()
    return target.with_name(f".{target.name}.digests-v2")
