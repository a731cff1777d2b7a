"""How media travels: as files from a proxy to a worker, and between proxies if a request names it by `uuid` alone."""

from typing import Literal, NamedTuple

from ray_epd.connectors.records import Address, Message, Record


class VideoHeader(Record, frozen=True):
    frames: int
    fps: float
    frame_pixels: int
    counted: bool  # whether `frames` comes from counting packets, because the file's own count was missing or wrong


class Recipe(Record, frozen=True):
    """All that decides which pixels a file gives, apart from the application's config."""

    modality: Literal["image", "video"]
    file: str  # a digest of its bytes
    decoder: str  # vLLM's `media_io_kwargs`, as JSON
    processor: str = "{}"  # the request's `mm_processor_kwargs`, as JSON
    page: int | None = None  # of a PDF or TIFF, counted from 0
    video: VideoHeader | None = None


class Segment(Record, frozen=True):
    """Some sampled frames of a video, which can be decoded without those before them."""

    after_ms: float | None  # the timestamp of the previous segment's last frame; None for the first segment
    key_ms: float  # the timestamp of the last key frame up to there
    frames: tuple[int, ...]  # counted from the frame after `after_ms`
    last_ms: float  # the timestamp of its own last frame
    size: tuple[int, int]  # the width and height to which the processor would resize the whole video


class FileWork(Record, frozen=True):
    """An item of a job's request that has no pixels yet, and how the worker is to make them."""

    item: str  # its identifier in the request
    label: str  # its name for the client, such as `image 2`
    recipe: Recipe
    outline: str  # a digest of what the result must look like
    rows: dict[str, tuple[int, int]]  # each field to fill in, and the range of the result's rows that goes there
    embeddings: int  # of the whole result, of which a tile takes only a part
    nbytes: int = 0  # of the whole result too
    peak_bytes: int = 0  # the memory that it takes to make that
    segment: Segment | None = None


class HoldFile(Message, frozen=True):
    """Gives a worker a file for the jobs that follow on the same link. The worker keeps it until the call is closed.

    Replies: nothing.
    """

    name: str  # see `Recipe.file`
    data: list[bytearray]  # in one piece


class NotPreprocessed(Message, frozen=True):
    """Ends a job, because one of its files gave no pixels that fit the request."""

    label: str
    cause: Literal["unreadable", "differs", "crashed"]  # "differs" from its outline; "crashed" includes a hang


class FindMedia(Message, frozen=True):
    """Asks which proxy has a processed media item. It goes to the fleet, which passes it on to the proxies.

    Replies: MediaAt, or nothing if no proxy has the item.
    """

    name: bytes  # the item's key in a proxy's cache, or an alias


class AliasMeaning(NamedTuple):
    """The data that an alias stands for."""

    sent_at: float  # by the wall clock
    item: str  # its digest


class MediaAliases(Message, frozen=True):
    """To the fleet, which passes it on to all proxies: clients have sent these aliases with data.

    Replies: nothing, once each proxy has answered or has been silent for too long.
    """

    items: dict[str, AliasMeaning]  # by alias


class MediaAt(Message, frozen=True):
    proxy: Address


class ReadMedia(Message, frozen=True):
    """Reads a processed media item from the proxy that MediaAt names.

    Replies: a Blob, or nothing if the item has been evicted since.
    """

    name: bytes
