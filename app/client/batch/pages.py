"""The server reads only an image's first page or frame. A batch job refuses a file that has more, to drop none."""

import io
from contextlib import suppress

from PIL import Image

_HAS_PREVIEWS = ("MPO", "PSD")  # a phone's JPEG and a layered image: their first frame is the whole


def require_one(data: bytes) -> bytes:
    """Returns `data`, or raises ValueError. Whether it is an image at all is left to the server."""
    if data.startswith(b"%PDF"):
        raise ValueError("a PDF is no image; save each of its pages as one, such as PNG or JPEG")
    pages = 1
    with suppress(OSError, ValueError, Image.DecompressionBombError), Image.open(io.BytesIO(data)) as image:
        pages = 1 if image.format in _HAS_PREVIEWS else getattr(image, "n_frames", 1)
    if pages > 1:
        raise ValueError(f"it has {pages} pages or frames, and only the first would be read; save each as an image")
    return data
