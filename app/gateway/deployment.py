"""The gateway's Serve deployment. It uses Ray only in the background, to ask the applications for their models."""

import asyncio
import json
from contextlib import suppress
from http import HTTPStatus
from typing import Any

from ray import serve
from ray.serve.context import _get_global_client
from starlette.types import ASGIApp
from yarl import URL

from ray_epd.app.gateway.directory import Directory
from ray_epd.app.gateway.server import GatewayServer
from ray_epd.app.gateway.upstream import Upstream
from ray_epd.app.proxy.http import latin_headers, route_names
from ray_epd.configs.errors import DeploymentError
from ray_epd.configs.file import PROXY
from ray_epd.configs.platform.gateway import GatewayConfig

_PORT_OPENS_S = 60.0
_FIRST_LOOK_S = 15.0
_LOOPBACK_OF = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class Gateway:
    async def __init__(self, config: GatewayConfig) -> None:  # type: ignore[misc]
        """Looks at the applications once, since Serve sends traffic and retires an old replica when this returns."""
        if (own_name := serve.get_replica_context().app_name) in config.applications:
            raise DeploymentError(f"applications: '{own_name}' is the gateway itself; list only the models' ones")
        self._handles: dict[str, asyncio.Future[Any]] = {}
        upstream = Upstream(await asyncio.to_thread(_url_of_serve))
        directory = Directory(config.applications, upstream, self._list_models)
        self._server = GatewayServer(config, directory, upstream)
        self._following = asyncio.create_task(directory.follow())
        with suppress(TimeoutError):
            async with asyncio.timeout(_PORT_OPENS_S):  # on a new node, Serve opens its port as this replica starts
                while not await upstream.ask("GET", "/-/routes"):
                    await asyncio.sleep(0.2)
        await directory.refresh(_FIRST_LOOK_S)

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return route_names.NamedRoutes(latin_headers.Restored(self._server), ())

    async def check_health(self) -> None:
        """Raises what has made this replica stop following the applications, so that Serve replaces it."""
        if self._following.done():
            self._following.result()

    async def _list_models(self, application: str) -> list[str]:
        """Asks one of the application's proxy replicas through a Serve handle, which needs no API key."""
        handle = await self._handle(application)
        response = handle.options(stream=True).exchange.remote("GET", "/v1/models", b"")
        try:
            parts = [part async for part in response]
        except asyncio.CancelledError:
            response.cancel()
            raise
        if (status := parts[-1][0]) != HTTPStatus.OK:
            raise DeploymentError(f"its /v1/models answers {status}")
        return [card["id"] for card in json.loads(b"".join(chunk for _, chunk in parts))["data"]]

    async def _handle(self, application: str) -> Any:
        """Getting a handle blocks while Serve's controller is away, so at most one thread waits for each."""
        getting = self._handles.get(application)
        if getting is None or (getting.done() and getting.exception()):
            getting = asyncio.ensure_future(asyncio.to_thread(serve.get_deployment_handle, PROXY, application))
            self._handles[application] = getting
        return await asyncio.shield(getting)


def _url_of_serve() -> str:
    """Returns where Serve's HTTP proxy, or HAProxy, listens on this node. Serve has no public way to ask."""
    client: Any = _get_global_client()
    http = client.http_config
    scheme = "https" if http.ssl_certfile else "http"
    return str(URL.build(scheme=scheme, host=_LOOPBACK_OF.get(http.host, http.host), port=http.port))
