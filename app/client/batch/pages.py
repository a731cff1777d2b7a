"""Refuses images with several pages or frames, since the server would silently read only the first."""

import io
from contextlib import suppress

from PIL import Image

_HAS_PREVIEWS = ("MPO", "PSD")  # phone JPEGs and layered images: several frames, but the first is complete


def require_one(data: bytes) -> bytes:
    """Returns `data`, or raises ValueError for a PDF or a multi-page image. The server does all other validation."""
    if data.startswith(b"%PDF"):
        raise ValueError("a PDF is no image; save each of its pages as one, such as PNG or JPEG")
    pages = 1
    with suppress(OSError, ValueError, Image.DecompressionBombError), Image.open(io.BytesIO(data)) as image:
        pages = 1 if image.format in _HAS_PREVIEWS else getattr(image, "n_frames", 1)
    if pages > 1:
        raise ValueError(f"it has {pages} pages or frames, and only the first would be read; save each as an image")
    return data
