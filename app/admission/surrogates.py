"""JSON can spell half of a surrogate pair, which is no character. Tokenizers and our wire fail on it."""

from collections.abc import Iterable
from http import HTTPStatus
from typing import Any

from ray_epd.app.admission.request_budget import RefusedError


def refuse_lone_surrogates(objects: Iterable[dict[str, Any]]) -> None:
    """Takes every object of a parsed body, at any depth."""
    for fields in objects:
        for name, value in fields.items():
            for text in (name, *value) if type(value) is list else (name, value):
                if type(text) is str and not text.isascii() and not _is_unicode(text):
                    message = f"`{ascii(name[:50])[1:-1]}` is not valid Unicode: it has a lone surrogate."
                    raise RefusedError(HTTPStatus.BAD_REQUEST, message)


def _is_unicode(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True
