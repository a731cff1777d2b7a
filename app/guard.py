"""Refuses, before vLLM sees it, what a fleet cannot honour."""

import json
from http import HTTPStatus

from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

INTERNAL_FIELDS = ("kv_transfer_params", "ec_transfer_params")
_REFUSED_ROUTES = {
    "/scale_elastic_ep": "set `replicas` in the config",
    "/is_scaling_elastic_ep": "see /epd/status",
    "/health_generate": "use /health",
    "/kv_event_sources": "each worker has a cache of its own",
    "/v1/load_lora_adapter": "list adapters in `api.lora_modules`",
    "/v1/unload_lora_adapter": "list adapters in `api.lora_modules`",
    "/v1/realtime": "streamed input cannot be split",
}


def error_response(status: HTTPStatus, message: str) -> JSONResponse:
    """In the shape of vLLM's own errors."""
    error = {"message": message, "type": status.phrase, "param": None, "code": status.value}
    return JSONResponse({"error": error}, status)


def internal_field_message(field: str) -> str:
    return f"`{field}` is not supported: ray-epd moves KV and embeddings itself."


class Guard:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        if hint := _REFUSED_ROUTES.get(path):
            refusal = error_response(HTTPStatus.NOT_IMPLEMENTED, f"{path} is not supported by ray-epd: {hint}.")
            return await refusal(scope, receive, send)
        if scope.get("method") != "POST":
            return await self._app(scope, receive, send)
        body = await Request(scope, receive).body()
        if field := _internal_field(body):
            return await error_response(HTTPStatus.BAD_REQUEST, internal_field_message(field))(scope, receive, send)
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        return await self._app(scope, replay, send)


def _internal_field(body: bytes) -> str | None:
    """Finds the plain spellings early enough for a status code. The relay refuses any other."""
    if b"_transfer_params" not in body:
        return None
    try:
        fields = json.loads(body)
    except ValueError:
        return None
    return next((name for name in INTERNAL_FIELDS if isinstance(fields, dict) and fields.get(name) is not None), None)
