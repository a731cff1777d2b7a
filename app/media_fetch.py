"""vLLM's media connector, within our limits. Whatever is wrong with an item becomes a 4xx that names it."""

import inspect
import io
import os
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from http import HTTPStatus
from typing import Any

import aiohttp
import cv2
from PIL import Image
from vllm import envs
from vllm.connections import HTTPConnection
from vllm.exceptions import GracefulHTTPError, VLLMUnprocessableEntityError
from vllm.multimodal.media import MEDIA_CONNECTOR_REGISTRY, ImageMediaIO, MediaConnector, VideoMediaIO
from vllm.multimodal.video import VideoSourceMetadata, VideoTargetMetadata

from ray_epd.app.addresses import Network, guarded_session
from ray_epd.app.exchange import RefusedError, current_exchange, too_large

_BYTES_PER_PIXEL = 4
_BYTES_PER_PROCESSED_ITEM = 16 << 20  # processors enlarge small items


def install(networks: Sequence[Network]) -> None:
    if envs.VLLM_MEDIA_CONNECTOR != "http":  # the site has a connector of its own
        return
    connection = _Connection(guarded_session(networks))
    MEDIA_CONNECTOR_REGISTRY.register("ray-epd")(lambda **options: _Connector(connection=connection, **options))
    os.environ["VLLM_MEDIA_CONNECTOR"] = "ray-epd"


class _Connection(HTTPConnection):
    def __init__(self, session: aiohttp.ClientSession) -> None:
        super().__init__()
        self._session = session

    def get_sync_client(self) -> None:
        raise RefusedError(HTTPStatus.BAD_REQUEST, "This route takes media only as data URLs.")

    async def async_get_bytes(
        self, url: str, *, timeout: float, allow_redirects: bool, max_bytes: int | None, **_: object
    ) -> bytes:
        """Unlike vLLM's, it makes one try, logs no URL, and counts what arrives."""
        exchange, data = current_exchange.get(), bytearray()
        limit = min(max_bytes or exchange.limits.body_size, exchange.limits.body_size)
        deadline = aiohttp.ClientTimeout(total=5 * timeout)
        async with self._session.get(
            url, headers=self._headers(), timeout=deadline, allow_redirects=allow_redirects
        ) as reply:
            reply.raise_for_status()
            async for chunk in reply.content.iter_any():
                if len(data) + len(chunk) > limit:
                    raise too_large("its size", "body_size", limit)
                exchange.reserve(2 * len(chunk))
                data += chunk
        return bytes(data)


class _Connector(MediaConnector):
    """vLLM makes one for each conversation."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._exchange = current_exchange.get(None)
        self._items: Counter[str] = Counter()
        self._pixels = 0
        self._lock = threading.Lock()

    async def load_from_url_async(self, url: str, media_io: Any, **options: Any) -> Any:
        kind = type(media_io).__name__.removesuffix("MediaIO").lower()
        self._items[kind] += 1
        name = f"{kind} {self._items[kind]}"
        try:
            self._watch(media_io)
            with self._exchange.trace.fetching() if self._exchange else nullcontext():
                return await super().load_from_url_async(url, media_io, **options)
        except Exception as error:
            status, problem = _judge(error)
            raise GracefulHTTPError(f"Cannot use {name} of the request: {problem}", status) from None

    def _watch(self, media_io: Any) -> None:
        """Has the decoders, which are made for this one item, ask before they allocate."""
        if self._exchange is None:
            return
        if self._items.total() > self._exchange.limits.items:
            raise too_large("the number of items", "items", self._exchange.limits.items)
        self._exchange.reserve(_BYTES_PER_PROCESSED_ITEM)
        if isinstance(media_io, VideoMediaIO):
            self._before_decoding(media_io, lambda data: _video_size(data, media_io))
            self._before_decoding(media_io.image_io, _image_size)
        elif isinstance(media_io, ImageMediaIO):
            self._before_decoding(media_io, _image_size)

    def _before_decoding(self, media_io: Any, measure: Callable[[bytes], tuple[int, int]]) -> None:
        exchange, decode, seen = self._exchange, media_io.load_bytes, 0
        assert exchange is not None

        def load_bytes(data: bytes) -> Any:
            nonlocal seen
            frames, pixels = measure(data)
            if (seen := seen + frames) > exchange.limits.frames:
                raise too_large("the number of frames", "frames", exchange.limits.frames)
            with self._lock:
                self._pixels += frames * pixels
            if self._pixels > exchange.limits.pixels:
                raise too_large("the number of pixels", "pixels", exchange.limits.pixels)
            exchange.reserve(frames * pixels * _BYTES_PER_PIXEL)
            return decode(data)

        media_io.load_bytes = load_bytes


def _image_size(data: bytes) -> tuple[int, int]:
    try:
        with Image.open(io.BytesIO(data)) as image:
            return 1, image.width * image.height
    except OSError:  # vLLM knows more formats, and has a limit of its own
        return 1, 0


def _video_size(data: bytes, media_io: Any) -> tuple[int, int]:
    """The frames that vLLM will sample, and the pixels of each."""
    stream = io.BytesIO(data)
    video = cv2.VideoCapture(stream, cv2.CAP_FFMPEG, [])  # type: ignore[call-overload]
    properties = (cv2.CAP_PROP_FRAME_COUNT, cv2.CAP_PROP_FPS, cv2.CAP_PROP_FRAME_WIDTH, cv2.CAP_PROP_FRAME_HEIGHT)
    frames, fps, width, height = map(video.get, properties)
    video.release()
    if min(frames, fps, width, height) <= 0:
        raise ValueError("it is not a video with frames")
    if sample := getattr(media_io.video_loader, "compute_frames_index_to_sample", None):
        defaults = inspect.signature(media_io.video_loader.load_bytes).parameters  # each loader has its own
        options = {name: defaults[name].default for name in ("fps", "max_duration") if name in defaults}
        options |= media_io.kwargs
        target = VideoTargetMetadata(media_io.num_frames, options.pop("fps", -1), options.pop("max_duration", 300))
        frames = len(sample(VideoSourceMetadata(int(frames), fps, frames / fps), target, **options))
    return int(frames), int(width * height)


def _judge(error: Exception) -> tuple[HTTPStatus, str]:
    if isinstance(error.__cause__, aiohttp.ClientResponseError):  # vLLM's wording would repeat the URL
        error = error.__cause__
    if isinstance(error, RefusedError):
        return error.status, str(error)
    if isinstance(error, aiohttp.ClientResponseError):
        return HTTPStatus.UNPROCESSABLE_ENTITY, f"its URL answers with HTTP {error.status}"
    if isinstance(error, aiohttp.ClientError | TimeoutError):
        return HTTPStatus.UNPROCESSABLE_ENTITY, f"its URL cannot be fetched ({type(error).__name__})"
    unfetchable = isinstance(error, VLLMUnprocessableEntityError)
    return HTTPStatus.UNPROCESSABLE_ENTITY if unfetchable else HTTPStatus.BAD_REQUEST, str(error)
