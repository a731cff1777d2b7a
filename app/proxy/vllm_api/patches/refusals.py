"""Makes vLLM's API layer answer a client's mistake with a 4xx status, where it would answer 500."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pickle import UnpicklingError
from typing import Any

from vllm.exceptions import GracefulHTTPError, VLLMValidationError

from ray_epd.app.proxy.admission.early_refusal import current_stream
from ray_epd.app.proxy.admission.request_budget import RefusedError, current_exchange
from ray_epd.connectors.upstream.patches import api as patches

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


def refuse_broken_embeddings(renderer: Any) -> None:
    """Turns the errors of loading a chat's embeddings into validation errors."""

    def or_refuse(render: Callable[..., Any]) -> Callable[..., Any]:
        async def render_or_refuse(messages: Any, params: Any) -> Any:
            try:
                return await render(messages, params)
            except _MALFORMED as error:
                if (exchange := current_exchange.get(None)) is None or b"_embeds" not in exchange.body:
                    raise
                raise VLLMValidationError(
                    "Embeddings must be tensors from `torch.save`, whose shapes fit each other. "
                    f"{type(error).__name__}: {error!s:.200}"
                ) from error

        return render_or_refuse

    patches.RENDER_MESSAGES.wrap(renderer, or_refuse)
