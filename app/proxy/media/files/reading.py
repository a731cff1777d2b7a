"""Reads a file's header, and counts the item against `limits`, in place of decoding it."""

import asyncio
import json
import threading
from bisect import bisect_right
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from copy import copy
from typing import Any, TypeVar

from cachetools import LRUCache
from vllm.multimodal.hasher import MultiModalHasher
from vllm.multimodal.media import ImageMediaIO, VideoMediaIO
from vllm.multimodal.video import VIDEO_LOADER_REGISTRY
from vllm.multimodal.video_decoders import incompatible_backend_options

from ray_epd.actors.media import images, video
from ray_epd.actors.media.headers import measure_video
from ray_epd.app.proxy.admission.request_budget import Exchange, RefusedError, too_large
from ray_epd.app.proxy.media.decode import DecodedItem, FileDecoder
from ray_epd.app.proxy.media.file_item import Document, MediaFile, Sampled
from ray_epd.connectors.messages.media import Recipe, VideoHeader
from ray_epd.connectors.upstream import vllm_version

NO_OUTLINE = "the model's processor or decoder cannot work from an item's header"
_HEADERS_KEPT = 256  # of videos and PDFs, which take far longer to read than a hash
_SHORTEST_SIDE = 5  # processors guess which axis of a tensor has the channels, and could take a shorter side for it
T = TypeVar("T")


class FileReader:
    def __init__(self, algorithm: str, outlined: Future[set[str]], later: FileDecoder) -> None:
        """`algorithm` is vLLM's `mm_hasher_algorithm`. `outlined` has the modalities that may stay files."""
        self._algorithm, self._outlined, self._later = algorithm, outlined, later
        self._headers: LRUCache[Hashable, Any] = LRUCache(_HEADERS_KEPT)
        self._lock = threading.Lock()

    def read(
        self, decoder: Any, options: dict[str, Any], label: str, item: DecodedItem, data: bytes
    ) -> MediaFile | Document | None:
        """Returns None if the item must be decoded now. `options` are the request's `media_io_kwargs`.

        A plugin's subclass of a decoder may do anything, so its items are decoded now. This blocks, so call it on a
        thread.
        """
        if isinstance(decoder, ImageMediaIO):
            found = self._image(decoder, options, label, item, data)
        elif type(decoder) is VideoMediaIO and self._may_stay("video", item.exchange) and video.reads_plainly(decoder):
            found = self._video(decoder, options, label, item, data)
        else:
            found = None
        if found is None:
            item.exchange.trace.note_decoded_in_proxy(NO_OUTLINE)
        return found

    async def as_loaded(self, file: MediaFile, exchange: Exchange) -> Any:
        """Returns a page or a cached file as it is, or decoded if this request's items may not stay files."""
        await asyncio.shield(asyncio.wrap_future(self._outlined))
        if self._may_stay(file.recipe.modality, exchange):
            return file
        exchange.trace.note_decoded_in_proxy(NO_OUTLINE)
        return await self._later.decode(file)

    def _may_stay(self, modality: str, exchange: Exchange) -> bool:
        return not exchange.decodes_here and modality in self._outlined.result()

    def _image(
        self, decoder: Any, options: dict[str, Any], label: str, item: DecodedItem, data: bytes
    ) -> MediaFile | Document | None:
        most, name = item.exchange.limits.items, self._name(data)
        if images.is_pdf(data):
            headers = self._remembered((item.exchange.namespace, name, most), lambda: images.headers(data, most))
        else:
            headers = images.headers(data, most)
        if len(headers) > most:
            raise too_large("the number of its pages", "items", most)
        first, pixels = headers[0], sum(header.width * header.height for header in headers)
        is_plain = type(decoder) is ImageMediaIO and decoder.image_mode == "RGB"
        if first.page is None and not (
            is_plain and images.is_decodable(first) and self._may_stay("image", item.exchange)
        ):
            return None
        item.count(1, pixels)
        vllm_version.charge_decoded(decoder, 4 * pixels)
        settings = json.dumps({"image": options.get("image", {})}, sort_keys=True)
        files = []
        for number, header in enumerate(headers, 1):
            if not images.is_decodable(header):
                raise ValueError(f"page {number} has {header.width}x{header.height} pixels: over VLLM_MAX_IMAGE_PIXELS")
            own_label = label if header.page is None else f"page {number} of {label}"
            files.append(MediaFile(Recipe("image", name, settings, page=header.page), data, own_label, *header[:3]))
        return files[0] if first.page is None else Document(tuple(files))

    def _video(
        self, decoder: Any, options: dict[str, Any], label: str, item: DecodedItem, data: bytes
    ) -> MediaFile | None:
        loaders = {loader: name for name, loader in VIDEO_LOADER_REGISTRY.name2class.items()}
        loader, name = loaders[type(decoder.video_loader)], self._name(data)
        settings = json.dumps({"video": options.get("video", {}) | {"video_backend": loader}}, sort_keys=True)
        was_known = (key := (item.exchange.namespace, name, settings)) in self._headers
        found = self._remembered(key, lambda: _sample(decoder, loader, item, data))
        if found is None:
            return None
        header, width, height, sampled = found
        item.count(sampled.frames, pixels := sampled.frames * header.frame_pixels)
        if was_known:  # otherwise vLLM's loader has just done it
            vllm_version.charge_decoded(decoder.image_io, 3 * pixels)
        return MediaFile(Recipe("video", name, settings, video=header), data, label, width, height, sampled=sampled)

    def _name(self, data: bytes) -> str:
        name: str = MultiModalHasher.hash_kwargs(self._algorithm, file=data)
        return name

    def _remembered(self, key: Hashable, find: Callable[[], T]) -> T:
        with self._lock:
            found: T | None = self._headers.get(key)
        if found is None:
            found = find()
            with self._lock:
                self._headers[key] = found
        return found


