"""Gets Latin-1 headers past Ray Serve, whose HTTP proxy decodes some headers as UTF-8 and answers 500 on failure."""

from starlette.types import ASGIApp, Message, Receive, Scope, Send

_ORIGINALS = "ray_epd.latin_headers"

Header = tuple[bytes, bytes]


class Restored:
    """Runs in our replica, and restores the header values that `AsUtf8` has recoded."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if originals := scope.get(_ORIGINALS):
            scope["headers"] = _restored(scope["headers"], originals)
        await self._app(scope, receive, send)


class AsUtf8:
    """Runs in Serve's HTTP proxy, and recodes each header value that is not valid UTF-8.

    The original values travel in the ASGI scope, for `Restored`.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        given = scope.get("headers", ())
        headers = [(name, _as_utf8(value)) for name, value in given]
        originals = {new: old[1] for new, old in zip(headers, given, strict=True) if new[1] != old[1]}
        if not originals:
            return await self._app(scope, receive, send)

        async def send_originals(message: Message) -> None:
            if "headers" in message:  # Serve echoes the request's id in a response header
                message["headers"] = _restored(message["headers"], originals)
            await send(message)

        return await self._app({**scope, "headers": headers, _ORIGINALS: originals}, receive, send_originals)


def _as_utf8(value: bytes) -> bytes:
    try:
        value.decode()
    except UnicodeDecodeError:
        return value.decode("latin-1").encode()
    return value


def _restored(headers: list[Header], originals: dict[Header, bytes]) -> list[Header]:
    return [(name, originals.get((name, value), value)) for name, value in headers]
