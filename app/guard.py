"""Refuses, before vLLM sees it, what is not allowed, too large, too much, or beyond a fleet."""

import asyncio
import hmac
import json
import re
from collections.abc import Sequence
from http import HTTPStatus

import numpy as np
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ray_epd.app import page
from ray_epd.app.exchange import Capacity, Exchange, RefusedError, too_large
from ray_epd.configs.schema import LimitsConfig
from ray_epd.connectors.plugin_params import REPLAY

INTERNAL_FIELDS = ("kv_transfer_params", "ec_transfer_params", REPLAY)
_REFUSED_ROUTES = {
    "/scale_elastic_ep": "set `replicas` in the config",
    "/is_scaling_elastic_ep": "see /epd/status",
    "/health_generate": "use /health",
    "/kv_event_sources": "each worker has a cache of its own",
    "/v1/load_lora_adapter": "list adapters in `api.lora_modules`",
    "/v1/unload_lora_adapter": "list adapters in `api.lora_modules`",
    "/v1/realtime": "streamed input cannot be split",
}
_COPIES_OF_A_BODY = 3  # as received, as parsed, and its base64 decoded
_BYTES_PER_JSON_VALUE = 64
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{}"'))
_INLINE_BODY = 1 << 20  # larger ones are inspected off the event loop


def error_response(status: HTTPStatus, message: str) -> JSONResponse:
    """In the shape of vLLM's own errors."""
    return JSONResponse(
        {"error": {"message": message, "type": status.phrase, "param": None, "code": status.value}}, status
    )


def internal_field(name: str) -> RefusedError:
    return RefusedError(HTTPStatus.BAD_REQUEST, f"`{name}` is not supported: ray-epd drives the engines itself.")


def _path(scope: Scope) -> str:
    return str(scope["path"].removeprefix(scope.get("root_path", "")))


def _is_preflight(scope: Scope) -> bool:
    """Browsers send these without a key. vLLM's CORS middleware answers them before any route sees them."""
    return scope.get("method") == "OPTIONS" and {"origin", "access-control-request-method"} <= set(Headers(scope=scope))


class KeyGuard:
    """vLLM's own guard covers a few prefixes, and /invocations generates without it."""

    def __init__(self, app: ASGIApp, keys: Sequence[str]) -> None:
        self._app, self._keys = app, [key.encode() for key in keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._keys and scope["type"] != "lifespan" and _path(scope) != "/health" and not _is_preflight(scope):
            scheme, _, key = Headers(scope=scope).get("Authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not any(hmac.compare_digest(key.encode(), ours) for ours in self._keys):
                refusal = JSONResponse({"error": "Unauthorized"}, HTTPStatus.UNAUTHORIZED)
                asks_for_key = _path(scope) == "/epd/" and page.response(HTTPStatus.UNAUTHORIZED)  # it holds no data
                return await (asks_for_key or refusal)(scope, receive, send)
        return await self._app(scope, receive, send)


class Guard:
    def __init__(self, app: ASGIApp, limits: LimitsConfig) -> None:
        self._app, self._capacity = app, Capacity(limits)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_retry_after(message: Message) -> None:
            if message.get("status") == HTTPStatus.TOO_MANY_REQUESTS:
                message["headers"] = [*message["headers"], (b"retry-after", b"1")]
            await send(message)

        try:
            await self._admit(scope, receive, send_with_retry_after)
        except RefusedError as refusal:
            await error_response(refusal.status, str(refusal))(scope, receive, send_with_retry_after)
        except ClientDisconnect:
            return

    async def _admit(self, scope: Scope, receive: Receive, send: Send) -> None:
        if hint := _REFUSED_ROUTES.get(_path(scope)):
            raise RefusedError(HTTPStatus.NOT_IMPLEMENTED, f"{_path(scope)} is not supported by ray-epd: {hint}.")
        if scope.get("method") != "POST":
            return await self._app(scope, receive, send)
        with Exchange(self._capacity) as exchange:
            exchange.body = await _read(Request(scope, receive), exchange)
            await exchange.request_turn()
            unread: list[Message] = [{"type": "http.request", "body": exchange.body}]

            async def replay() -> Message:
                return unread.pop() if unread else await receive()

            return await self._app(scope, replay, send)


async def _read(request: Request, exchange: Exchange) -> bytes:
    limit, declared = exchange.limits.body_size, request.headers.get("content-length", "")
    if declared.isdigit() and int(declared) > limit:
        raise too_large("The body", "body_size", limit)
    chunks, size = [], 0
    async for chunk in request.stream():
        if (size := size + len(chunk)) > limit:
            raise too_large("The body", "body_size", limit)
        exchange.reserve(_COPIES_OF_A_BODY * len(chunk))
        chunks.append(chunk)
    body = b"".join(chunks)
    if request.headers.get("content-type", "").startswith("multipart/"):
        return body
    if size > _INLINE_BODY:
        await asyncio.to_thread(_inspect_json, body, exchange)
    else:
        _inspect_json(body, exchange)
    return body


def _inspect_json(body: bytes, exchange: Exchange) -> None:
    """Without parsing it, since that is what would take the memory."""
    if not json.detect_encoding(body).startswith("utf-8"):
        raise RefusedError(HTTPStatus.BAD_REQUEST, "The body must be JSON in UTF-8.")
    opened, limit = body.count(b"[") + body.count(b"{"), exchange.limits.json_depth
    exchange.reserve(_BYTES_PER_JSON_VALUE * (opened + sum(map(body.count, (b",", b'"', b"\\", b"]", b"}")))))
    if opened > limit:
        marks = re.sub(rb"\\.", b"", body).translate(None, _NOT_STRUCTURE)
        brackets = np.frombuffer(b"".join(marks.split(b'"')[::2]), np.uint8)
        if np.where(np.isin(brackets, list(b"[{")), 1, -1).cumsum().max(initial=0) > limit:
            raise too_large("The nesting of the JSON", "json_depth", limit)
    if b"_transfer_params" in body:  # early enough for a status code; the relay refuses any other spelling
        try:
            fields = json.loads(body)
        except ValueError:
            return
        for name in INTERNAL_FIELDS:
            if isinstance(fields, dict) and fields.get(name) is not None:
                raise internal_field(name)
