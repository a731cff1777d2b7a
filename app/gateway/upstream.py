"""Sends HTTP requests to the applications, through the port of Serve on this node."""

from collections.abc import AsyncIterator, Sequence
from http import HTTPStatus
from typing import NamedTuple

import aiohttp
from starlette.responses import Response
from starlette.types import Scope, Send
from yarl import URL

from ray_epd.app.gateway import headers
from ray_epd.app.proxy.admission.guard import route_path
from ray_epd.app.proxy.http.latin_headers import Header

ASK_TIMEOUT_S = 5.0
_IDLE_S = 2.0  # we close an idle connection before Serve does, so that no request is sent on a closing one


class WholeResponse(NamedTuple):
    status: int
    headers: list[Header]  # as a client should get them
    body: bytes

    def as_asgi(self) -> Response:
        response = Response(self.body, self.status)
        response.raw_headers += [header for header in self.headers if header[0] != b"content-length"]
        return response


class Upstream:
    def __init__(self, url: str) -> None:
        """`url` has the scheme, host and port on which Serve listens."""
        self.url = url
        self._session = aiohttp.ClientSession(
            # With TLS, the certificate names the service and not the local address to which we connect.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_IDLE_S, ssl=False),
            timeout=aiohttp.ClientTimeout(),  # none: an answer may take hours, and a client that leaves ends it
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
        )

    async def close(self) -> None:
        await self._session.close()

    async def ask(self, method: str, path: str, given: Sequence[Header] = ()) -> WholeResponse | None:
        """Sends a request with no body. Returns None if no application has answered it in time."""
        sent = [header for header in headers.for_application(given) if header[0] != "accept-encoding"]
        timeout = aiohttp.ClientTimeout(ASK_TIMEOUT_S)
        try:
            async with self._session.request(
                method, self.url + path, headers=sent, timeout=timeout, allow_redirects=False
            ) as response:
                whole = WholeResponse(response.status, headers.for_client(response.raw_headers), await response.read())
        except (aiohttp.ClientError, TimeoutError):
            return None
        return None if headers.RELAYED in response.headers else whole

    async def relay(self, prefix: str, scope: Scope, body: Sequence[bytes], send: Send, *, is_last: bool) -> bool:
        """Sends a client's request to the application at `prefix`, and passes each piece of the response on.

        Returns False, with nothing sent to the client, if the application cannot be reached. It does so also for a 503,
        unless this is the last application to try. If the response breaks off, this raises, so that the client's
        connection breaks too. Cancelling it closes the connection to the application.
        """
        url = URL(self.url + prefix + route_path(scope))
        if query := scope["query_string"]:
            url = URL(f"{url}?{query.decode('latin-1')}", encoded=True)
        sent = headers.for_application(scope["headers"])
        if body:
            sent.append(("content-length", str(sum(map(len, body)))))
        try:
            response = await self._session.request(
                scope["method"], url, headers=sent, data=_one_by_one(body) if body else None, allow_redirects=False
            )
        except aiohttp.ClientError:
            return False
        async with response:
            is_unavailable = response.status == HTTPStatus.SERVICE_UNAVAILABLE
            if headers.RELAYED in response.headers or (is_unavailable and not is_last):
                return False
            passed = headers.for_client(response.raw_headers)
            await send({"type": "http.response.start", "status": response.status, "headers": passed})
            while piece := await response.content.readany():
                await send({"type": "http.response.body", "body": piece, "more_body": True})
        await send({"type": "http.response.body"})
        return True


async def _one_by_one(chunks: Sequence[bytes]) -> AsyncIterator[bytes]:
    for chunk in chunks:
        yield chunk
