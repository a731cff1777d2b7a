"""The requests of a batch file or of a folder of pictures. Either is read twice, and never held in memory."""

import json
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from hashlib import blake2b
from pathlib import Path
from typing import Any, NamedTuple

from ray_epd.app.batch import pages
from ray_epd.app.driver.chat_messages import messages
from ray_epd.app.driver.client import CHAT

# The last few are no pictures that the server takes. They fail by name, which is plainer than being passed over.
_SUFFIXES = "jpg jpeg jfif png webp gif bmp tif tiff avif jp2 ppm pgm pbm pnm apng heic heif pdf".split()  # noqa: SIM905
_ENDS = 4096  # bytes at each end of a picture, by which it is told from another of its name and size


class BatchError(Exception):
    """The job cannot begin or go on. The message says what to do."""


class BatchRequest(NamedTuple):
    custom_id: str
    place: str  # its line or name, for a message
    digest: int  # of what it asks
    path: str = CHAT
    body: Mapping[str, Any] | Callable[[], Mapping[str, Any]] = dict  # a function if a file must be read for it
    mistake: str = ""  # why it cannot be sent


def digest(*parts: str | bytes) -> int:
    data = b"\0".join(part.encode(errors="surrogatepass") if isinstance(part, str) else part for part in parts)
    return int.from_bytes(blake2b(data, digest_size=8).digest())


class BatchFile:
    """OpenAI's format: a JSON object on each line, with `custom_id`, `url` and `body`."""

    def __init__(self, path: Path, options: Mapping[str, Any]) -> None:
        """`options` are fields for the bodies that lack them."""
        self.path, self._options = path, options
        self.passed_over: Counter[str] = Counter()

    def __iter__(self) -> Iterator[BatchRequest]:
        with self.path.open(encoding="utf-8-sig", errors="surrogateescape") as lines:
            for number, line in enumerate(lines, 1):
                if text := line.strip().removeprefix("\ufeff"):  # files that were joined have a BOM each
                    yield self._entry(text, f"line {number}")

    def _entry(self, line: str, place: str) -> BatchRequest:
        custom_id = f"({place})"
        try:
            request = json.loads(line.encode().decode())
            if not isinstance(request, dict) or not isinstance(request.get("custom_id"), str):
                raise ValueError("it must be a JSON object whose `custom_id` is text")
            custom_id, path, body = request["custom_id"], request.get("url", CHAT), request.get("body")
            if not isinstance(body, dict):
                raise ValueError("`body` must be a JSON object")
            if request.get("method", "POST") != "POST" or not _is_route(path):
                raise ValueError(f"`method` must be POST, and `url` a path such as {CHAT}")
        except UnicodeError:
            mistake = "it is not UTF-8; save the file as that"
        except json.JSONDecodeError as error:
            mistake = f"it is not JSON ({error.msg} at column {error.colno})"
        except (ValueError, RecursionError) as error:
            mistake = str(error)
        else:
            body = {
                key: value
                for key, value in (dict(self._options) | body).items()
                if key not in ("stream", "stream_options")
            }
            return BatchRequest(custom_id, place, digest(custom_id, path, json.dumps(body, sort_keys=True)), path, body)
        return BatchRequest(custom_id, place, digest(line), mistake=mistake)


def _is_route(path: object) -> bool:
    return isinstance(path, str) and path.startswith("/v1/") and path.replace("/", "").replace("_", "").isalnum()


class PictureFolder:
    """One request for each picture in a folder or below it. Its `custom_id` is its path from there."""

    def __init__(self, path: Path, prompt: str, options: Mapping[str, Any]) -> None:
        self.path, self._prompt, self._options = path, prompt, options
        self.passed_over: Counter[str] = Counter()  # files, by their suffix

    def __iter__(self) -> Iterator[BatchRequest]:
        self.passed_over.clear()
        asked = json.dumps([self._prompt, self._options], sort_keys=True)
        for file in self._pictures(self.path, {self.path.resolve()}):
            name = file.relative_to(self.path).as_posix()
            try:
                yield BatchRequest(name, name, digest(name, asked, *_ends(file)), body=partial(self._body, file))
            except OSError as error:
                yield BatchRequest(name, name, digest(name), mistake=f"it cannot be read ({error.strerror})")

    def _pictures(self, folder: Path, above: set[Path]) -> Iterator[Path]:
        """Hidden files and folders do not count. `above` ends a circle of links."""
        with os.scandir(folder) as found:
            for entry in found:
                path = Path(entry.path)
                if entry.name.startswith("."):
                    continue
                if entry.is_dir():
                    if not os.access(path, os.R_OK | os.X_OK):
                        self.passed_over[f"the unreadable folder {entry.name!r}"] += 1
                    elif path.resolve() not in above:
                        yield from self._pictures(path, above | {path.resolve()})
                elif path.suffix[1:].lower() in _SUFFIXES and (entry.is_file() or entry.is_symlink()):
                    yield path
                else:
                    self.passed_over[path.suffix.lower() or "no suffix"] += 1

    def _body(self, file: Path) -> dict[str, Any]:
        return {"messages": messages(self._prompt, pages.require_one(file.read_bytes())), **self._options}


def _ends(file: Path) -> tuple[str, bytes, bytes]:
    with file.open("rb", buffering=0) as picture:
        head, size = picture.read(_ENDS), picture.seek(0, os.SEEK_END)
        picture.seek(max(0, size - _ENDS))
        return str(size), head, picture.read()


Input = BatchFile | PictureFolder


def of(path: Path, prompt: str | None, options: Mapping[str, Any]) -> Input:
    if path.is_dir():
        if prompt is None:
            raise BatchError(f"{path} is a folder, so give the question for its pictures with --prompt")
        return PictureFolder(path, prompt, options)
    if not path.is_file():
        raise BatchError(
            f"{path} is no file or folder" + (", and a pipe cannot be read twice" if path.exists() else "")
        )
    if prompt is not None:
        raise BatchError("--prompt is for a folder of pictures; a batch file has its own")
    return BatchFile(path, options)
