"""Finds out who sends a request, and refuses one that lacks a key or asks for more than its sender may do.

The *operator* is whoever has the admin key or, if the application has none, gives the proof of `local_proof.py`. With
at most one API key and no admin key there is nobody to keep apart, so every client may do all but apply a config.
"""

import hmac
from collections.abc import Sequence
from dataclasses import dataclass
from http import HTTPStatus

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from ray_epd.app.proxy.admission.guard import TENANT, error_response, route_path
from ray_epd.app.proxy.http import local_proof
from ray_epd.app.proxy.http.cors import is_preflight
from ray_epd.app.proxy.observe import page
from ray_epd.configs import digests

_RIGHTS = "epd.rights"  # in a request's scope
_PAGE = ("/epd", "/epd/")
_READABLE = ("/metrics", "/epd/status", *_PAGE)
_READ_ONLY = "This key is read-only: it opens only /metrics, /epd/status and the page. Use the API key (VLLM_API_KEY)."
# How the paths begin of the routes that change the service for all clients, or tell of other clients' requests.
_FOR_THE_OPERATOR = (
    "/epd/scale",
    "/epd/verify",
    "/epd/logs",
    "/epd/traffic",
    "/v1/load_lora_adapter",
    "/v1/unload_lora_adapter",
    "/adapters",  # SageMaker's routes for the same two
    "/abort_requests",  # these two end any request whose id is known
    "/inference/v1/abort_requests",
    "/start_profile",
    "/stop_profile",
    "/fault_tolerance",
)


@dataclass(frozen=True)
class Rights:
    may_operate: bool = False  # may use the operator's routes, and read every key's traces
    is_operator: bool = False  # has proved it, as /epd/apply always demands
    how_to_prove: str = ""  # for the message of a refusal


def rights(scope: Scope) -> Rights:
    """What the sender of a request may do. One that has not passed `KeyGuard` or `trusting` may do nothing."""
    found: Rights = scope.get(_RIGHTS, Rights())
    return found


def trusting(app: ASGIApp) -> ASGIApp:
    """For calls through a Serve handle. Whoever has one is inside the cluster, and can run any code there."""

    async def as_operator(scope: Scope, receive: Receive, send: Send) -> None:
        scope[_RIGHTS] = Rights(may_operate=True, is_operator=True)
        await app(scope, receive, send)

    return as_operator


def only_the_operator(scope: Scope, what: str) -> JSONResponse:
    """Returns the 403 for a client that asks for `what`."""
    return error_response(HTTPStatus.FORBIDDEN, f"Only the operator may {what}. {rights(scope).how_to_prove}")


class KeyGuard:
    """Requires one of `keys`, if there are any, for everything but /health and CORS preflights, which carry no key.

    It takes the place of vLLM's own guard, which covers only a few path prefixes, while /invocations generates outside
    them. `read_key` is enough to watch the fleet, and `admin_key` opens everything. `in_front` is where HAProxy
    listens, if that passes requests on to us.
    """

    def __init__(
        self,
        app: ASGIApp,
        keys: Sequence[str],
        read_key: str | None = None,
        admin_key: str | None = None,
        in_front: Sequence[local_proof.Endpoint] = (),
    ) -> None:
        self._app, self._keys, self._in_front = app, keys, in_front
        self._read_keys, self._admin_keys = [read_key] if read_key else [], [admin_key] if admin_key else []
        self._clients_may_operate = len(set(keys)) <= 1 and not admin_key
        self._how_to_prove = (
            "The admin key is missing or wrong: set EPD_ADMIN_KEY, or send it in X-Admin-Key."
            if admin_key
            else "Give the application and the caller the same EPD_ADMIN_KEY, or run `epd` on the proxy's machine, as "
            "the proxy's user, with the address on which Ray Serve listens."
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._answerer(scope)(scope, receive, send)

    def _answerer(self, scope: Scope) -> ASGIApp:
        if scope["type"] == "lifespan" or (path := route_path(scope)) == "/health" or is_preflight(scope):
            return self._app
        headers = Headers(scope=scope)
        scheme, _, bearer = headers.get("Authorization", "").partition(" ")
        bearer = bearer if scheme.lower() == "bearer" else ""
        admin_key = _among(bearer, self._admin_keys) or _among(headers.get("X-Admin-Key", ""), self._admin_keys)
        if self._keys:
            if not (key := _among(bearer, self._keys) or admin_key):
                return self._without_an_api_key(scope, bearer)
            scope[TENANT] = digests.digest(key)
        is_operator = bool(admin_key) if self._admin_keys else self._is_local(scope, headers)
        scope[_RIGHTS] = Rights(is_operator or self._clients_may_operate, is_operator, self._how_to_prove)
        if path.startswith(_FOR_THE_OPERATOR) and not rights(scope).may_operate:
            return only_the_operator(scope, "use this route")
        return self._app

    def _without_an_api_key(self, scope: Scope, bearer: str) -> ASGIApp:
        if _among(bearer, self._read_keys):
            reads = scope.get("method") in ("GET", "HEAD") and route_path(scope) in _READABLE
            return self._app if reads else error_response(HTTPStatus.FORBIDDEN, _READ_ONLY)
        if route_path(scope) in _PAGE:  # the page holds no data, and asks its user for the key
            return page.response(HTTPStatus.UNAUTHORIZED)
        return JSONResponse({"error": "Unauthorized"}, HTTPStatus.UNAUTHORIZED)

    def _is_local(self, scope: Scope, headers: Headers) -> bool:
        proof, server = headers.get(local_proof.HEADER), scope.get("server")
        return bool(proof and server and local_proof.holds(proof, [*self._in_front, server]))


def _among(given: str, keys: Sequence[str]) -> str | None:
    """The one of these keys that a header's value is, if any."""
    # Starlette reads a header as Latin-1. Clients send a key that is not ASCII either so, or as UTF-8.
    readings = (given.encode(), given.encode("latin-1"))
    matches = [key for reading in readings for key in keys if hmac.compare_digest(reading, key.encode())]
    return matches[0] if matches else None
