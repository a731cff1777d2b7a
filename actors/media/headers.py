"""Finds the size of a video or audio clip without decoding it, even if the length in its header is missing or wrong.

A recorder that streams, as a browser's does, cannot go back to write the length into the header.
"""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO, NamedTuple

import cv2

from ray_epd.connectors.messages.media import VideoHeader

_LEEWAY = 2  # like vLLM, we use a header's value, but only if it is within this factor of the measured one
_RAW_PACKETS = -1  # with this value for OpenCV's CAP_PROP_FORMAT, `grab` reads a packet and decodes nothing


class MeasuredVideo(NamedTuple):
    header: VideoHeader
    packets: int
    times_ms: list[float]  # of each frame that is shown, in order; empty if they cannot tell the frames apart
    key_times_ms: list[float]  # of the key frames, in order; the first is 0


class Audio(NamedTuple):
    samples: int
    channels: int
    rate: int


@contextmanager
def opened_video(file: BinaryIO, *parameters: int) -> Iterator[cv2.VideoCapture]:
    """OpenCV crashes if it holds the last reference to the file when it is released, so this holds one for longer."""
    file.seek(0)
    video = cv2.VideoCapture(file, cv2.CAP_FFMPEG, list(parameters))  # type: ignore[call-overload]
    try:
        yield video
    finally:
        video.release()


def measure_video(data: bytes) -> MeasuredVideo:
    """Counts the video's packets to check its header. Raises ValueError if the data is not a video with frames."""
    with opened_video(io.BytesIO(data), cv2.CAP_PROP_FORMAT, _RAW_PACKETS) as video:
        properties = (cv2.CAP_PROP_FRAME_COUNT, cv2.CAP_PROP_FPS, cv2.CAP_PROP_FRAME_WIDTH, cv2.CAP_PROP_FRAME_HEIGHT)
        claimed, fps, width, height = map(video.get, properties)
        times_ms, key_times_ms = [], {0.0}
        while video.grab():
            times_ms.append(video.get(cv2.CAP_PROP_POS_MSEC))
            if video.get(cv2.CAP_PROP_LRF_HAS_KEY_FRAME):
                key_times_ms.add(max(0.0, times_ms[-1]))
    if min(frames := len(times_ms), fps, width, height) <= 0:
        raise ValueError("it is not a video with frames")
    header = VideoHeader(int(claimed), fps, int(width * height), counted=False)
    if not _near(claimed, frames):
        timed_fps = (frames - 1) / last_ms * 1000 if frames > 1 and (last_ms := max(times_ms)) > 0 else fps
        # For unevenly timed frames, OpenCV reports the rate of the container's clock, such as 1,000, as the fps.
        header = VideoHeader(frames, fps if _near(fps, timed_fps) else timed_fps, header.frame_pixels, counted=True)
    is_avi = data.startswith(b"RIFF")  # it records when a frame is decoded, and not when it is shown
    return MeasuredVideo(header, frames, [] if is_avi else _shown(times_ms), sorted(key_times_ms))


def _shown(packet_times_ms: list[float]) -> list[float]:
    """Frames before time 0 have been trimmed off. OpenCV may give the frame at 0 itself an earlier time."""
    times = [0.0, *sorted(time for time in packet_times_ms if time > 0)]
    are_distinct = len(set(times)) == len(times) and packet_times_ms.count(0) <= 2
    return times if are_distinct else []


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
