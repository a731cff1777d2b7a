"""Reads the model and the conversation from a request's body.

For a large body this file runs as a script; see `body.py`. It imports nothing of ours, so that it starts quickly.
"""

import hashlib
import json
import math
import resource
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

_LONGEST_NAME = 4096
_BYTES_PER_BYTE = 10  # the memory that the script may use for each byte of the body, besides `_BASE_BYTES`
_BASE_BYTES = 1 << 30


class RoutingFields(NamedTuple):
    model: str | None = None
    session: str | None = None  # a digest of `session_id`
    conversation: str | None = None  # a digest of whatever else identifies the conversation


def read(body: bytes, content_type: str) -> RoutingFields:
    """Returns no fields for a malformed body. The application that gets it then says what is wrong."""
    try:
        request = _form(body, content_type) if is_form(body, content_type) else json.loads(body)
        if not isinstance(request, dict):
            return RoutingFields()
        model, extra = request.get("model"), request.get("vllm_xargs")
        name = (isinstance(extra, dict) and extra.get("session_id")) or request.get("prompt_cache_key")
        return RoutingFields(
            model[:_LONGEST_NAME] if isinstance(model, str) else None,
            digest(request.get("session_id")),
            digest(name or list(_start(request))),
        )
    except (ValueError, RecursionError, MemoryError):
        return RoutingFields()


def is_form(body: bytes, content_type: str) -> bool:
    return content_type.startswith("multipart/") and body[:64].lstrip()[:2] == b"--"


def digest(value: object) -> str | None:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest() if value else None


def _start(request: dict[str, Any]) -> Iterator[object]:
    """Yields what each turn of a conversation repeats: the system prompt, and the messages up to the user's first."""
    yield from _parts(request.get("system") or request.get("instructions"))  # Anthropic's API, and Responses
    messages = request.get("messages") or request.get("input") or request.get("prompt")
    if not (isinstance(messages, list) and isinstance(messages[0] if messages else None, dict)):
        messages = [{"content": messages}]
    for message in messages:
        if isinstance(message, dict):
            yield from _parts(message.get("content"))
            if message.get("role") == "user":
                return


def _parts(content: object) -> Iterator[object]:
    """Yields a message's texts and media. Between turns, clients wrap a text in a part, and move `cache_control`."""
    for part in content if isinstance(content, list) else [content]:
        if isinstance(part, dict):
            yield part.get("text") or {key: value for key, value in part.items() if key != "cache_control"}
        elif part:
            yield part


def _form(body: bytes, content_type: str) -> dict[str, Any]:
    from python_multipart import create_form_parser  # not at the top: most runs of the script have JSON

    found: dict[str, Any] = {}

    def keep(field: Any) -> None:
        if field.field_name == b"model":
            found["model"] = (field.value or b"").decode()

    headers = {"Content-Type": content_type.encode("latin-1")}
    in_memory: Any = {"MAX_MEMORY_FILE_SIZE": math.inf}
    parser = create_form_parser(headers, keep, lambda _: None, config=in_memory)
    parser.write(body)
    parser.finalize()
    return found


if __name__ == "__main__":
    given = sys.stdin.buffer.read()
    resource.setrlimit(resource.RLIMIT_DATA, (_BASE_BYTES + _BYTES_PER_BYTE * len(given),) * 2)
    print(json.dumps(read(given, sys.argv[1])))
