"""Finds the size of a video or audio clip without decoding it, even if the length in its header is missing or wrong.

A recorder that streams, as a browser's does, cannot go back to write the length into the header.
"""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import cv2

_LEEWAY = 2  # like vLLM, we use a header's value, but only if it is within this factor of the measured one
_RAW_PACKETS = -1  # with this value for OpenCV's CAP_PROP_FORMAT, `grab` reads a packet and decodes nothing


class Video(NamedTuple):
    frames: int
    fps: float
    frame_pixels: int
    counted: bool  # whether `frames` comes from counting packets, because the header's count was missing or wrong


class Audio(NamedTuple):
    samples: int
    channels: int
    rate: int


@contextmanager
def opened_video(data: bytes, *parameters: int) -> Iterator[cv2.VideoCapture]:
    stream = io.BytesIO(data)  # OpenCV crashes if it holds the last reference to this when it is released
    video = cv2.VideoCapture(stream, cv2.CAP_FFMPEG, list(parameters))  # type: ignore[call-overload]
    try:
        yield video
    finally:
        video.release()


def measure_video(data: bytes) -> Video:
    """Counts the video's packets to check its header. Raises ValueError if the data is not a video with frames."""
    with opened_video(data, cv2.CAP_PROP_FORMAT, _RAW_PACKETS) as video:
        properties = (cv2.CAP_PROP_FRAME_COUNT, cv2.CAP_PROP_FPS, cv2.CAP_PROP_FRAME_WIDTH, cv2.CAP_PROP_FRAME_HEIGHT)
        claimed, fps, width, height = map(video.get, properties)
        frames, last_ms = 0, 0.0
        while video.grab():
            frames, last_ms = frames + 1, max(last_ms, video.get(cv2.CAP_PROP_POS_MSEC))
    if min(frames, fps, width, height) <= 0:
        raise ValueError("it is not a video with frames")
    if _near(claimed, frames):
        return Video(int(claimed), fps, int(width * height), counted=False)
    if frames > 1 and last_ms > 0:
        timed_fps = (frames - 1) / last_ms * 1000
        # For unevenly timed frames, OpenCV reports the rate of the container's clock, such as 1,000, as the fps.
        if not _near(fps, timed_fps):
            fps = timed_fps
    return Video(frames, fps, int(width * height), counted=True)


def measure_audio(data: bytes) -> Audio | None:
    """Returns the size of an audio clip, or None if PyAV is missing or cannot read it.

    None is not an error, since another of vLLM's decoders may still read the audio.
    """
    with suppress(Exception):
        import av

        with av.open(io.BytesIO(data), "r") as container:
            stream = container.streams.audio[0]
            ticks = max(stream.duration or 0, sum(packet.duration or 0 for packet in container.demux(stream)))
            if stream.rate > 0 and stream.time_base:
                return Audio(int(ticks * stream.time_base * stream.rate), stream.channels, stream.rate)
    return None


def _near(claimed: float, found: float) -> bool:
    return found / _LEEWAY <= claimed <= found * _LEEWAY
