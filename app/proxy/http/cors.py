"""Adds to our own responses the same CORS headers that vLLM adds to its responses."""

import json
from collections.abc import Mapping
from typing import Any

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send


def is_preflight(scope: Scope) -> bool:
    return scope.get("method") == "OPTIONS" and {"origin", "access-control-request-method"} <= set(Headers(scope=scope))


class Cors(CORSMiddleware):
    """CORS middleware that follows vLLM's CORS flags.

    It reads the flags from the config's `api` section itself, since it is built before vLLM is imported.
    """

    def __init__(self, app: ASGIApp, api: Mapping[str, Any]) -> None:
        def listed(flag: str, default: list[str]) -> Any:
            given = api.get(flag)
            if given is None:
                return default
            try:
                return given if isinstance(given, list) else json.loads(str(given))
            except ValueError:  # vLLM's parser will report the bad value, and the application will not start
                return []

        super().__init__(
            app,
            allow_origins=listed("allowed_origins", []),
            allow_methods=listed("allowed_methods", ["*"]),
            allow_headers=listed("allowed_headers", ["*"]),
            allow_credentials=str(api.get("allow_credentials")).lower() == "true",
        )
        self._left_to_middleware = bool(api.get("middleware")) and not self.allow_origins

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Passes the request on untouched if the user's own middleware may be handling CORS.

        We assume so when `api.middleware` is set and the flags allow no origin.
        """
        await (self.app if self._left_to_middleware else super().__call__)(scope, receive, send)

    async def send(self, message: Message, send: Send, request_headers: Headers) -> None:
        if message["type"] == "http.response.start" and "Origin" in Headers(scope=message).get("vary", ""):
            return await send(message)  # vLLM's own CORS middleware has added the headers
        return await super().send(message, send, request_headers)
