"""Refuses a request that lacks the API key."""

import hmac
from collections.abc import Sequence
from http import HTTPStatus

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from ray_epd.app.admission.guard import route_path
from ray_epd.app.http.cors import is_preflight
from ray_epd.app.observe import page


class KeyGuard:
    """vLLM's own guard covers a few prefixes, and /invocations generates without it. Preflights carry no key."""

    def __init__(self, app: ASGIApp, keys: Sequence[str]) -> None:
        self._app, self._keys = app, [key.encode() for key in keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._keys and scope["type"] != "lifespan" and route_path(scope) != "/health" and not is_preflight(scope):
            scheme, _, key = Headers(scope=scope).get("Authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not any(hmac.compare_digest(key.encode(), ours) for ours in self._keys):
                refusal = JSONResponse({"error": "Unauthorized"}, HTTPStatus.UNAUTHORIZED)
                asks_for_key = route_path(scope) == "/epd/" and page.response(
                    HTTPStatus.UNAUTHORIZED
                )  # it holds no data
                return await (asks_for_key or refusal)(scope, receive, send)
        return await self._app(scope, receive, send)
