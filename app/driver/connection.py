"""The two ways in which a client reaches the proxy. Each yields the status with every part of the answer."""

from collections.abc import AsyncGenerator, Callable
from typing import Any

import aiohttp

DEFAULT_URL = "http://127.0.0.1:8000"
Channel = Callable[[str, str, bytes], AsyncGenerator[tuple[int, bytes]]]

_TIMEOUT = aiohttp.ClientTimeout(connect=10, sock_read=3600)  # a whole answer comes only at its end


class RequestError(Exception):
    """The server refused or failed a request. `status` is the HTTP status, or None if it gave none."""

    def __init__(self, status: int | None, message: str) -> None:
        super().__init__(status, message)
        self.status = status

    def __str__(self) -> str:
        return str(self.args[1])


def over_http(url: str, key: str | None) -> Channel:
    headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})

    async def channel(method: str, path: str, body: bytes) -> AsyncGenerator[tuple[int, bytes]]:
        try:
            async with aiohttp.request(method, url + path, data=body, headers=headers, timeout=_TIMEOUT) as reply:
                yield reply.status, b""
                async for part in reply.content.iter_any():
                    yield reply.status, part
        except (aiohttp.ClientError, TimeoutError) as error:
            raise RequestError(None, f"no answer from {url}: {error or 'timed out'}") from None

    return channel


def over_handle(handle: Any) -> Channel:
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
