"""A real HTTP server on loopback that routes by prefix as Serve does, with stub applications and a gateway at `/`."""

import asyncio
import socket
import threading
from contextlib import ExitStack

import httpx
import pytest
import uvicorn
from starlette.responses import JSONResponse

from ray_epd.app import serve_proxy
from ray_epd.app.gateway import directory
from ray_epd.app.gateway.server import GatewayServer
from ray_epd.app.gateway.upstream import Upstream
from ray_epd.app.proxy.http.latin_headers import Restored
from ray_epd.configs.platform.gateway import parse_gateway
from tests.support.servers import eventually


class Site:
    def __init__(self, stubs, args):
        self.stubs = {stub.name: stub for stub in stubs}
        self.routed = list(self.stubs)  # what /-/routes lists
        self.ray_is_away = False
        self._config, self._listener = parse_gateway(args), socket.create_server(("127.0.0.1", 0))
        self._listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.port = self._listener.getsockname()[1]
        self.http = httpx.Client(base_url=f"http://127.0.0.1:{self.port}", trust_env=False, timeout=30)
        app = self._route
        for middleware in serve_proxy.middleware():
            app = middleware.cls(app)
        options = {"lifespan": "off", "log_config": None, "interface": "asgi3", "timeout_graceful_shutdown": 1}
        self._server = uvicorn.Server(uvicorn.Config(app, **options))
        self._thread, self._has_looked = threading.Thread(target=lambda: asyncio.run(self._run())), threading.Event()

    def __enter__(self):
        self._thread.start()
        assert self._has_looked.wait(30)
        return self

    def __exit__(self, *_):
        self.http.close()
        self._server.should_exit = True
        self._thread.join()

    def chat(self, key=None, headers=(), **body):
        headers = dict(headers) | ({"Authorization": f"Bearer {key}"} if key else {})
        return self.http.post("/v1/chat/completions", json=body, headers=headers)

    def wait_for(self, name, health):
        eventually(lambda: any((b.name, b.health) == (name, health) for b in self.directory.backends), period=0.02)

    async def _run(self):
        upstream = Upstream(f"http://127.0.0.1:{self.port}")
        self.directory = directory.Directory(self._config.applications, upstream, self._list_models)
        self._gateway = Restored(GatewayServer(self._config, self.directory, upstream))
        serving = asyncio.create_task(self._server.serve([self._listener]))
        following = asyncio.create_task(self.directory.follow())
        await self.directory.refresh(10)
        self._has_looked.set()
        await serving
        following.cancel()
        await upstream.close()

    async def _list_models(self, name):
        if self.ray_is_away:
            raise ConnectionError("Ray is away")
        return self.stubs[name].models

    async def _route(self, scope, receive, send):
        async def send_with_id(message):
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], (b"x-request-id", request_id)]
            await send(message)

        request_id, name = dict(scope["headers"]).get(b"x-request-id", b"new"), scope["path"].split("/")[1]
        if scope["path"] == "/-/routes":
            app = JSONResponse({f"/{name}": name for name in self.routed}, 503 if self.ray_is_away else 200)
        elif app := self.stubs.get(name):
            scope["root_path"] = f"/{name}"
        await (app or self._gateway)(scope, receive, send_with_id)


@pytest.fixture
def serve(monkeypatch):
    """Returns a function that starts a `Site` for these stubs. By default its gateway lists them all."""
    monkeypatch.setattr(directory, "_PERIOD_S", 0.2)
    with ExitStack() as sites:
        yield lambda *stubs, **args: sites.enter_context(
            Site(stubs, {"applications": [stub.name for stub in stubs]} | args)
        )
