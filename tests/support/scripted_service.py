"""The real page, key check, admission and traces on loopback. The test writes the status, and there is no engine."""

import asyncio
import socket
import threading
from contextlib import contextmanager
from functools import partial

import uvicorn
from starlette.responses import JSONResponse, Response
from starlette.routing import Router

from ray_epd.actors.fleet.registry import Registry
from ray_epd.app.client.local_cluster import HOST
from ray_epd.app.proxy.admission.guard import Guard
from ray_epd.app.proxy.admission.outcomes import Recorded
from ray_epd.app.proxy.http.admin_routes import Routes
from ray_epd.app.proxy.http.auth import KeyGuard
from ray_epd.app.proxy.observe.metrics import Observer
from ray_epd.app.proxy.observe.trace import RouteTaken, Stage, Trace
from ray_epd.app.proxy.routing.membership import Membership
from ray_epd.configs import digests
from ray_epd.configs.schema import ROLES, LimitsConfig
from ray_epd.connectors import messages as m
from ray_epd.connectors.rpc.wire import dial, listen

NODE = "5f0c2a91d7e3b846"
ENCODER, PREFILL, DECODE = (f"{role}-0-ab12" for role in ROLES)


def worker(worker_id, state="ready", **fields):
    figures = {"running": 1, "waiting": 0, "kv_blocks_held": 20, "kv_blocks_total": 100, "busy": 0.4, "queued": 0.0}
    who = {"id": worker_id, "role": worker_id.partition("-")[0], "state": state, "node": NODE, "devices": ["cuda:0"]}
    return who | figures | {"outdated": False} | fields


def ready():
    pool = {"state": "ready", "node": NODE, "host": HOST, "bytes_used": 30 << 20, "bytes_total": 2 << 30, "leases": 2}
    pool["disk"] = {"state": "ready", "error": None, "bytes_used": 3 << 30, "bytes_total": 2 << 40}
    pool["disk"] |= {"bytes_read": 1 << 30, "bytes_written": 3 << 30, "damaged": 0}
    tiers = {"device": 500, "pool": 200, "remote": 0, "disk": 200, "computed": 100}
    return {
        "state": "ready",
        "serving": True,
        "error": None,
        "events": [],
        "history": [],
        "update": None,
        "vllm": {"version": "0.36.0", "tested": True},
        "workers": [worker(ENCODER), worker(PREFILL), worker(DECODE)],
        "connectors": [pool],
        "replicas": dict.fromkeys(ROLES, 1),
        "wanted_workers": dict.fromkeys(ROLES, 1),
        "bottleneck": None,
        "prompt_from": {tier: {"tokens": tokens, "bytes": tokens << 16} for tier, tokens in tiers.items()},
        "targets": {
            "configured": {"first_token_ms": None, "token_gap_ms": 100},
            "in_effect": {"first_token_ms": 2000, "token_gap_ms": 100},
            "requests": 200,
            "share_within": 0.935,
            "first_token_ms": 600,
            "predicted_first_token_ms": 550,
            "partial": False,
        },
    }


class Service:
    """Change `status` at will. `broken` maps the end of a path to an HTTP status, or to None for no answer at all."""

    def __init__(self, url, prefix, keys, read_key, admin_key):
        self.url, self.status, self.broken = url + prefix, ready(), {}
        self._prefix, self._keys = prefix, (keys, read_key, admin_key)
        self._started = threading.Event()

    async def _serve(self, listener):
        self._loop, membership = asyncio.get_running_loop(), Membership()
        self._observer = observer = Observer(membership, "replica")
        membership.fleet = await dial(
            await listen(HOST, Registry().handle), lambda message, _: observer.answer(message)
        )
        routes = Routes(membership, observer, None, lambda: 20)
        routes._status = self._status
        router = Router(routes.table(), default=Recorded(Guard(Response(status_code=404), LimitsConfig()), observer))
        app = partial(self._answer, KeyGuard(router, *self._keys))
        options = uvicorn.Config(app, lifespan="off", interface="asgi3", log_level="critical")
        self._server = uvicorn.Server(options)
        with membership.fleet.open(m.Watch()) as watch:
            await watch.next(timeout=5)
            self._started.set()
            await self._server.serve([listener])

    async def _status(self, _):
        return JSONResponse(self.status)

    async def _answer(self, app, scope, receive, send):
        if not scope["path"].startswith(f"{self._prefix}/"):
            app = Response(status_code=404)
        elif (name := scope["path"].rpartition("/")[2]) in self.broken:
            app = Response(status_code=self.broken[name]) if self.broken[name] else _never
        await app(scope | {"root_path": self._prefix}, receive, send)  # as Serve passes on a route prefix

    def _on_loop(self, function):
        async def call():
            return function()

        return asyncio.run_coroutine_threadsafe(call(), self._loop).result()

    def begin(self, request_id, prefill=PREFILL, key=None, **fields):
        """Starts a request with an image, which has had its first token."""

        def begin():
            stages = [Stage("encode", ENCODER, 20, 300, 1 << 20), Stage("decode", DECODE, 510, 1400)]
            if prefill:
                stages += [Stage("prefill", prefill, 300, 500), Stage("transfer", DECODE, 515, 560, 123_456_789)]
            trace = Trace(route=RouteTaken([ENCODER], prefill, DECODE), stages=stages, first_token_ms=600, attempts=1)
            for name, value in ({"reason": "split is quicker", "output_tokens": 30, "status": 200} | fields).items():
                setattr(trace, name, value)
            trace.tenant = digests.digest(key) if key else ""
            self._observer.begin(request_id, trace, 100)
            return trace

        return self._on_loop(begin)

    def finish(self, trace):
        trace.end_ms = 1400
        self._on_loop(partial(self._observer.finish, trace))

    def serve(self, *request_ids, **fields):
        for request_id in request_ids:
            self.finish(self.begin(request_id, **fields))

    def stop(self):
        self._server.should_exit = self._server.force_exit = True
        self._thread.join()


async def _never(_scope, receive, _send):
    while (await receive())["type"] != "http.disconnect":
        pass


@contextmanager
def scripted_service(prefix="", keys=(), read_key=None, admin_key=None):
    with socket.create_server((HOST, 0)) as listener:
        service = Service(f"http://{HOST}:{listener.getsockname()[1]}", prefix, keys, read_key, admin_key)
        service._thread = threading.Thread(target=asyncio.run, args=[service._serve(listener)], daemon=True)
        service._thread.start()
        assert service._started.wait(10)
        try:
            yield service
        finally:
            service.stop()
