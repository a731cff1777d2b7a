"""How the Python client reaches a server: over HTTP, or through a Serve handle to the proxy.

Every HTTP call in this package goes through `over_http`. It ignores `http_proxy` and similar variables, as aiohttp does
by default, so a call to a local cluster stays on loopback.
"""

import json
import weakref
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Generator, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from http import HTTPStatus
from typing import Any, TypeVar

import aiohttp
from anyio.from_thread import start_blocking_portal

from ray_epd.app.client import credentials

DEFAULT_URL = "http://127.0.0.1:8000"
# Sends (method, path, body), and yields (HTTP status, bytes) as the answer arrives. Closing it ends the request.
Channel = Callable[[str, str, bytes], AsyncGenerator[tuple[int, bytes]]]

# An answer that is not streamed sends nothing until its last token, so a read may take very long.
_TIMEOUT = aiohttp.ClientTimeout(connect=10, sock_read=3600)
# How long an idle connection is kept. It is well below any server's keep-alive timeout, so that no server closes a
# connection just as it is reused.
_KEEP_ALIVE_S = 1.0

_T = TypeVar("_T")


class RequestError(Exception):
    """The server refused or failed a request. `status` is the HTTP status, or None if it gave none."""

    def __init__(self, status: int | None, message: str) -> None:
        super().__init__(status, message)
        self.status = status

    def __str__(self) -> str:
        return str(self.args[1])


def refusal(status: int, body: bytes) -> RequestError:
    """Returns the error for an answer of the application whose status is not 2xx."""
    if status == HTTPStatus.UNAUTHORIZED:
        return RequestError(status, "the API key is missing or wrong: set VLLM_API_KEY")
    try:
        return RequestError(status, json.loads(body)["error"]["message"])
    except (ValueError, TypeError, KeyError):
        return RequestError(status, f"HTTP {status}: {body[:200].decode(errors='replace') or 'no reason was given'}")


def base_url(given: str) -> str:
    """Returns an application's URL, given one that may lack its scheme or end in /v1."""
    return (given if "://" in given else f"http://{given}").rstrip("/").removesuffix("/v1")


def over_http(url: str, keys: Sequence[str], admin_key: str | None = None) -> Channel:
    """Returns a channel to the paths under `url`. It raises RequestError if the connection fails or times out.

    A call that is refused with 401 is sent again with the next of `keys`. Only calls of the /epd/ routes carry the
    operator's credentials.
    """
    return _Http(url, tuple(keys) or (None,), admin_key)


def with_timeout(channel: Channel, seconds: float) -> Channel:
    """Returns the same HTTP channel, except that it gives up on a server that is silent for this long."""
    assert isinstance(channel, _Http)
    return replace(channel, timeout=aiohttp.ClientTimeout(connect=seconds, sock_read=seconds))


@dataclass(frozen=True)
class _Http:
    url: str
    keys: Sequence[str | None] = field(repr=False)
    admin_key: str | None = field(repr=False)
    timeout: aiohttp.ClientTimeout = _TIMEOUT
    send: Callable[..., Any] = aiohttp.request  # the default opens a new connection for each call

    async def __call__(self, method: str, path: str, body: bytes) -> AsyncGenerator[tuple[int, bytes]]:
        send = partial(credentials.as_operator, self.admin_key) if path.startswith("/epd/") else self.send
        url = self.url + path
        try:
            for key in self.keys:
                async with send(method, url, data=body, headers=_headers(key), timeout=self.timeout) as reply:
                    if reply.status == HTTPStatus.UNAUTHORIZED and key != self.keys[-1]:
                        continue
                    yield reply.status, b""  # so that an answer without a body still gives its status
                    async for part in reply.content.iter_any():
                        yield reply.status, part
                    return
        except (aiohttp.ClientError, TimeoutError) as error:
            raise RequestError(None, f"no answer from {self.url}: {str(error) or 'timed out'}") from None


