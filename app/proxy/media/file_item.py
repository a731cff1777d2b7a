"""A media item that is still a file, before and after the model's processor has outlined it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from msgspec import structs

from ray_epd.connectors import messages as m
from ray_epd.connectors.messages.media import Recipe


class Sampled(NamedTuple):
    """The frames that the model's video loader would take from a video."""

    frames: int
    metadata: dict[str, Any]  # as the loader gives it to the processor
    times_ms: tuple[float, ...]  # of each of them; empty if a part of the video cannot be decoded by itself
    key_times_ms: tuple[float, ...] = ()  # of the last key frame up to each of them


@dataclass(frozen=True, repr=False)
class MediaFile:
    """An image, a page or a video that has not been decoded. vLLM passes it on as if it had been."""

    recipe: Recipe
    data: bytes  # of the whole file
    label: str  # its name for the client, such as `image 2`
    width: int
    height: int
    format: str | None = None
    sampled: Sampled | None = None

    @property
    def pixels(self) -> int:
        return self.width * self.height * (self.sampled.frames if self.sampled else 1)


@dataclass(frozen=True)
class Document:
    pages: tuple[MediaFile, ...]


@dataclass(frozen=True)
class FileSource:
    """Where a processed item's pixels will come from. Until then, its fields for them are blank tensors."""

    file: MediaFile
    work: m.FileWork  # without `item`
    # Gives the outline of a segment that has these blank fields. None if the file can only be preprocessed whole.
    outline_segment: Callable[[Mapping[str, Any]], str] | None = None


def source_of(item: Any) -> FileSource | None:
    """`item` is vLLM's MultiModalKwargsItem. The source is no field of it, so no client can send one."""
    return getattr(item, "file_source", None)


def with_source(item: Any, source: FileSource) -> Any:
    item = type(item)(item.data)
    item.file_source = source
    return item


def part_of(item: Any, rows: Mapping[str, tuple[int, int]], **others: Any) -> Any:
    """Returns an item with these rows of some fields, and new data for the `others`. It shares the item's memory."""
    data = {name: item[name].data[start:stop] for name, (start, stop) in rows.items()} | others
    part = type(item)({**item, **{name: replace(item[name], data=value) for name, value in data.items()}})
    if (source := source_of(item)) is None:
        return part
    own_rows = {name: rows.get(name, whole) for name, whole in source.work.rows.items()}
    return with_source(part, replace(source, work=structs.replace(source.work, rows=own_rows)))


def without_blanks(item: Any) -> Any:
    """Returns the item as a job carries it, with no data in the fields that the worker will fill."""
    if (source := source_of(item)) is None:
        return item
    return type(item)({**item, **{name: replace(item[name], data=None) for name in source.work.rows}})
