"""Authenticates a request, and refuses it if it has no valid key or its sender may not use the route.

The *operator* is whoever has the admin key. If the application has no admin key, the operator is whoever proves to be
on the proxy's machine, as the proxy's user or root; see `local_proof.py`. With no `tenants`, at most one API key and
no admin key, there is nobody to isolate, so every client may do everything except apply a config.
"""

import hmac
from collections.abc import Sequence
from dataclasses import dataclass
from http import HTTPStatus

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from ray_epd.app.proxy.admission.guard import IS_NAMED, TENANT, error_response, route_path
from ray_epd.app.proxy.http import local_proof
from ray_epd.app.proxy.http.cors import is_preflight
from ray_epd.app.proxy.observe import page
from ray_epd.app.proxy.tenants.directory import TenantDirectory
from ray_epd.configs import digests

_RIGHTS = "epd.rights"  # the key of a request's `Rights` in its ASGI scope
_PAGE = ("/epd", "/epd/")
_READABLE = ("/metrics", "/epd/status", *_PAGE)
_READ_ONLY = "This key is read-only: it opens only /metrics, /epd/status and the page. Use the API key (VLLM_API_KEY)."
# Path prefixes of the routes that change the service for all clients, or reveal other clients' requests.
_FOR_THE_OPERATOR = (
    "/epd/scale",
    "/epd/verify",
    "/epd/logs",
    "/epd/traffic",
    "/v1/load_lora_adapter",
    "/v1/unload_lora_adapter",
    "/adapters",  # SageMaker's routes for loading and unloading LoRAs
    "/abort_requests",  # this route and the next can end any request whose id is known
    "/inference/v1/abort_requests",
    "/start_profile",
    "/stop_profile",
    "/fault_tolerance",  # from vLLM 0.35 on, these routes are under /v1
    "/v1/fault_tolerance",
)


@dataclass(frozen=True)
class Rights:
    may_operate: bool = False  # may use the operator's routes, and read every key's traces
    is_operator: bool = False  # has shown the admin key or a local proof, which /epd/apply and /epd/rollback require
    how_to_prove: str = ""  # how to authenticate as the operator, for the message of a 403


def rights(scope: Scope) -> Rights:
    """Returns what the request's sender may do: nothing, unless the request has passed `KeyGuard` or `trusting`."""
    found: Rights = scope.get(_RIGHTS, Rights())
    return found


def only_tenant(scope: Scope) -> str | None:
    """The one tenant whose usage the sender may see, or None if it may see everyone's."""
    return scope[TENANT] if scope.get(IS_NAMED) and not rights(scope).may_operate else None


def trusting(app: ASGIApp) -> ASGIApp:
    """Wraps `app` so that every request has the operator's rights.

    This is for calls through a Serve handle: whoever has one is inside the cluster, and can already run any code there.
    """

    async def as_operator(scope: Scope, receive: Receive, send: Send) -> None:
        scope[_RIGHTS] = Rights(may_operate=True, is_operator=True)
        await app(scope, receive, send)

    return as_operator


def only_the_operator(scope: Scope, what: str) -> JSONResponse:
    """Returns a 403 response which says that only the operator may do `what`."""
    return error_response(HTTPStatus.FORBIDDEN, f"Only the operator may {what}. {rights(scope).how_to_prove}")


class KeyGuard:
    """ASGI middleware that requires one of the API `keys` or a tenant's key, if there are any.

    Only /health and CORS preflights need none.
    It replaces vLLM's own authentication, which covers only a few path prefixes and so leaves /invocations open.
    `read_key` opens only the metrics and the status, and `admin_key` opens everything. `in_front` lists HAProxy's
    addresses, if HAProxy forwards requests to this proxy.
    """

    def __init__(
        self,
        app: ASGIApp,
        keys: Sequence[str],
        read_key: str | None = None,
        admin_key: str | None = None,
        in_front: Sequence[local_proof.Endpoint] = (),
        tenants: TenantDirectory | None = None,
    ) -> None:
        self._app, self._keys, self._in_front, self._tenants = app, keys, in_front, tenants
        self._read_keys, self._admin_keys = [read_key] if read_key else [], [admin_key] if admin_key else []
        self._clients_may_operate = len(set(keys)) <= 1 and not admin_key and not tenants
        self._how_to_prove = (
            "The admin key is missing or wrong: set EPD_ADMIN_KEY, or send it in X-Admin-Key."
            if admin_key
            else "Give the application and the caller the same EPD_ADMIN_KEY, or run `epd` on the proxy's machine, as "
            "the proxy's user, with the address on which Ray Serve listens."
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app_for(scope)(scope, receive, send)

    def _app_for(self, scope: Scope) -> ASGIApp:
        if scope["type"] == "lifespan" or (path := route_path(scope)) == "/health" or is_preflight(scope):
            return self._app
        headers = Headers(scope=scope)
        scheme, _, bearer = headers.get("Authorization", "").partition(" ")
        bearer = bearer if scheme.lower() == "bearer" else ""
        admin_key = _matching_key(bearer, self._admin_keys) or _matching_key(
            headers.get("X-Admin-Key", ""), self._admin_keys
        )
        is_operator = bool(admin_key) if self._admin_keys else self._is_local(scope, headers)
        if self._tenants and (name := next(filter(None, map(self._tenants.owner, _readings(bearer))), None)):
            scope[TENANT], scope[IS_NAMED] = name, True
        elif self._keys or self._tenants:
            if key := _matching_key(bearer, self._keys) or admin_key:
                scope[TENANT] = digests.digest(key)
            # All keys may be the tenants', and the operator must be able to manage those without holding one.
            elif not (self._tenants and is_operator and path.startswith("/epd/")):
                return self._without_an_api_key(scope, bearer)
        scope[_RIGHTS] = Rights(is_operator or self._clients_may_operate, is_operator, self._how_to_prove)
        if path.startswith(_FOR_THE_OPERATOR) and not rights(scope).may_operate:
            return only_the_operator(scope, "use this route")
        return self._app

    def _without_an_api_key(self, scope: Scope, bearer: str) -> ASGIApp:
        if _matching_key(bearer, self._read_keys):
            reads = scope.get("method") in ("GET", "HEAD") and route_path(scope) in _READABLE
            return self._app if reads else error_response(HTTPStatus.FORBIDDEN, _READ_ONLY)
        if route_path(scope) in _PAGE:  # the status page holds no data itself, and asks its user for the key
            return page.response(HTTPStatus.UNAUTHORIZED)
        return JSONResponse({"error": "Unauthorized"}, HTTPStatus.UNAUTHORIZED)

    def _is_local(self, scope: Scope, headers: Headers) -> bool:
        proof, server = headers.get(local_proof.HEADER), scope.get("server")
        return bool(proof and server and local_proof.holds(proof, [*self._in_front, server]))


def _readings(given: str) -> tuple[bytes, bytes]:
    """Starlette reads a header as Latin-1. Clients may send a non-ASCII key in either Latin-1 or UTF-8."""
    return given.encode(), given.encode("latin-1")


def _matching_key(given: str, keys: Sequence[str]) -> str | None:
    """Returns the key that equals the header value `given`, or None."""
    matches = [key for reading in _readings(given) for key in keys if hmac.compare_digest(reading, key.encode())]
    return matches[0] if matches else None
