"""Swaps a name inside vLLM for as long as one of its constructors runs."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Sets an attribute of a class or module within the block. All threads see it. Raises KeyError if there is none."""
    original = vars(owner)[name]  # `getattr` would unwrap a static method
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)
