"""Images, videos and audio clips that differ by seed, as chat content."""

import base64
import io
import struct
import tempfile
import wave
import zlib
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace

import av
import cv2
import numpy as np
import pypdfium2
from PIL import ExifTags, Image, ImageSequence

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


def encoded_image(seed, size=(128, 96), file_format="PNG", mode="RGB", **options):
    _tiles(seed, size).convert(mode).save(file := io.BytesIO(), file_format, **options)
    return file.getvalue()


def as_image(data, **fields):
    return item("image", data_url("image/any", data)) | fields


def document(file_format, *sizes, seed=0, **options):
    """A PDF or TIFF with a page of each size. A PDF's pages are rendered at exactly that size."""
    first, *rest = (_tiles([seed, number], size) for number, size in enumerate(sizes))
    first.save(file := io.BytesIO(), file_format, save_all=True, append_images=rest, resolution=144, **options)
    return file.getvalue()


def pages_of(data):
    """A document's pages as image parts, made without our code."""
    if data.startswith(b"%PDF"):
        pages = [page.render(scale=2).to_pil() for page in pypdfium2.PdfDocument(data)]
    else:
        pages = ImageSequence.all_frames(Image.open(io.BytesIO(data)))
    files = [io.BytesIO() for _ in pages]
    for page, file in zip(pages, files, strict=True):
        page.save(file, "PNG")
    return [as_image(file.getvalue()) for file in files]


def with_late_orientation(png):
    """Turns a PNG sideways by metadata at its end, so that its header gives the wrong size."""
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    chunk = b"eXIf" + exif.tobytes().removeprefix(b"Exif\0\0")
    return png[:-12] + struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) + png[-12:]


def film(frames, size=(128, 96), container="mp4", codec="libx264", *, seed=0, fps=30, uneven=False, gop=24, **more):
    """A video in which no two frames are alike."""
    written, base = io.BytesIO(), np.asarray(_tiles(seed, size))
    with av.open(written, "w", container) as file:
        options = ({"preset": "veryfast"} if codec == "libx264" else {}) | more
        stream = file.add_stream(codec, fps, options, width=size[0], height=size[1], pix_fmt="yuv420p", gop_size=gop)
        stream.codec_context.time_base = time_base = Fraction(1, 1000 if uneven else fps)
        for index in range(frames):
            pixels = np.roll(base, (index // size[0], index), (0, 1))
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels))
            frame.pts, frame.time_base = index * 10 + index**2 // 4 if uneven else index, time_base
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    return written.getvalue()


def as_video(data, **fields):
    return item("video", data_url("video/any", data)) | fields
