"""Surrounds vLLM's rendering of a chat, to turn each document into its pages and each known `uuid` into its file.

Only a file's bytes tell whether it is a document, and vLLM fetches them after it has laid out the prompt. So such a
chat is rendered twice. The second time, each page is a part of its own, with a URL that only this module knows, and
nothing is fetched again.
"""

from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple
from uuid import uuid4

import torch
from vllm.exceptions import VLLMValidationError
from vllm.multimodal.inputs import MultiModalBatchedField, MultiModalFieldElem, MultiModalKwargsItem

from ray_epd.app.proxy.admission.namespaces import name_in
from ray_epd.app.proxy.admission.request_budget import current_exchange
from ray_epd.app.proxy.media.cache import MediaCache
from ray_epd.app.proxy.media.file_item import Document, MediaFile
from ray_epd.connectors.upstream.patches import api as patches

_KEPT = "file-"  # begins the name of a file in the cache of processed items
_FIELDS = {"image": "image_url", "video": "video_url"}


class ChatLoads:
    """What vLLM's connector has loaded for one chat, and what it is to take in place of loading."""

    def __init__(self) -> None:
        self.loaded: list[tuple[str, str, Any]] = []  # each item's kind and URL, and the item
        self.given: dict[tuple[str, str], Any] = {}  # by kind and URL


current_chat: ContextVar[ChatLoads | None] = ContextVar("current_chat", default=None)


class _MediaPart(NamedTuple):
    fields: dict[str, Any]
    kind: str
    url: str | None


def install(renderer: Any, cache: MediaCache) -> None:
    patches.RENDER_MESSAGES.wrap(renderer, lambda render: partial(_render, render, cache))


async def _render(render: Callable[..., Awaitable[Any]], cache: MediaCache, messages: Any, params: Any) -> Any:
    if (exchange := current_exchange.get(None)) is None:  # vLLM's warm-up
        return await render(messages, params)
    messages, characters = _rewritten(messages, lambda part: [_file_as_image(part)]), exchange.characters
    token = current_chat.set(loads := ChatLoads())
    try:
        rendered = await render(messages, params)
        parts = list(_media_parts(messages))
        has_documents = any(isinstance(item, Document) for _, _, item in loads.loaded)
        if not (has_documents or any(part.fields.get("uuid") is not None for part in parts)):
            return rendered
        loads.given = {(kind, url): item for kind, url, item in loads.loaded}
        if not (replaced := await _replacements(parts, loads, cache)):
            return rendered
        exchange.characters = characters
        return await render(_rewritten(messages, lambda part: replaced.get(id(part), [part])), params)
    finally:
        current_chat.reset(token)
        loads.loaded.clear()  # the contexts of the loads' tasks may outlive the request
        loads.given.clear()


async def _replacements(parts: list[_MediaPart], loads: ChatLoads, cache: MediaCache) -> dict[int, list[Any]]:
    """Returns the parts that take the place of documents and of bare `uuid`s, by the `id` of the old part.

    Also caches each file that has come with a `uuid`.
    """
    namespace, replaced, sent = current_exchange.get().namespace, {}, dict[str, Any]()
    for part in parts:
        item = loads.given.get((part.kind, part.url)) if part.url else None
        if (uuid := part.fields.get("uuid")) is not None:
            alias = name_in(namespace, "uuid", part.kind, uuid)
            if part.url:
                sent[alias] = item
            else:
                item = sent[alias] if alias in sent else await _kept(cache, alias)
        if isinstance(item, Document) or (isinstance(item, MediaFile) and not part.url):
            replaced[id(part.fields)] = [_part_for(file, part, loads) for file in _files_of(item)]
    for alias, item in sent.items():
        if isinstance(item, Document | MediaFile):
            first = _files_of(item)[0]
            await cache.keep(alias, _KEPT + name_in(namespace, repr(first.recipe)), _cache_entry(item, len(first.data)))
    return replaced


def _files_of(item: Document | MediaFile) -> tuple[MediaFile, ...]:
    return item.pages if isinstance(item, Document) else (item,)


def _part_for(file: MediaFile, old: _MediaPart, loads: ChatLoads) -> dict[str, Any]:
    loads.given[old.kind, url := f"ray-epd:{uuid4().hex}"] = file
    field, others = _FIELDS[old.kind], {key: value for key, value in old.fields.items() if key != "uuid"}
    return others | {field: {"url": url} if others.get("type") == field else url}


def _cache_entry(item: Document | MediaFile, nbytes: int) -> Any:
    """Wraps a file for vLLM's cache of processed items, which counts the bytes of tensors, even of blank ones."""
    blank = torch.empty(nbytes, dtype=torch.uint8, device="meta")
    entry = MultiModalKwargsItem({"size": MultiModalFieldElem(blank, MultiModalBatchedField())})
    entry.kept_file = item
    return entry


async def _kept(cache: MediaCache, alias: str) -> Document | MediaFile | None:
    """Returns the file that was last sent with this alias, to any replica. None if that was no file, or is evicted."""
    name = cache.aliases.recall(alias) if await cache.borrow([alias]) else None
    entry = await cache.item(name) if name and name.startswith(_KEPT) else None
    return None if entry is None else entry.kept_file


def _rewritten(messages: Iterable[Any], parts_for: Callable[[Any], list[Any]]) -> list[Any]:
    """Returns the messages with each part replaced. Their parts are lists, whereas vLLM's can be read only once."""
    return [
        message | {"content": [new for part in parts for new in parts_for(part)]}
        if (parts := _parts_of(message)) is not None
        else message
        for message in messages
    ]


def _parts_of(message: Any) -> Iterable[Any] | None:
    content = message.get("content") if isinstance(message, dict) else None
    return content if isinstance(content, list | Iterator) else None


def _media_parts(messages: list[Any]) -> Iterator[_MediaPart]:
    for part in (part for message in messages for part in _parts_of(message) or () if isinstance(part, dict)):
        # As in vLLM, a `uuid` overrides the part's type.
        is_typed = part.get("type") is not None and part.get("uuid") is None
        for kind, field in _FIELDS.items():
            if field in part and not (is_typed and part["type"] not in (field, f"input_{kind}")):
                url = part[field].get("url") if isinstance(part[field], dict) else part[field]
                yield _MediaPart(part, kind, url if isinstance(url, str) and url else None)
                break


def _file_as_image(part: Any) -> Any:
    """Turns OpenAI's `file` part, or the Responses API's `input_file`, into an image part. Others stay as they are."""
    if not isinstance(part, dict) or part.get("type") not in ("file", "input_file"):
        return part
    file = part.get("file") if part["type"] == "file" else part
    data, url = (file.get("file_data"), file.get("file_url")) if isinstance(file, dict) else (None, None)
    if isinstance(data, str) and data:
        url = data if data[:5].lower() == "data:" else f"data:application/octet-stream;base64,{data}"
    if not (isinstance(url, str) and url):
        if part.get("uuid") is not None:
            return {"type": "image_url", "image_url": None, "uuid": part["uuid"]}
        raise VLLMValidationError("A file needs its `file_data`; this server stores no files.", parameter="file")
    return {"type": "image_url", "image_url": {"url": url}} | {key: part[key] for key in ("uuid",) if key in part}
