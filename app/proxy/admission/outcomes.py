"""Watches how each request is answered, so that the trace of a refused or abandoned request says so."""

import asyncio
from collections.abc import Awaitable
from http import HTTPStatus
from uuid import uuid4

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ray_epd.app.proxy.admission.guard import TENANT, TRACE, route_path
from ray_epd.app.proxy.observe.metrics import CLIENT_LEFT, Observer
from ray_epd.app.proxy.observe.trace import Trace

_ERROR_EVENTS = (b'data: {"error"', b"event: error")  # how vLLM reports an error once a stream has begun
# Stored in place of vLLM's error message, which may quote the request. A trace must hold no user content.
_UNQUOTED = "Only the client was told why."


class Recorded:
    """ASGI middleware that gives each POST its trace, notes there what the client got, and counts every request.

    If the request started any sequence, its `Exchange` finishes the trace. Otherwise the trace is stored here, but only
    if the request failed or was abandoned: a successful call of /tokenize leaves none.
    """

    def __init__(self, app: ASGIApp, observer: Observer) -> None:
        self._app, self._observer = app, observer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        scope[TRACE] = trace = Trace()
        trace.tenant = scope.get(TENANT, "")
        client = _ClientSide(trace, receive, send)
        try:
            await self._app(scope, client.receive, client.send)
        except asyncio.CancelledError:  # how Serve says that the client has left
            client.client_left()
            raise
        except Exception as error:
            if not trace.abandoned:
                trace.error = trace.error or type(error).__name__
            raise
        finally:
            status = trace.status or (CLIENT_LEFT if trace.abandoned else HTTPStatus.INTERNAL_SERVER_ERROR)
            route = getattr(scope.get("route"), "path", None)  # FastAPI notes there what it has matched
            self._observer.http.count(scope["method"], route_path(scope), route, status)
            if scope["method"] == "POST" and not trace.sequences and (trace.error or trace.abandoned):
                self._observer.turn_away(Headers(scope=scope).get("x-request-id") or uuid4().hex, trace)
            elif not trace.sequences:
                trace.on_end = None  # it never ends, and the callback would keep it in a reference cycle


class _ClientSide:
    """Passes one request's ASGI messages on, and notes in its trace what they say."""

    def __init__(self, trace: Trace, receive: Receive, send: Send) -> None:
        self._trace, self._receive, self._send = trace, receive, send
        self._complete = False

    def client_left(self) -> None:
        self._trace.abandoned |= not self._complete and not self._trace.error

    async def receive(self) -> Message:
        message = await self._receive()
        if message["type"] == "http.disconnect":
            self.client_left()
        return message

    def send(self, message: Message) -> Awaitable[None]:
        if not self._trace.abandoned:  # vLLM answers even a client that has left
            self._note(message)
        return self._send(message)

    def _note(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._trace.status = status = int(message["status"])
            if status >= HTTPStatus.BAD_REQUEST:
                unready = status == HTTPStatus.SERVICE_UNAVAILABLE and not self._trace.sequences
                refused = unready or status < HTTPStatus.INTERNAL_SERVER_ERROR
                self._error("The service was not ready." if unready else _UNQUOTED, refused=refused)
        elif message["type"] == "http.response.body":
            self._complete = not message.get("more_body", False)
            if bytes(message.get("body", b"")[:16]).startswith(_ERROR_EVENTS):
                self._error(f"Its stream ended with an error. {_UNQUOTED}", refused=not self._trace.sequences)

    def _error(self, text: str, *, refused: bool) -> None:
        """Records an error, unless the code that caused it has already recorded a more precise one."""
        if not self._trace.error:
            self._trace.error, self._trace.refused = text, refused
