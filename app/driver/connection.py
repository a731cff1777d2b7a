"""How the driver reaches a server: over HTTP, or through a Serve handle to the proxy.

`over_http` is the driver's only HTTP client. It ignores `http_proxy` and similar variables, as aiohttp does by default,
so a call to a local cluster stays on loopback.
"""

import json
from collections.abc import AsyncGenerator, Awaitable, Callable
from http import HTTPStatus
from typing import Any, TypeVar

import aiohttp
from anyio.from_thread import start_blocking_portal

DEFAULT_URL = "http://127.0.0.1:8000"
# Sends (method, path, body), and yields (HTTP status, bytes) as the answer arrives. Closing it ends the request.
Channel = Callable[[str, str, bytes], AsyncGenerator[tuple[int, bytes]]]

# An answer that is not streamed sends nothing until its last token, so a read may take very long.
_TIMEOUT = aiohttp.ClientTimeout(connect=10, sock_read=3600)

_T = TypeVar("_T")


class RequestError(Exception):
    """The server refused or failed a request. `status` is the HTTP status, or None if it gave none."""

    def __init__(self, status: int | None, message: str) -> None:
        super().__init__(status, message)
        self.status = status

    def __str__(self) -> str:
        return str(self.args[1])


def over_http(url: str, key: str | None, timeout: aiohttp.ClientTimeout = _TIMEOUT) -> Channel:
    """Returns a channel to the paths under `url`. It raises RequestError if the connection fails or times out."""
    headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})

    async def channel(method: str, path: str, body: bytes) -> AsyncGenerator[tuple[int, bytes]]:
        try:
            async with aiohttp.request(method, url + path, data=body, headers=headers, timeout=timeout) as reply:
                yield reply.status, b""  # so that an answer without a body still gives its status
                async for part in reply.content.iter_any():
                    yield reply.status, part
        except (aiohttp.ClientError, TimeoutError) as error:
            raise RequestError(None, f"no answer from {url}: {str(error) or 'timed out'}") from None

    return channel


def over_handle(handle: Any) -> Channel:
    """Returns a channel to `Proxy.exchange`. It raises RequestError if Ray cannot complete the call."""
    from ray.exceptions import RayError  # not at the top, since a client over HTTP need not wait for Ray's import

    async def channel(method: str, path: str, body: bytes) -> AsyncGenerator[tuple[int, bytes]]:
        parts = handle.options(stream=True).exchange.remote(method, path, body)
        try:
            async for part in parts:
                yield part
        except RayError as error:
            raise RequestError(None, f"no answer from the proxy: {error}") from None
        finally:
            parts.cancel()

    return channel


def fetch(url: str, body: Any = None, *, method: str = "GET", key: str | None = None, timeout: float = 10) -> Any:
    """Makes one blocking HTTP call, and returns the answer's JSON, or None if the answer has no body.

    Raises RequestError if the server is silent for `timeout` seconds, cannot be reached, or refuses. The message of a
    refusal is the answer's whole body.
    """
    channel = over_http(url, key, aiohttp.ClientTimeout(connect=timeout, sock_read=timeout))
    encoded = b"" if body is None else json.dumps(body, default=str).encode()

    async def receive() -> list[tuple[int, bytes]]:
        return [part async for part in channel(method, "", encoded)]

    parts = run_blocking(receive)
    status, answer = parts[0][0], b"".join(part for _, part in parts)
    if status >= HTTPStatus.MULTIPLE_CHOICES:
        raise RequestError(status, answer.decode(errors="replace") or f"HTTP {status} from {url}")
    return json.loads(answer or "null")


def run_blocking(call: Callable[[], Awaitable[_T]]) -> _T:
    """Runs `call` to its end on a new thread, since the caller's may already run an event loop, as in a notebook."""
    with start_blocking_portal() as portal:
        return portal.call(call)
