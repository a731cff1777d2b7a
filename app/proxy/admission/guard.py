"""Refuses a request before vLLM sees it, if it exceeds `limits` or needs what a fleet cannot offer."""

import asyncio
import io
import os
from collections.abc import Awaitable
from http import HTTPStatus

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ray_epd.app.proxy.admission import json_body, upload
from ray_epd.app.proxy.admission.request_budget import Capacity, Exchange, RefusedError, too_large
from ray_epd.app.proxy.tenants.account import Account
from ray_epd.app.proxy.tenants.directory import TenantDirectory
from ray_epd.configs.schema import LimitsConfig
from ray_epd.connectors.messages.plugin_params import GANG_GAP, REPLAY

# Request fields with which we steer the engines, and which a client therefore may not set.
INTERNAL_FIELDS = ("kv_transfer_params", "ec_transfer_params", REPLAY, GANG_GAP)
# Routes of vLLM's that make no sense for a fleet, each with the hint that its refusal gives.
REFUSED_ROUTES = {
    "/scale_elastic_ep": "set `replicas` in the config",
    "/is_scaling_elastic_ep": "see /epd/status",
    "/health_generate": "use /health",
    "/kv_event_sources": "each worker has a cache of its own",
    "/v1/realtime": "streamed input cannot be split",
}
TENANT = "epd.tenant"  # in a request's scope: its tenant's name, or a digest of an API key that has none
IS_NAMED = "epd.is_named"  # in a request's scope: its key is one of `tenants`
TRACE = "ray_epd.trace"  # in a request's scope: its Trace, which `outcomes.py` puts there
_LORA_ROUTES = ("/v1/load_lora_adapter", "/v1/unload_lora_adapter")
_LORA_SWITCH = "VLLM_ALLOW_RUNTIME_LORA_UPDATING"
_COPIES_OF_A_BODY = 3  # as received, as parsed, and its base64 decoded
_FORM_PIECE_BYTES = 64 << 10  # forms are parsed on the event loop, as they arrive


def error_response(status: HTTPStatus, message: str) -> JSONResponse:
    """Returns an error in the shape of vLLM's own."""
    error = {"message": message, "type": status.phrase, "param": None, "code": status.value}
    headers = {"Connection": "close"} if status == HTTPStatus.REQUEST_TIMEOUT else None
    return JSONResponse({"error": error}, status, headers)


def internal_field(name: str) -> RefusedError:
    return RefusedError(HTTPStatus.BAD_REQUEST, f"`{name}` is not supported: ray-epd drives the engines itself.")


def route_path(scope: Scope) -> str:
    """Returns the path that Starlette matches routes against. The route prefix is removed only as whole segments."""
    path: str = scope["path"]
    below = path.removeprefix(scope.get("root_path") or "")
    return below if below[:1] in ("", "/") else path


