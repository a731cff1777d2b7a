"""Maps the flags of `epd batch` to the fields that each vLLM route reads, since vLLM ignores unknown fields."""

from collections.abc import Mapping
from typing import Any

PRIORITY_HEADER = "X-Vllm-Priority"
_STREAMING = ("stream", "stream_options")


def is_route(path: object) -> bool:
    return isinstance(path, str) and path.startswith("/v1/") and path.replace("/", "").replace("_", "").isalnum()


def max_tokens_fields(path: str) -> tuple[str, ...]:
    """The fields that limit the length of an answer on this route. `--max-tokens` sets the first."""
    if path.startswith("/v1/responses"):
        return ("max_output_tokens",)
    if path.startswith("/v1/chat/completions"):
        return ("max_tokens", "max_completion_tokens")
    return ("max_tokens",)


def with_defaults(path: str, body: Mapping[str, Any], flags: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the body with `flags` filled in where a field is missing or null. Flags use the chat route's names."""
    filled = dict(body)
    for flag, value in flags.items():
        fields = max_tokens_fields(path) if flag == "max_tokens" else (flag,)
        if all(body.get(field) is None for field in fields):
            filled[fields[0]] = value
    return filled


def headers(body: Mapping[str, Any]) -> dict[str, str]:
    """Returns the header that repeats the body's `priority`.

    Both are needed: vLLM's /v1/messages reads only the header, and the proxy's admission control reads only the field.
    """
    try:
        return {PRIORITY_HEADER: str(int(body["priority"]))}
    except (TypeError, ValueError, OverflowError):
        raise ValueError("`priority` must be a whole number") from None


def without_streaming(body: Mapping[str, Any]) -> dict[str, Any]:
    return {field: value for field, value in body.items() if field not in _STREAMING}
