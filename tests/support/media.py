"""Images, videos and audio clips that differ by seed, as chat content."""

import base64
import io
import tempfile
import wave
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace

import av
import cv2
import numpy as np
from PIL import Image

IDS = {"ignore_eos": True, "return_token_ids": True}


def data_url(kind, data):
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"


def _tiles(seed, size):
    colours = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), np.uint8)
    return Image.fromarray(colours).resize(size, Image.Resampling.NEAREST)


def image(seed, size=(128, 96)):
    encoded = io.BytesIO()
    _tiles(seed, size).save(encoded, "PNG")
    return {"type": "image_url", "image_url": {"url": data_url("image/png", encoded.getvalue())}}


def video(seed, frames=8):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "clip.mp4"
        writer = cv2.VideoWriter(str(path), cv2.VideoWriter_fourcc(*"mp4v"), 2, (128, 96))
        for frame in range(frames):
            writer.write(np.asarray(_tiles([seed, frame], (128, 96))))
        writer.release()
        return {"type": "video_url", "video_url": {"url": data_url("video/mp4", path.read_bytes())}}


def recording(container, codec, frames=60, uneven=False, **options):
    """Two seconds that grow from black to white, written as a stream, so that the header cannot hold their length."""
    written = bytearray()
    pipe = SimpleNamespace(write=lambda data: written.extend(data) or len(data))
    with av.open(pipe, "w", container, options) as file:
        stream = file.add_stream(codec, 1000 if uneven else 30, width=128, height=96, pix_fmt="yuv420p")
        for index in range(frames):
            frame = av.VideoFrame.from_ndarray(np.full((96, 128, 3), 4 * index, np.uint8))
            frame.pts = index * 33 + index * index % 7 if uneven else index
            frame.time_base = Fraction(1, 1000 if uneven else 30)
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    return bytes(written)


def wav(samples, rate=16_000):
    encoded = io.BytesIO()
    with wave.open(encoded, "wb") as writer:
        writer.setparams((1, 2, rate, 0, "NONE", ""))
        writer.writeframes(np.asarray(samples, np.int16).tobytes())
    return encoded.getvalue()


def audio(seed):
    return item(
        "audio", data_url("audio/wav", wav(np.random.default_rng(seed).integers(-9000, 9000, 24_000, np.int16)))
    )


def item(kind, url):
    return {"type": f"{kind}_url", f"{kind}_url": {"url": url}}


def ask(*parts):
    return [{"role": "user", "content": [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]}]


def tokens(seed, count):
    return np.random.default_rng(seed).integers(100, 40_000, count).tolist()