def is_outlinable(file: MediaFile) -> bool:
    return min(file.width, file.height) >= _SHORTEST_SIDE


def _sample(decoder: Any, loader: str, item: DecodedItem, data: bytes) -> tuple[VideoHeader, int, int, Sampled] | None:
    """Has the model's loader choose the frames, and reads none of them. Returns None if that fails."""
    header, packets, times_ms, key_times_ms = measure_video(data)
    backend = decoder.kwargs.get("backend", "opencv")
    needs_gpu = VIDEO_LOADER_REGISTRY.backend_requires_gpu(loader)

    def admit(frames: int) -> None:
        item.count(frames, frames * header.frame_pixels)

    try:
        # Only OpenCV can be stopped before it decodes. The worker uses the decoder that the user has chosen.
        decoder = copy(decoder)
        foreign = {"backend", *incompatible_backend_options(loader if needs_gpu else backend, "opencv")}
        decoder.kwargs = {key: value for key, value in decoder.kwargs.items() if key not in foreign}
        decoder.video_loader = VIDEO_LOADER_REGISTRY.load("opencv" if needs_gpu else loader)
        with video.watched(decoder, video.WatchedVideo(data, header, admit, skips_after=packets)) as watched:
            frames, metadata = watched.load_bytes(data).media
        count, height, width, _ = frames.shape
        indices = metadata["frames_indices"]
        if not (frames.is_meta and count == len(indices) > 0):
            return None
    except RefusedError:
        raise
    except Exception:  # decoding it now gives the client the cause
        return None
    can_seek = backend == "opencv" and not needs_gpu and indices[-1] < len(times_ms) and indices == sorted({*indices})
    times = tuple(times_ms[index] for index in indices) if can_seek else ()
    keys = tuple(key_times_ms[bisect_right(key_times_ms, time) - 1] for time in times)
    return header, width, height, Sampled(count, metadata, times, keys)
