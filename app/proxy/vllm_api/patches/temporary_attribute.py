"""Swaps a name inside vLLM for as long as one of its constructors runs."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Replaces an attribute of a class or module, for all threads, until the block ends.

    Raises KeyError if `owner` has no such attribute.
    """
    original = vars(owner)[name]  # `getattr` would unwrap a static method
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)
