"""Formats text for a terminal: tables, and a library's logs or tracebacks cleaned up for our error messages."""

import re
from collections.abc import Sequence

_COLOUR = re.compile(r"(?:\x1b|\\x1b)\[[0-9;]*[A-Za-z]")  # also as `repr` spells it
_TRACEBACK_NOISE = re.compile(
    r"""Traceback\ \(most\ recent\ call\ last\):
      | ^(?P<indent>[ ]*)File\ ".*",\ line\ \d+.*(?:\n(?P=indent)[ ]+\S.*)*  # a frame, with its source
      | ^[ ]*(?:During\ handling\ of\ the\ above|The\ above\ exception\ was|\[Previous\ line\ repeated).*
      | ray::[\w:.]+\(\)\ \(pid=.*  # where Ray ran the call
    """,
    re.MULTILINE | re.VERBOSE,
)


def without_colour(text: str) -> str:
    return _COLOUR.sub("", text)


def plain(text: str) -> str:
    """Returns the text without colour codes and empty lines. Of a traceback, only the exceptions' own lines stay."""
    lines = _TRACEBACK_NOISE.sub("", without_colour(text)).splitlines()
    return "\n".join(line.rstrip() for line in lines if line.strip())


def one_line(text: str) -> str:
    return " ".join(plain(text).split())


def table(rows: Sequence[Sequence[object]], *, right_from: int | None = None) -> str:
    """Returns the rows as lines of text. Columns are left-aligned, and right-aligned from the index `right_from` on."""
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]

    def padded(index: int, cell: object) -> str:
        pad = str.rjust if right_from is not None and index >= right_from else str.ljust
        return pad(str(cell), widths[index])

    return "\n".join("  ".join(padded(index, cell) for index, cell in enumerate(row)).rstrip() for row in rows)
