"""Has vLLM's decoders check our limits and reserve memory before they allocate, and refuses empty media.

Each item gets its own copy of vLLM's decoder (a `MediaIO`), whose class is a subclass of ours. The decoders run in
vLLM's thread pool. Nothing that a decoder refers to refers back to it: a reference cycle would keep the request in
memory until the next garbage collection.
"""

import io
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from inspect import ismethod
from math import inf
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
from vllm import envs
from vllm.multimodal.image import open_image
from vllm.multimodal.media import AudioMediaIO, ImageMediaIO, VideoMediaIO
from vllm.multimodal.video import VideoLoader, VideoSourceMetadata

from ray_epd.app.proxy.admission.request_budget import Exchange, too_large
from ray_epd.app.proxy.media.headers import Audio, Video, measure_audio, measure_video, opened_video
from ray_epd.app.proxy.media.memory import Cost, ImageCosts, audio_cost, video_cost

_IMAGES_TAKEN = "JPEG, PNG, WebP, GIF, BMP and TIFF are taken; of several pages or frames, only the first is read"
_SAMPLE_BYTES = 4  # audio is decoded to float32


class Decoders:
    """The decoders of one conversation, which share `limits.pixels`."""

    def __init__(self, images: ImageCosts) -> None:
        self.images = images
        self._pixels = 0
        self._lock = threading.Lock()

    def checked(self, media_io: Any, exchange: Exchange) -> Any:
        """Returns a copy of a decoder that measures one item, and charges `exchange` before it decodes.

        `media_io` stays as it is, since some routes of vLLM use one decoder for several items.
        """
        item = _DecodedItem(self, exchange)
        if isinstance(media_io, ImageMediaIO):
            return _copy_as(_CheckedImageIO, media_io, item)
        if isinstance(media_io, VideoMediaIO):
            frame_io = _copy_as(_CheckedFrameIO, media_io.image_io, item)
            return _copy_as(_CheckedVideoIO, media_io, item, image_io=frame_io)
        if isinstance(media_io, AudioMediaIO):
            return _copy_as(_CheckedAudioIO, media_io, item)
        return media_io

    def count(self, pixels: int, limit: int) -> None:
        """Adds to the conversation's pixels, and raises RefusedError if they are then over the limit."""
        with self._lock:
            self._pixels += pixels
            if self._pixels > limit:
                raise too_large("the number of pixels", "pixels", limit)