class Guard:
    """ASGI middleware that reads and checks the body of each POST, and runs the request within an `Exchange`."""

    def __init__(
        self, app: ASGIApp, limits: LimitsConfig, api_keys: int = 1, tenants: TenantDirectory | None = None
    ) -> None:
        self._app, self._tenants = app, tenants
        self._capacity = Capacity(limits, api_keys, () if tenants is None else tenants)

    @property
    def limits(self) -> LimitsConfig:
        return self._capacity.limits

    @limits.setter
    def limits(self, limits: LimitsConfig) -> None:
        self._capacity.limits = limits

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        tenants, account = self._tenants, None
        if tenants and scope.get(IS_NAMED) and scope.get("method") == "POST":
            account = tenants.open(scope[TENANT], scope[TRACE])

        def send_with_limits(message: Message) -> Awaitable[None]:
            if status := message.get("status"):
                message["headers"] = [*message.get("headers", ()), *(account.headers() if account else ())]
                if status == HTTPStatus.TOO_MANY_REQUESTS:
                    message["headers"].append((b"retry-after", b"%d" % (account.retry_after() if account else 1)))
            return send(message)

        try:
            await self._admit(scope, receive, send_with_limits, account)
        except RefusedError as refusal:
            if trace := scope.get(TRACE):
                trace.refuse(refusal.reason)
            await error_response(refusal.status, str(refusal))(scope, receive, send_with_limits)
        except ClientDisconnect:
            return
        finally:
            if tenants and account:
                tenants.close(account)

    async def _admit(self, scope: Scope, receive: Receive, send: Send, account: Account | None) -> None:
        if hint := REFUSED_ROUTES.get(route_path(scope)):
            raise RefusedError(HTTPStatus.NOT_IMPLEMENTED, f"{route_path(scope)} is not supported by ray-epd: {hint}.")
        if route_path(scope) in _LORA_ROUTES and os.environ.get(_LORA_SWITCH, "").strip().lower() not in ("1", "true"):
            hint = f"list adapters in `api.lora_modules`, or give the application {_LORA_SWITCH}=1"
            raise RefusedError(HTTPStatus.NOT_IMPLEMENTED, f"{route_path(scope)} is turned off: {hint}.")
        if scope.get("method") != "POST":
            return await self._app(scope, receive, send)
        with Exchange(self._capacity, scope.get(TRACE), scope.get(TENANT, ""), account) as exchange:
            await exchange.require_quota()  # again when its tokens are known, but a flood should cost no parsing
            with exchange.uploading():
                exchange.body = await _read(Request(scope, receive), exchange)
            await exchange.request_turn()
            if _is_form(scope, exchange.body):
                return await self._app(scope, _replay(exchange.body, _FORM_PIECE_BYTES, receive), send)
            return await self._serve_json_or_start_over(scope, exchange, receive, send)

    async def _serve_json_or_start_over(self, scope: Scope, exchange: Exchange, receive: Receive, send: Send) -> None:
        """Runs the request a second time if a worker could not use one of its media files.

        The proxy then decodes the media itself. That may change the prompt's length, so vLLM must begin anew.
        """

        def send_unless_void(message: Message) -> Awaitable[None]:
            exchange.may_start_over = False
            return asyncio.sleep(0) if exchange.void_because else send(message)

        exchange.may_start_over = True
        try:
            await self._serve_json(scope, exchange, receive, send_unless_void)
        except Exception:
            if not exchange.void_because:
                raise
        if exchange.void_because:
            await exchange.start_over(_COPIES_OF_A_BODY * len(exchange.body))
            await self._serve_json(scope, exchange, receive, send)

    async def _serve_json(self, scope: Scope, exchange: Exchange, receive: Receive, send: Send) -> None:
        scope[json_body.SCOPE_KEY] = parsed = await json_body.parse(exchange)
        # This checks the top-level fields. `RelayedLLM` checks for the same names in `vllm_xargs`.
        for name in INTERNAL_FIELDS:
            if isinstance(parsed.value, dict) and parsed.value.get(name) is not None:
                raise internal_field(name)
        priority = parsed.value.get("priority") if isinstance(parsed.value, dict) else None
        if isinstance(priority, int) and priority > 0:
            exchange.leave_room()
        piece = _FORM_PIECE_BYTES if parsed.error else len(exchange.body)  # what is not JSON may be parsed as a form
        await self._app(scope, _replay(exchange.body, piece, receive), send)


async def _read(request: Request, exchange: Exchange) -> bytes:
    """Returns the whole body, reserving memory for each chunk as it arrives. Raises RefusedError at a limit."""
    limit, declared = exchange.limits.body_size, request.headers.get("content-length", "")
    if declared.isdecimal() and int(declared) > limit:
        raise too_large("The body", "body_size", limit)
    body = io.BytesIO()
    async for chunk in upload.chunks(request, exchange.limits.upload_timeout_s):
        if body.tell() + len(chunk) > limit:
            raise too_large("The body", "body_size", limit)
        exchange.reserve(_COPIES_OF_A_BODY * len(chunk))
        body.write(chunk)
    return body.getvalue()


def _is_form(scope: Scope, body: bytes) -> bool:
    """Whether the body is a multipart form.

    The content type is not enough to tell, since some routes parse the body as JSON whatever its content type says.
    """
    return Headers(scope=scope).get("content-type", "").startswith("multipart/") and body[:64].lstrip()[:2] == b"--"


def _replay(body: bytes, piece: int, receive: Receive) -> Receive:
    """Returns an ASGI `receive` that delivers the body again, in pieces of `piece` bytes.

    The event loop gets a turn between pieces. Later calls go to the real `receive`, which reports a disconnect.
    """
    starts = iter(range(0, len(body) or 1, piece))

    async def replay() -> Message:
        if (start := next(starts, None)) is None:
            return await receive()
        if start:
            await asyncio.sleep(0)
        return {"type": "http.request", "body": body[start : start + piece], "more_body": start + piece < len(body)}

    return replay
