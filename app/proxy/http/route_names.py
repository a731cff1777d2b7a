"""Declares our routes to Ray Serve, which labels each request with its route in the access log and in metrics."""

from collections.abc import Sequence

from starlette.routing import BaseRoute, Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

# vLLM's routes. They are listed here because Serve reads the routes once, before vLLM is imported. Serve labels any
# other path with the route prefix, so clients cannot create new labels.
OF_VLLM = (
    "/abort_requests",
    "/cohere/v2/chat",
    "/cohere/v2/chat/render",
    "/detokenize",
    "/generative_scoring",
    "/inference/v1/abort_requests",
    "/inference/v1/generate",
    "/inference/v1/render_fingerprint",
    "/invocations",
    "/load",
    "/openapi.json",
    "/ping",
    "/tokenize",
    "/tokenizer_info",
    "/v1/audio/transcriptions",
    "/v1/audio/translations",
    "/v1/chat/completions",
    "/v1/chat/completions/batch",
    "/v1/chat/completions/derender",
    "/v1/chat/completions/render",
    "/v1/completions",
    "/v1/completions/derender",
    "/v1/completions/render",
    "/v1/decisions",
    "/v1/load_lora_adapter",
    "/v1/messages",
    "/v1/messages/count_tokens",
    "/v1/messages/render",
    "/v1/models",
    "/v1/responses",
    "/v1/responses/render",
    "/v1/responses/{response_id}",
    "/v1/responses/{response_id}/cancel",
    "/v1/systemone",
    "/v1/unload_lora_adapter",
    "/version",
)


class NamedRoutes:
    """Wraps `app` with the `routes` and `router` attributes from which Serve takes its labels.

    No request is routed through them.
    """

    def __init__(self, app: ASGIApp, ours: Sequence[BaseRoute]) -> None:
        self._app = app
        self.router = Router([*ours, *(Route(path, self) for path in OF_VLLM)])
        self.routes = self.router.routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app(scope, receive, send)
