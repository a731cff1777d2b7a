"""Refuses a request that lacks the API key, or that asks for more than the read-only key allows."""

import hmac
from collections.abc import Sequence
from http import HTTPStatus

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from ray_epd.app.admission.guard import TENANT, error_response, route_path
from ray_epd.app.http.cors import is_preflight
from ray_epd.app.observe import page
from ray_epd.configs import digests

_PAGE = ("/epd", "/epd/")
_READABLE = ("/metrics", "/epd/status", *_PAGE)
_READ_ONLY = "This key is read-only: it opens only /metrics, /epd/status and the page. Use the API key (VLLM_API_KEY)."


class KeyGuard:
    """Requires one of `keys`, if there are any, for everything but /health and CORS preflights, which carry no key.

    It takes the place of vLLM's own guard, which covers only a few path prefixes, while /invocations generates outside
    them. `read_key` is enough to watch the fleet.
    """

    def __init__(self, app: ASGIApp, keys: Sequence[str], read_key: str | None = None) -> None:
        self._app, self._keys, self._read_keys = app, keys, [read_key] if read_key else []

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._answerer(scope)(scope, receive, send)

    def _answerer(self, scope: Scope) -> ASGIApp:
        if not self._needs_key(scope):
            return self._app
        if key := _carries(scope, self._keys):
            scope[TENANT] = digests.digest(key)
            return self._app
        if _carries(scope, self._read_keys):
            reads = scope.get("method") in ("GET", "HEAD") and route_path(scope) in _READABLE
            return self._app if reads else error_response(HTTPStatus.FORBIDDEN, _READ_ONLY)
        if route_path(scope) in _PAGE:  # the page holds no data, and asks its user for the key
            return page.response(HTTPStatus.UNAUTHORIZED)
        return JSONResponse({"error": "Unauthorized"}, HTTPStatus.UNAUTHORIZED)

    def _needs_key(self, scope: Scope) -> bool:
        if not self._keys or scope["type"] == "lifespan":
            return False
        return route_path(scope) != "/health" and not is_preflight(scope)


def _carries(scope: Scope, keys: Sequence[str]) -> str | None:
    """The one of these keys that the request carries, if any."""
    scheme, _, given = Headers(scope=scope).get("Authorization", "").partition(" ")
    # Starlette reads a header as Latin-1. Clients send a key that is not ASCII either so, or as UTF-8.
    readings = (given.encode(), given.encode("latin-1"))
    matches = [key for reading in readings for key in keys if hmac.compare_digest(reading, key.encode())]
    return matches[0] if matches and scheme.lower() == "bearer" else None
