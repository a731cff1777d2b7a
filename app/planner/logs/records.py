"""A log's records: the rows of a CSV file, or the objects of a JSON one. The file may be gzipped."""

import csv
import gzip
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

_GZIP = b"\x1f\x8b"
_TIME_COLUMN = re.compile(r'timestamp[" ]*([,;\t])|([,;\t])[" ]*timestamp[" ]*$', re.IGNORECASE)

Place = str  # of a record in its file, such as "line 7"


def read(path: Path) -> Iterator[tuple[Place, Any]]:
    """Yields each record with its place in the file. Raises ValueError or OSError.

    A CSV row is a dict of strings, keyed by lower-case column names.
    """
    with path.open("rb") as file:
        content = file.read()
    text = (gzip.decompress(content) if content.startswith(_GZIP) else content).decode("utf-8-sig")
    # `splitlines` would also split at characters such as U+2028, which a JSON string may contain.
    lines = re.split(r"\r\n|\r|\n", text)
    return _objects(text, lines) if text.lstrip().startswith(("{", "[")) else _rows(lines)


def _objects(text: str, lines: list[str]) -> Iterator[tuple[Place, Any]]:
    numbered = [(number, line.strip()) for number, line in enumerate(lines, 1) if line.strip()]
    is_one_document = text.lstrip().startswith("[") or not numbered[0][1].endswith("}")
    for number, part in [(1, text)] if is_one_document else numbered:
        try:
            found = msgspec.json.decode(part)
        except msgspec.DecodeError as error:
            raise ValueError(f"{'it' if is_one_document else f'line {number}'} is not JSON: {error}") from None
        if isinstance(found, dict) and isinstance(found.get("data"), list):  # aiperf's inputs.json
            found = found["data"]
        if isinstance(found, list):
            yield from ((f"entry {number}", entry) for number, entry in enumerate(found, 1))
        else:
            yield f"line {number}", found


def _rows(lines: list[str]) -> Iterator[tuple[Place, Any]]:
    """Yields the rows of a CSV file, skipping any lines above the header."""
    headers = ((number, found) for number, line in enumerate(lines) if (found := _TIME_COLUMN.search(line)))
    if not (header := next(headers, None)):
        if any(map(str.strip, lines)):
            raise ValueError("it is neither JSON, nor CSV with a `timestamp` column")
        return
    skipped, found = header
    rows = csv.reader(lines[skipped:], delimiter=found[1] or found[2], skipinitialspace=True)
    names = [name.strip().lower() for name in next(rows)]
    for row in rows:
        cells, place = [cell.strip() for cell in row], f"line {skipped + rows.line_num}"
        if any(cells[len(names) :]):
            raise ValueError(f"{place} has more cells than the header")
        if any(cells) and [cell.lower() for cell in cells] != names:
            yield place, dict(zip(names, cells, strict=False))
