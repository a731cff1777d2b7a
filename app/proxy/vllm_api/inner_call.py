"""Sends JSON to an ASGI application within this process."""

import asyncio
from collections.abc import AsyncGenerator
from http import HTTPStatus
from urllib.parse import unquote

from starlette.types import ASGIApp, Message

from ray_epd.connectors.rpc.wire import until_closed


async def call(
    app: ASGIApp, method: str, path: str, body: bytes, key: str | None = None
) -> AsyncGenerator[tuple[int, bytes]]:
    """Sends one request to `app`, and yields the HTTP status with each chunk of the response body.

    Chunks that arrive before the caller reads them are joined, and a chunk may be empty. Closing the generator cancels
    the request.
    """
    unread: list[Message] = [{"type": "http.request", "body": body}]
    status, parts, news = int(HTTPStatus.INTERNAL_SERVER_ERROR), bytearray(), asyncio.Event()

    async def receive() -> Message:
        return unread.pop() if unread else await until_closed()

    async def send(message: Message) -> None:
        nonlocal status
        status = message.get("status", status)
        parts.extend(message.get("body", b""))
        news.set()

    headers = [(b"content-type", b"application/json")]
    if key:
        headers.append((b"authorization", f"Bearer {key}".encode("latin-1", "replace")))
    scope = {"type": "http", "method": method, "path": unquote(path), "headers": headers, "query_string": b""}
    running = asyncio.ensure_future(app(scope, receive, send))
    running.add_done_callback(lambda _: news.set())
    try:
        while parts or not running.done():
            await news.wait()
            news.clear()
            part, parts = bytes(parts), bytearray()
            yield status, part
        if status < HTTPStatus.BAD_REQUEST:  # raises if the application failed after it sent a success status
            running.result()
    finally:
        running.cancel()
