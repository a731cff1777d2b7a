"""Measures parsed JSON."""

from collections.abc import Iterator
from typing import Any, NamedTuple

NUMBERS_PER_VALUE = 10  # a number in a list costs that much less than other values, and a prompt may be a million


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
    """Of what is inside a list or an object."""
    entries, numbers, characters = 0, 0, 0
    for level in levels(value):
        for container in level:
            entries += len(container)
            if type(container) is list:
                numbers += sum(type(entry) in (int, float) for entry in container)
            parts = [*container, *container.values()] if type(container) is dict else container
            characters += sum(len(part) for part in parts if type(part) is str)
    return Size(entries - numbers, numbers, characters)
