"""Measures parsed JSON."""

from collections.abc import Iterator
from typing import Any, NamedTuple

# This many numbers in a list count as one value: they are cheap, and a prompt may have a million token ids.
NUMBERS_PER_VALUE = 10


class Size(NamedTuple):
    values: int  # fields, and the entries of lists that are not numbers
    numbers: int  # in lists
    characters: int  # in strings and in the names of fields


def levels(value: Any) -> Iterator[list[Any]]:
    """Yields the lists and objects at each depth, the outermost first."""
    level = [value] if isinstance(value, list | dict) else []
    while level:
        yield level
        level = [v for c in level for v in (c.values() if type(c) is dict else c) if type(v) in (list, dict)]


def measure(value: Any) -> Size:
    """Returns the size of a list's or an object's contents, at any depth. Any other value has size zero."""
    entries, numbers, characters = 0, 0, 0
    for level in levels(value):
        for container in level:
            entries += len(container)
            if type(container) is list:
                numbers += sum(type(entry) in (int, float) for entry in container)
            parts = [*container, *container.values()] if type(container) is dict else container
            characters += sum(len(part) for part in parts if type(part) is str)
    return Size(entries - numbers, numbers, characters)