def _headers(key: str | None) -> dict[str, str]:
    return {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})


@asynccontextmanager
async def kept_alive(channel: Channel) -> AsyncIterator[Channel]:
    """Yields a version of the channel that reuses its connections. It works only on the current event loop."""
    if not isinstance(channel, _Http):
        yield channel
        return
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_S)
    ) as session:
        yield replace(channel, send=session.request)


@dataclass(frozen=True)
class Reply:
    """A whole answer, of any status."""

    status: int
    body: bytes
    request_id: str = ""


async def post(channel: Channel, path: str, body: bytes, headers: Mapping[str, str]) -> Reply:
    """Posts `body` and returns the whole reply, of any status. Raises RequestError only if no reply comes.

    The channel must use HTTP, since a Serve handle carries no headers.
    """
    assert isinstance(channel, _Http)
    url, headers = channel.url + path, {**_headers(channel.keys[0]), **headers}
    try:
        async with channel.send("POST", url, data=body, headers=headers, timeout=channel.timeout) as reply:
            return Reply(reply.status, await reply.read(), reply.headers.get("X-Request-Id", ""))
    except (aiohttp.ClientError, TimeoutError) as error:
        raise RequestError(None, f"no answer from {channel.url}: {str(error) or 'timed out'}") from None


def over_handle(handle: Any) -> Channel:
    """Returns a channel to `Proxy.exchange`. It raises RequestError if Ray cannot complete the call."""
    from ray.exceptions import RayError  # imported here, so that an HTTP client need not import Ray
    from ray.serve.exceptions import RayServeException

    async def channel(method: str, path: str, body: bytes) -> AsyncGenerator[tuple[int, bytes]]:
        try:
            parts = handle.options(stream=True).exchange.remote(method, path, body)
            try:
                async for part in parts:
                    yield part
            finally:
                parts.cancel()
        except (RayError, RayServeException) as error:
            raise RequestError(None, f"no answer from the proxy: {error}") from None

    return channel


async def whole(channel: Channel, method: str, path: str, body: bytes) -> tuple[int, bytes]:
    """Returns an answer's status and all of its bytes."""
    async with aclosing(channel(method, path, body)) as parts:
        received = [part async for part in parts]
    return received[0][0], b"".join(part for _, part in received)


def fetch(url: str, body: Any = None, *, method: str = "GET", key: str | None = None, timeout: float = 10) -> Any:
    """Makes one blocking HTTP call of `url`, and returns the answer's JSON, or None if it has no body.

    Raises RequestError if the server is silent for `timeout` seconds, cannot be reached, or refuses. The message of a
    refusal is the answer's whole body.
    """
    channel = with_timeout(over_http(url, [key] if key else []), timeout)
    encoded = b"" if body is None else json.dumps(body, default=str).encode()
    status, answer = run_blocking(lambda: whole(channel, method, "", encoded))
    if status >= HTTPStatus.MULTIPLE_CHOICES:
        raise RequestError(status, answer.decode(errors="replace") or f"HTTP {status} from {url}")
    return json.loads(answer or "null")


def closed_at_exit(generator: Generator[_T]) -> Generator[_T]:
    """Returns the generator, and closes it at interpreter exit if it is still open.

    This is for a generator that owns a thread. Garbage collection would close it only after that thread has stopped,
    which would hang.
    """
    weakref.finalize(generator, _close, weakref.ref(generator))
    return generator


def _close(reference: Callable[[], Generator[Any] | None]) -> None:
    if (generator := reference()) and not generator.gi_running:  # type: ignore[attr-defined]
        generator.close()


def run_blocking(call: Callable[[], Awaitable[_T]]) -> _T:
    """Runs `call` to its end on a new thread, and returns its result.

    The caller's own thread may already be running an event loop, as in a notebook.
    """
    with start_blocking_portal() as portal:
        return portal.call(call)
