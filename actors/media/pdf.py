"""Reads PDFs with PDFium.

PDFium is not thread-safe, and a small file can keep it busy for ever. So a proxy runs this module as a script, which
has the file on its standard input and imports nothing of ours:

    pdf.py sizes MOST_PAGES     writes each page's width and height, as JSON
    pdf.py page NUMBER          writes that page as a PPM image
"""

import io
import json
import math
import resource
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

import pypdfium2

REFUSED = 3  # the script's exit status if it has written why the file cannot be read
_PIXELS_PER_POINT = 2  # 144 dots per inch, at which the small print of a letter or A4 page is legible
_MOST_BYTES = 2 << 30  # of the script's memory


def sizes(file: BinaryIO, most: int) -> list[tuple[int, int]]:
    """Returns the width and height in pixels of each page, but stops after `most` + 1 pages."""
    with _opened(file) as document:
        points = map(document.get_page_size, range(min(len(document), most + 1)))
        return [(math.ceil(x * _PIXELS_PER_POINT), math.ceil(y * _PIXELS_PER_POINT)) for x, y in points]


def page(file: BinaryIO, number: int) -> Any:
    """Returns a page as a Pillow image, with its annotations and what has been filled into its forms."""
    with _opened(file) as document:
        document.init_forms()
        return document[number].render(scale=_PIXELS_PER_POINT).to_pil().convert("RGB")


@contextmanager
def _opened(file: BinaryIO) -> Iterator[Any]:
    """Raises ValueError, with the cause for the client, if PDFium fails now or within the block."""
    try:
        with pypdfium2.PdfDocument(file) as document:
            yield document
    except pypdfium2.PdfiumError as error:
        if error.err_code in (pypdfium2.raw.FPDF_ERR_PASSWORD, pypdfium2.raw.FPDF_ERR_SECURITY):
            raise ValueError("it is an encrypted PDF; send it without its password") from None
        raise ValueError("it is a PDF that is broken, or has no pages") from None


def _main(command: str, number: str) -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (_MOST_BYTES, _MOST_BYTES))
    file = io.BytesIO(sys.stdin.buffer.read())
    try:
        if command == "sizes":
            json.dump(sizes(file, int(number)), sys.stdout)
        else:
            page(file, int(number)).save(sys.stdout.buffer, "PPM")
    except ValueError as error:
        sys.stdout.write(str(error))
        sys.exit(REFUSED)


if __name__ == "__main__":
    _main(*sys.argv[1:])
