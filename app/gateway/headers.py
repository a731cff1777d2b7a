"""Says which headers the gateway passes on, in each direction."""

from collections.abc import Iterable

from starlette.types import ASGIApp, Receive, Scope, Send

from ray_epd.app.proxy.http import local_proof
from ray_epd.app.proxy.http.latin_headers import Header

# Marks each request that a gateway sends, and the refusal of such a request if it comes back to a gateway. That happens
# when an application is deleted, since Serve then routes its prefix to the application at `/`.
RELAYED = "x-epd-gateway"
_RECODED = b"x-epd-latin-1"  # names a header whose value the gateway has recoded from Latin-1 to UTF-8
_HOP_BY_HOP = {b"connection", b"keep-alive", b"proxy-connection", b"te", b"trailer", b"transfer-encoding", b"upgrade"}
# A local proof is tied to Serve's address, which the gateway shares. It must not count for the gateway's clients.
_NOT_FOR_THE_APPLICATION = {b"content-length", b"expect", local_proof.HEADER.lower().encode(), _RECODED}


def for_application(given: Iterable[Header]) -> list[tuple[str, str]]:
    """Returns the headers to send for a client's request. aiohttp writes only UTF-8, so other values are recoded."""
    sent = [(RELAYED, "1")]
    for name, value in _end_to_end(given):
        if name not in _NOT_FOR_THE_APPLICATION:
            try:
                sent.append((name.decode(), value.decode()))
            except UnicodeDecodeError:
                sent += [(name.decode(), value.decode("latin-1")), (_RECODED.decode(), name.decode())]
    return sent


def for_client(given: Iterable[Header]) -> list[Header]:
    """Returns the headers of an application's response, without those that Serve adds again on the way out."""
    kept = [(name, value) for name, value in _end_to_end(given) if name not in (b"date", b"server")]
    if ids := [position for position, (name, _) in enumerate(kept) if name == b"x-request-id"]:
        del kept[ids[-1]]  # an earlier one is vLLM's own
    return kept


def of_cors(given: Iterable[Header]) -> list[Header]:
    return [(name, value) for name, value in given if name.startswith(b"access-control-") or name == b"vary"]


def _end_to_end(given: Iterable[Header]) -> list[Header]:
    headers = [(name.lower(), value) for name, value in given]
    listed = {word.strip().lower() for name, value in headers if name == b"connection" for word in value.split(b",")}
    dropped = _HOP_BY_HOP | listed
    return [(name, value) for name, value in headers if name not in dropped]


class AsSentToGateway:
    """Runs in Serve's HTTP proxy, and undoes the recoding that `for_application` has done."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if recoded := {value for name, value in scope.get("headers", ()) if name == _RECODED}:
            scope["headers"] = [
                (name, value.decode(errors="replace").encode("latin-1", "replace") if name in recoded else value)
                for name, value in scope["headers"]
            ]
        await self._app(scope, receive, send)
