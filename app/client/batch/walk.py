"""Finds the images and PDFs in a folder and its subfolders. An unreadable entry does not stop the search."""

import os
import stat
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

# The server cannot read HEIC and HEIF. They are listed so that each such file fails with an error that names it,
# which is clearer than skipping the file.
_SUFFIXES = "jpg jpeg jfif png webp gif bmp tif tiff avif jp2 ppm pgm pbm pnm apng pdf heic heif".split()  # noqa: SIM905


def images(root: Path, passed_over: Counter[str]) -> Iterator[Path]:
    """Yields each file with an image suffix, readable or not, and counts the other files in `passed_over`.

    Hidden entries are ignored. Links are followed, unless they lead back to a folder that the search came through.
    Raises OSError only if `root` itself cannot be listed.
    """
    # Each folder with its own and its ancestors' identities, to detect link cycles.
    folders = [(root, {_identity(root.stat())})]
    while folders:
        folder, above = folders.pop()
        try:
            for path in _visible(folder):
                is_image = path.suffix[1:].lower() in _SUFFIXES
                try:
                    status = path.stat()
                except OSError as error:
                    if is_image:
                        yield path
                    else:
                        passed_over[_unreadable(path.relative_to(root), error)] += 1
                    continue
                if stat.S_ISDIR(status.st_mode):
                    if _identity(status) not in above:
                        folders.append((path, above | {_identity(status)}))
                elif is_image:
                    yield path
                else:
                    passed_over[path.suffix.lower() or "no suffix"] += 1
        except OSError as error:
            if folder == root:
                raise
            passed_over[_unreadable(folder.relative_to(root), error)] += 1


def _visible(folder: Path) -> Iterator[Path]:
    with os.scandir(folder) as entries:  # unlike `iterdir`, this does not hold all names at once
        yield from (folder / entry.name for entry in entries if not entry.name.startswith("."))


def _identity(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino


def _unreadable(name: Path, error: OSError) -> str:
    return f"the unreadable '{name}' ({error.strerror})"
