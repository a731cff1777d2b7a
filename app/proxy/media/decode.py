"""Has vLLM's decoders check our limits and reserve memory before they allocate, and refuses empty media.

Each item gets its own copy of vLLM's decoder (a `MediaIO`), whose class is a subclass of ours. The decoders run in
vLLM's thread pool. Nothing that a decoder refers to refers back to it: a reference cycle would keep the request in
memory until the next garbage collection.
"""

import asyncio
import io
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from http import HTTPStatus
from math import inf
from pathlib import Path
from typing import Any

import numpy as np
from vllm import envs
from vllm.exceptions import GracefulHTTPError, VLLMUnprocessableEntityError
from vllm.multimodal.media import AudioMediaIO, ImageMediaIO, VideoMediaIO

from ray_epd.actors.media import images, video
from ray_epd.actors.media.decoding import decoder_of
from ray_epd.actors.media.headers import Audio, measure_audio, measure_video
from ray_epd.app.proxy.admission.request_budget import Exchange, RefusedError, current_exchange, too_large
from ray_epd.app.proxy.media.file_item import MediaFile
from ray_epd.app.proxy.media.memory import Cost, ImageCosts, audio_cost, video_cost

# Is given an image's or video's bytes first. What it returns takes the decoded item's place, unless that is None.
Instead = Callable[["DecodedItem", bytes], Any]

_PAGES_AT_ONCE = 2  # a PDF's page takes a process, whose memory `limits.memory` does not see
_SAMPLE_BYTES = 4  # audio is decoded to float32


class Decoders:
    """The decoders of one conversation, which share `limits.pixels`."""

    def __init__(self, costs: ImageCosts) -> None:
        self.images = costs
        self._pixels = 0
        self._lock = threading.Lock()

    def checked(self, media_io: Any, exchange: Exchange, instead: Instead = lambda *_: None) -> Any:
        """Returns a copy of a decoder that measures one item, and charges `exchange` before it decodes.

        `media_io` stays as it is, since some routes of vLLM use one decoder for several items.
        """
        item = DecodedItem(self, exchange, instead)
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


class DecodedItem:
    """Tracks the pixels and memory that one item has been charged.

    Each `admit_` method checks the limits and reserves memory, or raises RefusedError. Call it within `decoding`.
    """

    def __init__(self, decoders: Decoders, exchange: Exchange, instead: Instead) -> None:
        self._decoders, self.exchange, self.instead = decoders, exchange, instead
        self._frames, self._pixels, self._reserved = 0, 0, Cost()
        self._while_decoding = ExitStack()

    def decoding(self, data: bytes) -> ExitStack:
        """Refuses empty data. The block that it opens holds the memory which is needed only while the decoder runs."""
        if not data:
            raise ValueError("it is empty")
        return self._while_decoding

    def count(self, frames: int, pixels: int) -> None:
        """Checks the limits for an item that is not decoded now, and so takes no memory."""
        self._admit(frames, pixels, Cost())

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
        exchange, before = self.exchange, self._reserved
        if frames > exchange.limits.frames:
            raise too_large("the number of frames", "frames", exchange.limits.frames)
        self._decoders.count(max(0, pixels - self._pixels), exchange.limits.pixels)
        self._frames, self._pixels = frames, max(pixels, self._pixels)
        self._reserved = after = Cost(*map(max, cost, before))
        exchange.reserve(after.held - before.held, for_processing=after.processing - before.processing)
        self._while_decoding.close()
        self._while_decoding.enter_context(exchange.borrow(cost.decoding))


class _CheckedImageIO(ImageMediaIO):  # type: ignore[misc]
    _item: DecodedItem

    def load_bytes(self, data: bytes) -> Any:
        with self._item.decoding(data):
            if (undecoded := self._item.instead(self._item, data)) is not None:
                return undecoded
            self._item.admit_image(*_single_header(data)[:3])
            return super().load_bytes(data)

    def load_page(self, page: MediaFile) -> Any:
        assert page.recipe.page is not None
        with self._item.decoding(page.data):
            self._item.admit_image(page.width, page.height, page.format)
            return images.decode_page(io.BytesIO(page.data), page.recipe.page, self, apart=True)


class _CheckedFrameIO(ImageMediaIO):  # type: ignore[misc]
    """Decodes the images that a `video/jpeg` URL lists."""

    _item: DecodedItem

    def load_bytes(self, data: bytes) -> Any:
        with self._item.decoding(data):
            self._item.admit_frame(*_single_header(data)[:3])
            return super().load_bytes(data)


class _CheckedVideoIO(VideoMediaIO):  # type: ignore[misc]
    _item: DecodedItem

    def load_bytes(self, data: bytes) -> Any:
        with self._item.decoding(data):
            if (undecoded := self._item.instead(self._item, data)) is not None:
                return undecoded
            header, item = measure_video(data).header, self._item
            if video.chooses_frames(self):
                watch = video.WatchedVideo(data, header, lambda frames: item.admit_video(frames, header.frame_pixels))
                with video.watched(self, watch) as watched:
                    decoded = super(_CheckedVideoIO, watched).load_bytes(data)
            else:  # a plugin's loader does not say how many frames it will sample, so assume all
                item.admit_video(header.frames, header.frame_pixels)
                decoded = super().load_bytes(data)
        if len(decoded.media[0]) == 0:
            raise ValueError("none of its frames can be decoded")
        return decoded


class _CheckedAudioIO(AudioMediaIO):  # type: ignore[misc]
    _item: DecodedItem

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


def _copy_as(ours: type, media_io: Any, item: DecodedItem, **changes: Any) -> Any:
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


def _single_header(data: bytes) -> images.ImageHeader:
    header, *_ = images.headers(data, 1)
    if header.page is not None:
        raise ValueError("it is a document with pages, which can be sent only as a part of a message's content")
    return header


class FileDecoder:
    """Decodes an item after all that was left as a file. Its pixels have been counted, but not its memory."""

    def __init__(self, costs: ImageCosts) -> None:
        self._costs, self._page_slots = costs, asyncio.Semaphore(_PAGES_AT_ONCE)

    async def decode(self, file: MediaFile) -> Any:
        decoder = Decoders(self._costs).checked(decoder_of(file.recipe), current_exchange.get())
        with naming(file.label):
            if file.recipe.page is None:
                return await asyncio.to_thread(decoder.load_bytes, file.data)
            async with self._page_slots:
                return await asyncio.to_thread(decoder.load_page, file)


@contextmanager
def naming(label: str) -> Iterator[None]:
    """Turns any error into the one that tells the client which item it was."""
    try:
        yield
    except Exception as error:
        raise GracefulHTTPError(*refusal(label, error)) from None


def refusal(label: str, error: Exception) -> tuple[str, HTTPStatus]:
    """Returns the message and the status for an item that could not be loaded."""
    if isinstance(error, GracefulHTTPError):  # `naming` has been here already
        return error.message, error.http_status
    status = HTTPStatus.UNPROCESSABLE_ENTITY if isinstance(error, VLLMUnprocessableEntityError) else None
    status = error.status if isinstance(error, RefusedError) else status
    return f"Cannot use {label} of the request: {error}", status or HTTPStatus.BAD_REQUEST
