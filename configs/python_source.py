"""Parses a library's source file, from any thread."""

import ast
import threading
from pathlib import Path

# CPython 3.11 keeps one recursion depth for all threads' parsers, so two at once can raise a SystemError.
_ONE_AT_A_TIME = threading.Lock()


def parse_file(path: Path) -> ast.Module:
    with _ONE_AT_A_TIME:
        return ast.parse(path.read_bytes())
