"""Finds the size of an image, or of each page of a document, without decoding it. Also decodes one such page.

A *document* is a PDF, or a TIFF or fax of several pages. An animation's frames and a photo's previews are no pages.
"""

import io
import json
import subprocess
import sys
from itertools import islice
from typing import Any, BinaryIO, NamedTuple

from PIL import ExifTags, Image, ImageSequence
from vllm import envs
from vllm.multimodal.image import convert_image_mode, normalize_image, open_image

from ray_epd.actors.media import pdf

_TAKEN = "JPEG, PNG, WebP, GIF, BMP, TIFF and PDF are taken"
_PAGED_FORMATS = ("TIFF", "DCX")
_NOT_A_PAGE = 0b101  # bits of a TIFF's NewSubfileType, which mark a smaller copy of a page and a transparency mask
_MOST_FRAMES_PER_PAGE = 16
_TURNED_SIDEWAYS = (5, 6, 7, 8)  # the EXIF orientations that swap width and height
_PDF_START_BYTES = 1024  # a PDF may have this much in front of its signature
_PDF_TIMEOUTS_S = {"sizes": 20, "page": 60}


class ImageHeader(NamedTuple):
    width: int  # as it is shown
    height: int
    format: str | None
    page: int | None = None  # its place in the file, if that is a document


def headers(data: bytes, most_pages: int) -> list[ImageHeader]:
    """Returns one header for an image, and one for each page of a document, but stops after `most_pages` + 1.

    Raises ValueError if the data is neither.
    """
    try:
        image = open_image(io.BytesIO(data))
    except OSError:
        if not is_pdf(data):
            raise ValueError(f"it is not an image in a known format. {_TAKEN}") from None
        sizes = json.loads(_run_pdf_script(data, "sizes", most_pages))
        return [ImageHeader(width, height, "PDF", number) for number, (width, height) in enumerate(sizes)]
    with image:
        if image.format not in _PAGED_FORMATS:
            width, height = image.size[::-1] if _orientation(image) in _TURNED_SIDEWAYS else image.size
            return [ImageHeader(width, height, image.format)]
        pages = _pages(image, most_pages)
        return pages if len(pages) > 1 or pages[0].page else [pages[0]._replace(page=None)]


def decode_page(file: BinaryIO, number: int, decoder: Any, *, apart: bool) -> Image.Image:
    """Returns a page as vLLM's `decoder` would return an image. With `apart`, PDFium runs in a process of its own."""
    try:
        image = open_image(file)
    except OSError:
        file.seek(0)
        return Image.open(io.BytesIO(_run_pdf_script(file.read(), "page", number))) if apart else pdf.page(file, number)
    try:
        image.seek(number)
        (image := normalize_image(image)).load()
    except Exception as error:  # Pillow fails on a damaged file in many ways
        raise ValueError(f"page {number + 1} of its file is broken: {error}") from None
    page: Image.Image = convert_image_mode(image, decoder.image_mode or image.mode, decoder.rgba_background_color)
    return page


def is_decodable(header: ImageHeader) -> bool:
    """Whether vLLM allows an image to be so large."""
    return not 0 < envs.VLLM_MAX_IMAGE_PIXELS < header.width * header.height


def _orientation(image: Image.Image) -> object:
    try:
        # The method of a PNG's own class would decode the image, to look for metadata at its end.
        return Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    except Exception:  # vLLM too ignores metadata that it cannot read
        return None


def _pages(image: Image.Image, most: int) -> list[ImageHeader]:
    pages = []
    try:
        for number, frame in enumerate(islice(ImageSequence.Iterator(image), _MOST_FRAMES_PER_PAGE * (most + 1))):
            if not getattr(frame, "tag_v2", {}).get(ExifTags.Base.NewSubfileType, 0) & _NOT_A_PAGE:
                pages.append(ImageHeader(*frame.size, image.format, number))
    except Exception as error:
        raise ValueError(f"it is a {image.format} that is broken after page {len(pages)}: {error}") from None
    if not pages:  # such as a camera's raw file, of which Pillow sees only the preview
        image.seek(0)
        pages.append(ImageHeader(*image.size, image.format))
    return pages[: most + 1]


def is_pdf(data: bytes) -> bool:
    return b"%PDF-" in data[:_PDF_START_BYTES]


def _run_pdf_script(data: bytes, command: str, number: int) -> bytes:
    arguments, timeout = [sys.executable, "-P", pdf.__file__, command, str(number)], _PDF_TIMEOUTS_S[command]
    try:
        done = subprocess.run(arguments, input=data, stdout=subprocess.PIPE, timeout=timeout, check=False)
    except subprocess.TimeoutExpired:
        raise ValueError(f"it is a PDF that takes more than {timeout} s to read") from None
    if done.returncode:
        raise ValueError(done.stdout.decode() if done.returncode == pdf.REFUSED else "its decoder crashed")
    return done.stdout