class _DecodedItem:
    """Tracks the pixels and memory that one item has been charged.

    Each `admit_` method checks the limits and reserves memory, or raises RefusedError. Call it within `decoding`.
    """

    def __init__(self, decoders: Decoders, exchange: Exchange) -> None:
        self._decoders, self._exchange = decoders, exchange
        self._frames, self._pixels, self._reserved = 0, 0, Cost()
        self._while_decoding = ExitStack()

    def decoding(self, data: bytes) -> ExitStack:
        """Refuses empty data. The block that it opens holds the memory which is needed only while the decoder runs."""
        if not data:
            raise ValueError("it is empty")
        return self._while_decoding

    def admit_image(self, width: int, height: int, file_format: str | None) -> None:
        self._admit(1, width * height, self._decoders.images.of(width, height, file_format))

    def admit_frame(self, width: int, height: int, file_format: str | None) -> None:
        """Admits one more of the images that a `video/jpeg` URL lists."""
        frames, pixels = self._frames + 1, self._pixels + width * height
        decoding = self._decoders.images.of(width, height, file_format).decoding
        self._admit(frames, pixels, video_cost(frames, pixels // frames)._replace(decoding=decoding))

    def admit_video(self, frames: int, frame_pixels: int) -> None:
        self._admit(frames, frames * frame_pixels, video_cost(frames, frame_pixels))

    def admit_audio(self, cost: Cost) -> None:
        self._admit(0, 0, cost)

    def _admit(self, frames: int, pixels: int, cost: Cost) -> None:
        """Checks the limits and reserves the item's memory, or raises RefusedError.

        The arguments describe the whole item as it is known so far, so a later call is charged only for their growth.
        `cost.decoding` is held just until the next call, or until the decoder returns.
        """
        exchange, before = self._exchange, self._reserved
        if frames > exchange.limits.frames:
            raise too_large("the number of frames", "frames", exchange.limits.frames)
        self._decoders.count(max(0, pixels - self._pixels), exchange.limits.pixels)
        self._frames, self._pixels = frames, max(pixels, self._pixels)
        self._reserved = after = Cost(*map(max, cost, before))
        exchange.reserve(after.held - before.held, for_processing=after.processing - before.processing)
        self._while_decoding.close()
        self._while_decoding.enter_context(exchange.borrow(cost.decoding))


class _CheckedImageIO(ImageMediaIO):  # type: ignore[misc]
    _item: _DecodedItem

    def load_bytes(self, data: bytes) -> Any:
        with self._item.decoding(data):
            self._item.admit_image(*_image_header(data))
            return super().load_bytes(data)


class _CheckedFrameIO(ImageMediaIO):  # type: ignore[misc]
    """Decodes the images that a `video/jpeg` URL lists."""

    _item: _DecodedItem

    def load_bytes(self, data: bytes) -> Any:
        with self._item.decoding(data):
            self._item.admit_frame(*_image_header(data))
            return super().load_bytes(data)


class _CheckedVideoIO(VideoMediaIO):  # type: ignore[misc]
    _item: _DecodedItem
    video_loader: Any

    def load_bytes(self, data: bytes) -> Any:
        with self._item.decoding(data):
            video, loader = measure_video(data), type(self.video_loader)
            if _chooses_frames(loader):
                with _watched(loader, _WatchedVideo(data, video, self._item)) as self.video_loader:
                    decoded = super().load_bytes(data)
            else:  # a plugin's loader does not say how many frames it will sample, so assume all
                self._item.admit_video(video.frames, video.frame_pixels)
                decoded = super().load_bytes(data)
        if len(decoded.media[0]) == 0:
            raise ValueError("none of its frames can be decoded")
        return decoded


class _CheckedAudioIO(AudioMediaIO):  # type: ignore[misc]
    _item: _DecodedItem

    def load_bytes(self, data: bytes) -> Any:
        with self._item.decoding(data):
            self._item.admit_audio(_expected_audio_cost(data))
            samples, rate = decoded = super().load_bytes(data)
            if samples.size == 0:
                raise ValueError("it is an audio clip with no samples")
            if not np.isfinite(samples).all():
                raise ValueError("some of its samples are not finite numbers")
            # Its header may have been wrong.
            self._item.admit_audio(audio_cost(samples.size, 1, rate)._replace(decoding=0))
        return decoded

    def load_file(self, filepath: Path) -> Any:
        """vLLM's image and video decoders send a local file through `load_bytes`, but its audio decoder does not."""
        return self.load_bytes(filepath.read_bytes())


def _copy_as(ours: type, media_io: Any, item: _DecodedItem, **changes: Any) -> Any:
    """Returns a decoder of our class with the settings of `media_io`, which vLLM has built from the request."""
    theirs: type = type(media_io)
    decoder: Any = object.__new__(_extending(ours, theirs))
    vars(decoder).update(vars(media_io), _item=item, **changes)
    return decoder


@cache
def _extending(ours: type, theirs: type) -> type:
    """Our class on top of a decoder's own, which may be a plugin's subclass of vLLM's."""
    return type(ours.__name__, (ours, theirs), {})


def _expected_audio_cost(data: bytes) -> Cost:
    audio = measure_audio(data) or Audio(samples=len(data) // 2, channels=1, rate=16_000)  # as if 16-bit mono
    # vLLM stops decoding at these limits; 0 means no limit.
    seconds, nbytes = envs.VLLM_MAX_AUDIO_DECODE_DURATION_S or inf, envs.VLLM_MAX_AUDIO_DECODE_BYTES or inf
    expected = int(min(audio.samples, seconds * audio.rate, nbytes / _SAMPLE_BYTES / max(1, audio.channels)))
    return audio_cost(expected, audio.channels, audio.rate)


def _image_header(data: bytes) -> tuple[int, int, str | None]:
    try:
        with open_image(io.BytesIO(data)) as image:
            return image.width, image.height, image.format
    except OSError:
        seen = (
            "a PDF, whose pages must be sent as images"
            if data.startswith(b"%PDF")
            else "not an image in a known format"
        )
        raise ValueError(f"it is {seen}. {_IMAGES_TAKEN}") from None


class _WatchedVideo(NamedTuple):
    """The video that a `_WatchedLoader` is loading."""

    data: bytes
    video: Video
    item: _DecodedItem


class _WatchedLoader(VideoLoader):  # type: ignore[misc]
    """Changes a model's own video loader in three ways.

    It is told the video's true length. It has the frames that it has chosen admitted, before it decodes them. And it
    reads the video again if frames were lost.
    """

    _watch: ClassVar[_WatchedVideo]

    @classmethod
    def _prepare_source(cls, source: VideoSourceMetadata) -> Any:
        if (video := cls._watch.video).counted:
            source = VideoSourceMetadata(video.frames, video.fps, video.frames / video.fps)
        return super()._prepare_source(source)

    @classmethod
    def compute_frames_index_to_sample(cls, *args: Any, **options: Any) -> Any:
        chosen = super().compute_frames_index_to_sample(*args, **options)
        if len(chosen) == 0:
            raise ValueError("it is too short for the model to take a frame from it")
        cls._watch.item.admit_video(len(chosen), cls._watch.video.frame_pixels)
        return chosen

    @classmethod
    def read_frames(cls, cap: Any, frame_idx: list[int], *args: Any, **options: Any) -> Any:
        """Reads the chosen frames, and reads them again from a newly opened video if some are missing.

        vLLM seeks to the end and back to the start, which loses frames of an MPEG transport stream.
        """
        frames, found = super().read_frames(cap, frame_idx, *args, **options)
        if len(found) >= len(set(frame_idx)):
            return frames, found
        del frames
        with opened_video(cls._watch.data) as from_start:
            return super().read_frames(from_start, frame_idx, *args, **options)


def _chooses_frames(loader: Any) -> bool:
    """Whether a class of video loaders says which frames it takes, before it decodes them."""
    unimplemented = VideoLoader.compute_frames_index_to_sample.__func__
    chooser = loader.compute_frames_index_to_sample if issubclass(loader, VideoLoader) else None
    return ismethod(chooser) and chooser.__func__ is not unimplemented


@contextmanager
def _watched(loader: type, watch: _WatchedVideo) -> Iterator[Any]:
    """Yields a loader for one video. Each video needs a class of its own, since vLLM calls only class methods."""
    watched: Any = type("Watched", (_WatchedLoader, loader), {"_watch": watch})
    try:
        yield watched()
    finally:
        del watched._watch  # drops the video now, since a class lives until the next garbage collection
