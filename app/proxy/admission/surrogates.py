"""Refuses text with half of a surrogate pair, which JSON can spell but tokenizers and msgpack cannot encode."""

from collections.abc import Iterable
from http import HTTPStatus
from typing import Any

from ray_epd.app.proxy.admission.request_budget import RefusedError


def refuse_lone_surrogates(objects: Iterable[dict[str, Any]]) -> None:
    """Raises RefusedError if a field of one of these JSON objects has a lone surrogate.

    It checks each field's name, and its value if that is a string or a list with strings. It does not recurse, so pass
    every object of the body, at any depth.
    """
    for fields in objects:
        for name, value in fields.items():
            entries = value if type(value) is list else [value]
            for text in (name, *entries):
                if type(text) is str and not text.isascii() and not _is_unicode(text):
                    message = f"`{ascii(name[:50])[1:-1]}` is not valid Unicode: it has a lone surrogate."
                    raise RefusedError(HTTPStatus.BAD_REQUEST, message, "The body has a lone surrogate.")


def _is_unicode(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True
