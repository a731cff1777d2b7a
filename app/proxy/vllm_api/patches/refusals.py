"""Makes vLLM's API layer answer a client's mistake with a 4xx status, where it would accept it or answer 500."""

from collections.abc import Iterator
from contextlib import contextmanager
from pickle import UnpicklingError
from typing import Any

from pydantic import BaseModel
from vllm.exceptions import GracefulHTTPError, VLLMValidationError

from ray_epd.app.proxy.admission.early_refusal import current_stream
from ray_epd.app.proxy.admission.guard import INTERNAL_FIELDS, internal_field
from ray_epd.app.proxy.admission.request_budget import RefusedError, current_exchange

_MALFORMED = (ArithmeticError, AssertionError, AttributeError, EOFError, LookupError, RuntimeError, UnpicklingError)


@contextmanager
def refusing() -> Iterator[None]:
    """Turns a RefusedError into vLLM's GracefulHTTPError, so that the client gets its status and not a 500.

    For a streaming request, it also tells the `HeldStream`, which sends the refusal instead of "200 OK" if it still
    can.
    """
    try:
        yield
    except RefusedError as refusal:
        if stream := current_stream.get(None):
            stream.refuse(RefusedError(refusal.status, str(refusal)))  # a copy, whose traceback keeps nothing alive
        raise GracefulHTTPError(str(refusal), refusal.status) from None


def refuse_internal_options(llm: Any) -> None:
    """Refuses a request whose `vllm_xargs` set a field that is reserved for our plugins.

    The check wraps `add_request`, because vLLM reads some of these fields before it calls our engine client.
    """
    add_request = llm.add_request

    async def checked(request_id: str, prompt: Any, params: Any, *args: Any, **options: Any) -> Any:
        with refusing():
            for field in INTERNAL_FIELDS:
                if field in (params.extra_args or ()):
                    raise internal_field(field)
        return await add_request(request_id, prompt, params, *args, **options)

    llm.add_request = checked


def refuse_unprocessable_media(renderer: Any) -> None:
    """Patches the renderer to answer 400, not 500, if embeddings do not load or an item does not fit its prompt."""
    render, process = renderer.render_messages_async, renderer._process_multimodal_async

    async def render_or_refuse(messages: Any, *args: Any, **options: Any) -> Any:
        try:
            return await render([*map(_with_plain_parts, messages)], *args, **options)
        except _MALFORMED as error:
            if (exchange := current_exchange.get(None)) is None or b"_embeds" not in exchange.body:
                raise
            raise VLLMValidationError(
                f"Embeddings must be tensors from `torch.save`, whose shapes fit each other. {_brief(error)}"
            ) from error

    async def process_or_refuse(*args: Any, **options: Any) -> Any:
        try:
            return await process(*args, **options)
        except _MALFORMED as error:
            raise VLLMValidationError(
                "The media of the request is malformed or does not fit its prompt, as when `truncate_prompt_tokens` "
                f"cuts an item off. {_brief(error)}"
            ) from error

    renderer.render_messages_async, renderer._process_multimodal_async = render_or_refuse, process_or_refuse


def _brief(error: Exception) -> str:
    return f"{type(error).__name__}: {error!s:.200}"


def _with_plain_parts(message: Any) -> Any:
    """Turns the parts of a tool's output into dicts. `/v1/responses` may pass models, on which vLLM fails."""
    if not (isinstance(message, dict) and message.get("role") == "tool" and isinstance(message.get("content"), list)):
        return message
    parts = [part.model_dump(exclude_none=True) if isinstance(part, BaseModel) else part for part in message["content"]]
    return message | {"content": parts}
