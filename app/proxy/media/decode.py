"""Has vLLM's decoders check our limits and reserve memory before they allocate, and refuses empty media.

vLLM makes a decoder (a `MediaIO`) for each item, so patching one decoder affects no other. The decoders run in vLLM's
thread pool. Our wrappers refer to their decoder only weakly: a reference cycle would keep the request in memory until
the next garbage collection.
"""

import io
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from math import inf
from typing import Any

import numpy as np
from vllm import envs
from vllm.multimodal.image import open_image
from vllm.multimodal.media import AudioMediaIO, ImageMediaIO, VideoMediaIO
from vllm.multimodal.video import VideoLoader, VideoSourceMetadata

from ray_epd.app.proxy.admission.request_budget import Exchange, too_large
from ray_epd.app.proxy.media.headers import Audio, Video, measure_audio, measure_video, opened_video
from ray_epd.app.proxy.media.memory import Cost, ImageCosts, audio_cost, video_cost

Decode = Callable[[bytes], Any]

_IMAGES_TAKEN = "JPEG, PNG, WebP, GIF, BMP and TIFF are taken; of several pages or frames, only the first is read"
_SAMPLE_BYTES = 4  # audio is decoded to float32


class Decoders:
    """The decoders of one conversation, which share `limits.pixels`."""

    def __init__(self, images: ImageCosts) -> None:
        self.images = images
        self._pixels = 0
        self._lock = threading.Lock()

    def watch(self, media_io: Any, exchange: Exchange) -> None:
        """Patches one item's decoder, so that it measures the item and charges `exchange` before it decodes."""
        item = _DecodedItem(self, exchange, media_io)
        if isinstance(media_io, ImageMediaIO):
            item.wrap(media_io, item.image)
        elif isinstance(media_io, VideoMediaIO):
            item.wrap(media_io, item.video)
            item.wrap(media_io.image_io, item.frame)
        elif isinstance(media_io, AudioMediaIO):
            item.wrap(media_io, item.audio)
            load_bytes = media_io.load_bytes
            # Local files must pass through our `load_bytes` too. vLLM's image and video decoders send them there, but
            # its audio decoder does not.
            media_io.load_file = lambda path: load_bytes(path.read_bytes())

    def count(self, pixels: int, limit: int) -> None:
        """Adds to the conversation's pixels, and raises RefusedError if they are then over the limit."""
        with self._lock:
            self._pixels += pixels
            if self._pixels > limit:
                raise too_large("the number of pixels", "pixels", limit)


class _DecodedItem:
    """Tracks the pixels and memory that one item has been charged.

    `image`, `frame`, `video` and `audio` each measure the data, check the limits and reserve memory, and then decode.
    """

    def __init__(self, decoders: Decoders, exchange: Exchange, media_io: Any) -> None:
        self._decoders, self._exchange = decoders, exchange
        self._media_io: Any = weakref.proxy(media_io)
        self._frames, self._pixels, self._reserved = 0, 0, Cost()
        self._while_decoding = ExitStack()

    def wrap(self, media_io: Any, checked: Callable[[bytes, Decode], Any]) -> None:
        """Routes the decoder's `load_bytes` through `checked`, which gets the data and the original method."""
        decode: Callable[[], Any] = weakref.WeakMethod(media_io.load_bytes)

        def load_bytes(data: bytes) -> Any:
            if not data:
                raise ValueError("it is empty")
            with self._while_decoding:
                return checked(data, decode())

        media_io.load_bytes = load_bytes

    def image(self, data: bytes, decode: Decode) -> Any:
        width, height, file_format = _image_header(data)
        self._admit(1, width * height, self._decoders.images.of(width, height, file_format))
        return decode(data)

    def frame(self, data: bytes, decode: Decode) -> Any:
        """Decodes one more of the images that a `video/jpeg` URL lists."""
        width, height, file_format = _image_header(data)
        frames, pixels = self._frames + 1, self._pixels + width * height
        decoding = self._decoders.images.of(width, height, file_format).decoding
        self._admit(frames, pixels, video_cost(frames, pixels // frames)._replace(decoding=decoding))
        return decode(data)

    def video(self, data: bytes, decode: Decode) -> Any:
        video, loader = measure_video(data), type(self._media_io.video_loader)

        def admit(frames: int) -> None:
            self._admit(frames, frames * video.frame_pixels, video_cost(frames, video.frame_pixels))

        sampler = getattr(getattr(loader, "compute_frames_index_to_sample", None), "__func__", None)
        if sampler in (None, VideoLoader.compute_frames_index_to_sample.__func__):
            admit(video.frames)  # a plugin's loader does not say how many frames it will sample, so assume all
            decoded = decode(data)
        else:
            with _watched_loader(loader, data, video, admit) as self._media_io.video_loader:
                decoded = decode(data)
        if len(decoded.media[0]) == 0:
            raise ValueError("none of its frames can be decoded")
        return decoded

    def audio(self, data: bytes, decode: Decode) -> Any:
        audio = measure_audio(data) or Audio(samples=len(data) // 2, channels=1, rate=16_000)  # as if 16-bit mono
        # vLLM stops decoding at these limits; 0 means no limit.
        seconds, nbytes = envs.VLLM_MAX_AUDIO_DECODE_DURATION_S or inf, envs.VLLM_MAX_AUDIO_DECODE_BYTES or inf
        expected = int(min(audio.samples, seconds * audio.rate, nbytes / _SAMPLE_BYTES / max(1, audio.channels)))
        self._admit(0, 0, audio_cost(expected, audio.channels, audio.rate))
        samples, rate = decoded = decode(data)
        if samples.size == 0:
            raise ValueError("it is an audio clip with no samples")
        if not np.isfinite(samples).all():
            raise ValueError("some of its samples are not finite numbers")
        self._admit(0, 0, audio_cost(samples.size, 1, rate)._replace(decoding=0))  # its header may have been wrong
        return decoded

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


@contextmanager
def _watched_loader(loader: Any, data: bytes, video: Video, admit: Callable[[int], None]) -> Iterator[Any]:
    """Yields the model's own video loader, changed in three ways.

    It is told the video's true length. It calls `admit` with the number of frames that it has chosen, before it decodes
    them. And it reads the video again if frames were lost.
    """

    class Watched(loader):  # type: ignore[misc]
        @classmethod
        def _prepare_source(cls, source: VideoSourceMetadata) -> Any:
            if video.counted:
                source = VideoSourceMetadata(video.frames, video.fps, video.frames / video.fps)
            return super()._prepare_source(source)

        @classmethod
        def compute_frames_index_to_sample(cls, *args: Any, **options: Any) -> Any:
            chosen = super().compute_frames_index_to_sample(*args, **options)
            if len(chosen) == 0:
                raise ValueError("it is too short for the model to take a frame from it")
            admit(len(chosen))
            return chosen

        @classmethod
        def read_frames(cls, capture: Any, chosen: list[int], *args: Any, **options: Any) -> Any:
            """Reads the chosen frames, and reads them again from a newly opened video if some are missing.

            vLLM seeks to the end and back to the start, which loses frames of an MPEG transport stream.
            """
            frames, found = super().read_frames(capture, chosen, *args, **options)
            if len(found) >= len(set(chosen)):
                return frames, found
            del frames
            with opened_video(data) as from_start:
                return super().read_frames(from_start, chosen, *args, **options)

    try:
        yield Watched()
    finally:
        # Drop the video now. `Watched` closes over `data`, and a class lives until the next garbage collection.
        data = b""
