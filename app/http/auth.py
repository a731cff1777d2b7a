"""Refuses a request that lacks the API key."""

import hmac
from collections.abc import Sequence
from contextlib import suppress
from http import HTTPStatus

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from ray_epd.app.admission.guard import route_path
from ray_epd.app.http.cors import is_preflight
from ray_epd.app.observe import page


class KeyGuard:
    """Requires one of `keys`, if there are any, for everything but /health and CORS preflights, which carry no key.

    vLLM's own guard, which stands behind this one, is not enough: it covers only a few path prefixes, and /invocations
    generates outside them.
    """

    def __init__(self, app: ASGIApp, keys: Sequence[str]) -> None:
        self._app, self._keys = app, [key.encode() for key in keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not self._needs_key(scope):
            await self._app(scope, receive, send)
        elif (key := self._key_of(scope)) is not None:
            with suppress(UnicodeEncodeError):  # vLLM's guard knows a key only in Latin-1
                MutableHeaders(scope=scope)["Authorization"] = f"Bearer {key.decode()}"
            await self._app(scope, receive, send)
        elif route_path(scope) == "/epd/":  # the page holds no data, and asks its user for the key
            await page.response(HTTPStatus.UNAUTHORIZED)(scope, receive, send)
        else:
            await JSONResponse({"error": "Unauthorized"}, HTTPStatus.UNAUTHORIZED)(scope, receive, send)

    def _needs_key(self, scope: Scope) -> bool:
        if not self._keys or scope["type"] == "lifespan":
            return False
        return route_path(scope) != "/health" and not is_preflight(scope)

    def _key_of(self, scope: Scope) -> bytes | None:
        """The one of our keys that the request carries, if any."""
        scheme, _, key = Headers(scope=scope).get("Authorization", "").partition(" ")
        # Starlette reads a header as Latin-1. Clients send a key that is not ASCII either so, or as UTF-8.
        readings = (key.encode(), key.encode("latin-1"))
        matches = [ours for reading in readings for ours in self._keys if hmac.compare_digest(reading, ours)]
        return matches[0] if matches and scheme.lower() == "bearer" else None
