"""Turns a prompt and images into the messages of a chat request."""

import base64
import io
import mimetypes
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from PIL import Image, ImageOps

Prompt = str | Sequence[Mapping[str, Any]]  # a question, or OpenAI's messages
ImageSource = str | os.PathLike[str] | bytes | Image.Image
Images = ImageSource | Iterable[ImageSource]


def messages(prompt: Prompt, images: Images) -> list[Mapping[str, Any]]:
    """Returns the prompt as OpenAI-style messages, with the images before the content of the last one."""
    turns: list[Mapping[str, Any]] = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
    several = [images] if isinstance(images, str | os.PathLike | bytes | Image.Image) else images
    if parts := [{"type": "image_url", "image_url": {"url": _url(image)}} for image in several]:
        last = turns.pop() if turns else {"role": "user"}
        content = last.get("content") or []
        rest = [{"type": "text", "text": content}] if isinstance(content, str) else content
        turns.append({**last, "content": [*parts, *rest]})
    return turns


def is_url(text: str) -> bool:
    return text[:8].lower().startswith(("http://", "https://", "data:", "file://"))


def _url(image: ImageSource) -> str:
    """Returns a URL as it is, and a file, bytes or a PIL image as a data URL."""
    kind = None
    if isinstance(image, str) and is_url(image):
        return image
    if isinstance(image, Image.Image):
        upright, encoded = ImageOps.exif_transpose(image), io.BytesIO()
        upright.convert("RGBA" if upright.has_transparency_data else "RGB").save(encoded, "PNG", compress_level=1)
        image = encoded.getvalue()
    elif not isinstance(image, bytes):
        kind, image = mimetypes.guess_type(image)[0], Path(image).expanduser().read_bytes()
    return f"data:{kind or 'image/png'};base64,{base64.b64encode(image).decode()}"
