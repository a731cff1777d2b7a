"""The proxy's Serve deployment: our routes in front of vLLM's API layer.

vLLM is imported in the background, so that /health and /epd/status answer while the workers still start.
"""

import asyncio
import gc
import importlib
import logging
import os
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, aclosing, suppress
from functools import partial
from http import HTTPStatus
from typing import Any

import ray
from ray import serve
from ray.serve.context import _get_global_client
from starlette.routing import Router
from starlette.types import ASGIApp, Receive, Scope, Send

from ray_epd.actors.engine import handoff
from ray_epd.actors.fleet import discovery
from ray_epd.actors.metrics import export_to_ray
from ray_epd.app.admission.guard import Guard, error_response
from ray_epd.app.http import ascend_driver, latin_headers
from ray_epd.app.http.admin_routes import Routes
from ray_epd.app.http.auth import KeyGuard
from ray_epd.app.http.cors import Cors
from ray_epd.app.media.addresses import LOOPBACK, is_loopback
from ray_epd.app.media.cache import MediaCache
from ray_epd.app.observe.metrics import Observer
from ray_epd.app.pipeline.dispatch import Dispatcher
from ray_epd.app.pipeline.retry import Pipeline
from ray_epd.app.routing.membership import Membership
from ray_epd.app.verify.run import verify
from ray_epd.app.vllm_api import inner_call
from ray_epd.configs.errors import DeploymentError
from ray_epd.configs.schema import Config
from ray_epd.connectors import messages as m
from ray_epd.connectors.rpc.wire import Caller, CallError

logger = logging.getLogger(__name__)

# With Python's default of 700, the garbage collector walks a burst's live requests again and again, stalling streams.
_ALLOCATIONS_PER_COLLECTION = 10_000

# Set before torch and vLLM are imported.
WITHOUT_A_DEVICE = {
    "VLLM_TARGET_DEVICE": "cpu",  # a proxy needs none, and vLLM's accelerator builds fail on a node without one
    "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",  # or importing torch imports torch_npu, which fails without Ascend's driver
}


class Proxy:
    async def __init__(self, config: Config, key: str | None, _fleet: object) -> None:  # type: ignore[misc]
        """`key` is the VLLM_API_KEY of whoever built the application; one in this process's environment wins.

        `_fleet` is not used. Binding that handle is what makes Serve deploy the fleet with the proxy.
        """
        os.environ.update(WITHOUT_A_DEVICE)
        if key and not os.environ.get("VLLM_API_KEY"):
            os.environ["VLLM_API_KEY"] = key
        self._config = config
        self._membership = Membership()
        self._media_cache = MediaCache(self._membership, ray.util.get_node_ip_address())
        context = serve.get_replica_context()
        self._observer = Observer(self._membership, context.replica_id.unique_id)
        routes = Routes(self._membership, self._observer, self._verify, config.limits.upload_timeout_s)
        self._router = Router(routes.table(), default=self._forward)
        self._lifetime = AsyncExitStack()
        self._verifying = asyncio.Lock()
        find_fleet = partial(discovery.find, context.app_name, config)
        self._following = asyncio.create_task(self._membership.follow(find_fleet, self._answer_fleet))
        self._exporting = asyncio.create_task(export_to_ray(self._observer.own_metrics))
        await self._membership.changed()  # until the fleet has sent its first list of members
        self._require_key_if_fleet_has_one()
        self._starting = asyncio.create_task(self._start())
        self._reporting = asyncio.create_task(self._report_start())
        if self._membership.members.started:  # other replicas can serve meanwhile, so take no traffic yet
            await self._starting

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return latin_headers.Restored(Cors(KeyGuard(self._router, self._config.api_keys()), self._config.api))

    async def exchange(self, method: str, path: str, body: bytes) -> AsyncIterator[tuple[int, bytes]]:
        """Serves one request of `connect(handle)`, yielding the status with each part of the answer.

        Whoever has a handle is inside the cluster, and needs no key.
        """
        async with aclosing(inner_call.call(self._router, method, path, body, self._config.api_key)) as parts:
            async for part in parts:
                yield part

    async def check_health(self) -> None:
        """Serve calls this, and replaces the replica if it keeps raising."""
        if self._following.done():
            self._following.result()  # raises what made this replica stop following the fleet
        self._require_key_if_fleet_has_one()

    def _require_key_if_fleet_has_one(self) -> None:
        if self._membership.members.guarded and not self._config.api_keys():
            raise DeploymentError(
                "the fleet has VLLM_API_KEY and this proxy replica has not, so it would serve anyone: "
                "set the key in the application's `runtime_env.env_vars`, or on every node"
            )

    async def _answer_fleet(self, message: m.Message, _: Caller) -> m.Message | None:
        if isinstance(message, m.FindMedia):
            return self._media_cache.whereabouts(message.name)
        if isinstance(message, m.Drain):  # the reply tells the fleet that this replica is done with the worker
            while self._membership.view.may_use(message.worker):
                await asyncio.sleep(0.1)
            return None
        return await self._observer.answer(message)

    async def _start(self) -> ASGIApp:
        """Imports and starts vLLM's API layer, and returns it behind the admission guard."""
        config, networks = self._config, list(self._config.limits.media_networks)
        if is_loopback(await asyncio.to_thread(_http_host)):
            networks += LOOPBACK  # only local clients can reach us, so media URLs may point at this machine
        elif not config.api_keys():
            logger.warning("Anyone who can reach this host may use the model: set `api.api_key` or `http_options.host`")
        gc.disable()  # the import's objects live for good, so collecting during it only costs time
        try:
            await asyncio.to_thread(ascend_driver.hide_if_missing)
            front_end = await asyncio.to_thread(importlib.import_module, "ray_epd.app.vllm_api.build")
        finally:
            gc.freeze()
            gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
            gc.enable()
        pipeline = Pipeline(Dispatcher(self._membership, config.proxy.replicas), config.routing.split)
        self._vllm_app = await front_end.start(
            self._membership,
            pipeline,
            handoff.kind(config),
            self._observer,
            self._media_cache,
            networks,
            self._lifetime,
        )
        return Guard(self._vllm_app, config.limits)

    async def _verify(self) -> dict[str, Any]:
        await asyncio.shield(self._starting)
        async with self._verifying:  # one run at a time: `limits` does not bound runs, and they would skew timings
            return await verify(self._vllm_app, self._membership, self._config)

    async def _report_start(self) -> None:
        """Tells every starting fleet, a restarted one too, whether vLLM's API layer has started here.

        The fleet waits for such a report, and shows a failure in `serve status`.
        """
        failure = None
        try:
            await self._starting
        except Exception as error:
            logger.exception("vLLM's API layer did not start")
            failure = str(error) if isinstance(error, DeploymentError) else repr(error)
        while True:
            while not self._membership.members.started:
                with suppress(CallError):
                    await self._membership.tell_fleet(m.ProxyStarted(failure))
                await asyncio.sleep(0.25)
            await self._membership.changed()

    async def _forward(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Passes a request that matches none of our routes to vLLM's API layer."""
        if not self._membership.members.started:
            starting = error_response(HTTPStatus.SERVICE_UNAVAILABLE, "The workers are starting; see /epd/status.")
            return await starting(scope, receive, send)
        del scope["router"]  # Starlette keeps the first router that it meets, and vLLM's app must find its own there
        app = self._starting.result() if self._starting.done() else await asyncio.shield(self._starting)
        return await app(scope, receive, send)


def _http_host() -> str | None:
    """Returns the address on which Serve's HTTP proxy listens. Serve has no public way to ask."""
    client = _get_global_client()
    return client.http_config.host if client else None
