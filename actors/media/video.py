"""Runs a model's own video loader: to decode a whole video, only to choose its frames, or to decode one segment."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from inspect import ismethod
from typing import Any, BinaryIO, ClassVar, NamedTuple

import cv2
import torch
from vllm.multimodal.video import VideoLoader, VideoSourceMetadata

from ray_epd.actors.media.headers import opened_video
from ray_epd.connectors.messages.media import Segment, VideoHeader

FRAMES_AT_ONCE = 8  # of a segment
_SAME_TIME_MS = 0.001
_FIRST_LEAD_MS = 250  # how far before a key frame to seek at first. OpenCV's seek is not exact, and may land after it.


class WatchedVideo(NamedTuple):
    """The video that a `_WatchedLoader` is loading."""

    data: bytes
    header: VideoHeader
    admit: Callable[[int], None] = lambda _: None  # is told how many frames were chosen, and may refuse them
    skips_after: int | None = None  # if set, no frame is decoded, and those before this index count as readable


class _WatchedLoader(VideoLoader):  # type: ignore[misc]
    """Changes a model's own video loader in three ways.

    It is told the video's true length. It has the frames that it has chosen admitted, before it decodes them. And it
    reads the video again if frames were lost.
    """

    _watch: ClassVar[WatchedVideo]

    @classmethod
    def _prepare_source(cls, source: VideoSourceMetadata) -> Any:
        if (header := cls._watch.header).counted:
            source = VideoSourceMetadata(header.frames, header.fps, header.frames / header.fps)
        return super()._prepare_source(source)

    @classmethod
    def compute_frames_index_to_sample(cls, *args: Any, **options: Any) -> Any:
        chosen = super().compute_frames_index_to_sample(*args, **options)
        if len(chosen) == 0:
            raise ValueError("it is too short for the model to take a frame from it")
        cls._watch.admit(len(chosen))
        return chosen

    @classmethod
    def read_frames(cls, cap: Any, frame_idx: list[int], *args: Any, **options: Any) -> Any:
        """Reads the chosen frames, and reads them again from a newly opened video if some are missing.

        vLLM seeks to the end and back to the start, which loses frames of an MPEG transport stream.
        """
        if (readable := cls._watch.skips_after) is not None:
            found = sorted({int(index) for index in frame_idx if index < readable})
            shape = len(found), int(cap.get(cv2.CAP_PROP_FRAME_HEIGHT)), int(cap.get(cv2.CAP_PROP_FRAME_WIDTH)), 3
            return torch.empty(shape, dtype=torch.uint8, device="meta"), found
        frames, found = super().read_frames(cap, frame_idx, *args, **options)
        if len(found) >= len(set(frame_idx)):
            return frames, found
        del frames
        with opened_video(io.BytesIO(cls._watch.data)) as from_start:
            return super().read_frames(from_start, frame_idx, *args, **options)


def chooses_frames(decoder: Any) -> bool:
    """Whether the loader of vLLM's `VideoMediaIO` says which frames it takes, before it decodes them."""
    loader, unimplemented = type(decoder.video_loader), VideoLoader.compute_frames_index_to_sample.__func__
    chooser = loader.compute_frames_index_to_sample if issubclass(loader, VideoLoader) else None
    return ismethod(chooser) and chooser.__func__ is not unimplemented


def reads_plainly(decoder: Any) -> bool:
    """Whether the loader returns the frames that it has chosen just as vLLM's decoders give them."""
    return chooses_frames(decoder) and decoder.video_loader.read_frames.__func__ is VideoLoader.read_frames.__func__


@contextmanager
def watched(decoder: Any, watch: WatchedVideo) -> Iterator[Any]:
    """Yields a copy of the decoder for one video. Its loader has a class of its own, as vLLM calls class methods."""
    loader: Any = type("Watched", (_WatchedLoader, type(decoder.video_loader)), {"_watch": watch})
    decoder = copy(decoder)
    decoder.video_loader = loader()
    try:
        yield decoder
    finally:
        del loader._watch  # drops the video now, since a class lives until the next garbage collection


def read_segment(file: BinaryIO, segment: Segment, shrink: Callable[[Any], torch.Tensor]) -> torch.Tensor | None:
    """Returns the segment's frames, or None if the file's timestamps do not lead to them.

    They pass through `shrink` a few at a time, so that no more are ever in memory at their full size.

    vLLM numbers a video's frames by decoding all of them from the start. This starts at the previous segment's last
    frame instead, and checks that counting on from there ends at its own last frame's timestamp. If every segment
    passes that check, all have the frames that vLLM would have read.
    """
    with _positioned_before(file, segment) as video:
        if video is None:
            return None
        shrunk, position = [], 0
        for first in range(0, len(segment.frames), FRAMES_AT_ONCE):
            wanted = [index - position for index in segment.frames[first : first + FRAMES_AT_ONCE]]
            frames, found = VideoLoader.read_frames(video, wanted, wanted[-1] + 1)
            if found != wanted:
                return None
            shrunk.append(shrink(frames))
            position += wanted[-1] + 1
        return torch.cat(shrunk) if _is_at(video, segment.last_ms) else None


@contextmanager
def _positioned_before(file: BinaryIO, segment: Segment) -> Iterator[cv2.VideoCapture | None]:
    """Yields the video just after the frame at `after_ms`, or None if it has none. Each try starts further back."""
    lead_ms = _FIRST_LEAD_MS
    while True:
        with opened_video(file) as video:
            if seeks := segment.key_ms > lead_ms:
                video.set(cv2.CAP_PROP_POS_MSEC, segment.key_ms - lead_ms)
            is_there = segment.after_ms is None or _skip_to(video, segment.after_ms, is_clean=not seeks)
            if is_there or not seeks:
                yield video if is_there else None
                return
        lead_ms *= 8


def _skip_to(video: cv2.VideoCapture, time_ms: float, *, is_clean: bool) -> bool:
    """Returns whether it has reached that frame with the right pixels.

    A seek may land where a decoder cannot start, whatever the container says. Only an I frame then clears the errors.
    """
    while video.grab():
        is_clean = is_clean or video.get(cv2.CAP_PROP_FRAME_TYPE) == ord("I")
        if video.get(cv2.CAP_PROP_POS_MSEC) > time_ms - _SAME_TIME_MS:
            return is_clean and _is_at(video, time_ms)
    return False


def _is_at(video: cv2.VideoCapture, time_ms: float) -> bool:
    return abs(video.get(cv2.CAP_PROP_POS_MSEC) - time_ms) < _SAME_TIME_MS
