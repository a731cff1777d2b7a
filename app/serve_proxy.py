"""What we add to Ray Serve's own HTTP proxy, through which every request and every token passes.

A cluster turns it on with RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH=ray_epd.app.serve_proxy.middleware.
"""

from starlette.middleware import Middleware
from starlette.types import ASGIApp, Receive, Scope, Send

from ray_epd.app.gateway.headers import AsSentToGateway
from ray_epd.app.proxy.admission.pacer import Pacer
from ray_epd.app.proxy.http.latin_headers import AsUtf8

_REQUESTS_PER_TURN = 4


def middleware() -> list[Middleware]:
    return [Middleware(_Paced), Middleware(AsUtf8), Middleware(AsSentToGateway)]  # the last one runs first


class _Paced:
    """Lets only a few POST requests start in each turn of the event loop.

    Otherwise Serve's HTTP proxy starts all requests of a burst in one turn, and relays no token meanwhile.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app, self._pacer = app, Pacer(_REQUESTS_PER_TURN)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") == "POST":  # health checks and scrapes do not queue behind a burst
            await self._pacer.wait(self, 1)
        await self._app(scope, receive, send)
