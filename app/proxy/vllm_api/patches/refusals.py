"""Makes vLLM's API layer answer a client's mistake with a 4xx status, where it would answer 500."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from openai.types.responses import ResponseOutputMessage, ResponseOutputText
from pydantic import BaseModel
from vllm.entrypoints.openai.responses import utils as responses_utils
from vllm.exceptions import GracefulHTTPError, VLLMValidationError

from ray_epd.app.proxy.admission.early_refusal import current_stream
from ray_epd.app.proxy.admission.request_budget import RefusedError, current_exchange
from ray_epd.app.proxy.media.processing import MALFORMED
from ray_epd.connectors.upstream.patches import api as patches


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


def check_messages(renderer: Any) -> None:
    """Gives vLLM a chat's messages in a form that it can render, and refuses embeddings that do not load."""

    def or_refuse(render: Callable[..., Any]) -> Callable[..., Any]:
        async def render_or_refuse(messages: Any, params: Any) -> Any:
            try:
                return await render([*map(_with_plain_parts, messages)], params)
            except MALFORMED as error:
                if (exchange := current_exchange.get(None)) is None or b"_embeds" not in exchange.body:
                    raise
                raise VLLMValidationError(
                    "Embeddings must be tensors from `torch.save`, whose shapes fit each other. "
                    f"{type(error).__name__}: {error!s:.200}"
                ) from error

        return render_or_refuse

    patches.RENDER_MESSAGES.wrap(renderer, or_refuse)


@cache
def read_whole_answers() -> None:
    """Joins the parts of each earlier answer that a client sends to `/v1/responses`."""

    def joining(read: Callable[..., Any]) -> Callable[..., Any]:
        def join_and_read(item: Any, *args: Any, **options: Any) -> Any:
            if isinstance(item, ResponseOutputMessage):
                text = "".join(part.refusal if part.type == "refusal" else part.text for part in item.content)
                whole = ResponseOutputText(type="output_text", text=text, annotations=[])
                item = item.model_copy(update={"content": [whole]})
            return read(item, *args, **options)

        return join_and_read

    patches.RESPONSE_ITEM_READER.wrap(responses_utils, joining)


def _with_plain_parts(message: Any) -> Any:
    """Turns the parts of a tool's output into dicts. `/v1/responses` may pass models, on which vLLM fails."""
    if not (isinstance(message, dict) and message.get("role") == "tool" and isinstance(message.get("content"), list)):
        return message
    parts = [part.model_dump(exclude_none=True) if isinstance(part, BaseModel) else part for part in message["content"]]
    return message | {"content": parts}
