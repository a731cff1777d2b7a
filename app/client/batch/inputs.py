"""Reads requests from a batch file or a folder of images. The input is read twice, and never held in memory."""

import errno
import json
import stat
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from hashlib import blake2b, file_digest
from pathlib import Path
from typing import Any, NamedTuple

from ray_epd.app.client.batch import format_1, routes, walk
from ray_epd.app.client.chat_messages import messages
from ray_epd.app.client.client import CHAT


class BatchError(Exception):
    """The job cannot begin or go on. The message says what to do."""


class BatchRequest(NamedTuple):
    custom_id: str
    place: str  # its line number or file name, for error messages
    digest: int  # a hash of the request's content
    digest_v1: int  # the same hash as output format 1 computes it
    path: str = CHAT
    body: Mapping[str, Any] | Callable[[], Mapping[str, Any]] = dict  # a function if a file must be read for it
    mistake: str = ""  # why it cannot be sent


def digest(*parts: str | bytes) -> int:
    data = b"\0".join(part.encode(errors="surrogatepass") if isinstance(part, str) else part for part in parts)
    return int.from_bytes(blake2b(data, digest_size=8).digest())


class BatchFile:
    """OpenAI's format: a JSON object on each line, with `custom_id`, `url` and `body`."""

    def __init__(self, path: Path, options: Mapping[str, Any]) -> None:
        """`options` are default values for fields that a request's body lacks."""
        self.path, self._options = path, options
        self.passed_over: Counter[str] = Counter()

    def requests(self, is_done: Callable[[str], bool] = lambda _: False) -> Iterator[BatchRequest]:
        with self.path.open(encoding="utf-8-sig", errors="surrogateescape") as lines:
            for number, line in enumerate(lines, 1):
                text = line.strip().removeprefix("\ufeff")  # concatenated files may each start with a BOM
                if text and not is_done((entry := self._entry(text, f"line {number}")).custom_id):
                    yield entry

    def _entry(self, line: str, place: str) -> BatchRequest:
        custom_id = f"({place})"
        try:
            request = json.loads(line.encode().decode())
            if not isinstance(request, dict) or not isinstance(request.get("custom_id"), str):
                raise ValueError("it must be a JSON object whose `custom_id` is text")
            custom_id, path, body = request["custom_id"], request.get("url", CHAT), request.get("body")
            if not isinstance(body, dict):
                raise ValueError("`body` must be a JSON object")
            if request.get("method", "POST") != "POST" or not routes.is_route(path):
                raise ValueError(f"`method` must be POST, and `url` a path such as {CHAT}")
        except UnicodeError:
            mistake = "it is not UTF-8; save the file as that"
        except json.JSONDecodeError as error:
            mistake = f"it is not JSON ({error.msg} at column {error.colno})"
        except (ValueError, RecursionError) as error:
            mistake = str(error)
        else:
            body = routes.without_streaming(body)
            sent, sent_v1 = routes.with_defaults(path, body, self._options), {**self._options, **body}
            new = digest(custom_id, path, json.dumps(sent, sort_keys=True))
            old = new if sent == sent_v1 else digest(custom_id, path, json.dumps(sent_v1, sort_keys=True))
            return BatchRequest(custom_id, place, new, old, path, sent)
        return BatchRequest(custom_id, place, digest(line), digest(line), mistake=mistake)


class ImageFolder:
    """One request for each image in a folder or its subfolders. The `custom_id` is the image's relative path."""

    def __init__(self, path: Path, prompt: str, options: Mapping[str, Any]) -> None:
        self.path, self._prompt, self._options = path, prompt, options
        self.passed_over: Counter[str] = Counter()  # the number of skipped files, by suffix

    def requests(self, is_done: Callable[[str], bool] = lambda _: False) -> Iterator[BatchRequest]:
        """Yields a request for each image, except those for which `is_done` is true, which are not even opened."""
        self.passed_over.clear()
        for file in walk.images(self.path, self.passed_over):
            if not is_done(name := file.relative_to(self.path).as_posix()):
                yield self._entry(file, name)

    def _entry(self, file: Path, name: str) -> BatchRequest:
        asked = json.dumps([self._prompt, self._options], sort_keys=True)
        try:
            if not stat.S_ISREG(file.stat().st_mode):  # reading a pipe or a device might never end
                raise OSError(errno.EINVAL, "Not a regular file")
            with file.open("rb") as image:
                new = digest(name, asked, file_digest(image, "sha256").digest())
                old = digest(name, asked, *format_1.size_and_ends(image))
        except OSError as error:
            return BatchRequest(name, name, digest(name), digest(name), mistake=f"it cannot be read ({error.strerror})")
        return BatchRequest(name, name, new, old, body=partial(self._body, file))

    def _body(self, file: Path) -> dict[str, Any]:
        return {"messages": messages(self._prompt, file.read_bytes()), **self._options}


Input = BatchFile | ImageFolder


def of(path: Path, prompt: str | None, options: Mapping[str, Any]) -> Input:
    try:
        mode = path.stat().st_mode
    except OSError as error:
        raise BatchError(f"{path} is no file or folder that can be read: {error.strerror}") from None
    if stat.S_ISDIR(mode):
        if prompt is None:
            raise BatchError(f"{path} is a folder, so give the question for its images with --prompt")
        return ImageFolder(path, prompt, options)
    if not stat.S_ISREG(mode):
        raise BatchError(f"{path} is no file or folder, and a pipe cannot be read twice")
    if prompt is not None:
        raise BatchError("--prompt is for a folder of images; a batch file has its own")
    return BatchFile(path, options)
