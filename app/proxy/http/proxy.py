"""The proxy's Serve deployment: our routes in front of vLLM's API layer.

vLLM is imported in the background, so that /health and /epd/status answer while the workers still start.
"""

import asyncio
import gc
import importlib
import logging
import os
import socket
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AsyncExitStack, aclosing
from http import HTTPStatus
from logging.handlers import MemoryHandler
from typing import Any

import ray
from ray import serve
from ray.serve.context import _get_global_client
from starlette.routing import Router
from starlette.types import ASGIApp, Receive, Scope, Send

from ray_epd.actors import garbage
from ray_epd.actors.control.store import StateStore
from ray_epd.actors.fleet.ray_store import RayRevisions
from ray_epd.actors.metrics import export_to_ray
from ray_epd.app.proxy.admission.guard import Guard, error_response
from ray_epd.app.proxy.admission.outcomes import Recorded
from ray_epd.app.proxy.admission.paced_streams import PacedStreams
from ray_epd.app.proxy.http import apply_route, ascend_driver, auth, latin_headers, local_proof, logs, route_names
from ray_epd.app.proxy.http.admin_routes import Routes
from ray_epd.app.proxy.http.cors import Cors
from ray_epd.app.proxy.http.heartbeat import Heartbeat
from ray_epd.app.proxy.media.addresses import LOOPBACK, Network, is_loopback
from ray_epd.app.proxy.media.cache import MediaCache
from ray_epd.app.proxy.observe.metrics import Observer
from ray_epd.app.proxy.pipeline.retry import Pipeline
from ray_epd.app.proxy.routing.membership import Membership
from ray_epd.app.proxy.tenants.directory import TenantDirectory
from ray_epd.app.proxy.verify.run import verify
from ray_epd.app.proxy.vllm_api import inner_call
from ray_epd.configs import digests, haproxy
from ray_epd.configs.errors import DeploymentError
from ray_epd.configs.platform.tenants import shared_keys, unset_variables
from ray_epd.configs.schema import Config, LimitsConfig, TargetsConfig
from ray_epd.connectors import messages as m
from ray_epd.connectors.rpc.wire import Caller
from ray_epd.connectors.upstream.patches.ray_serve import SERVE_LOG_HANDLER
from ray_epd.connectors.upstream.registry import check_libraries

logger = logging.getLogger(__name__)

# Environment variables that let a proxy run without an accelerator. They are set before torch and vLLM are imported.
WITHOUT_A_DEVICE = {
    "VLLM_TARGET_DEVICE": "cpu",  # a proxy needs no device, and vLLM's GPU and NPU builds fail without one
    "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",  # otherwise torch imports torch_npu, which fails without Ascend's driver
}


class Proxy:
    async def __init__(self, config: Config, keys: Mapping[str, str], environment: str, _fleet: object) -> None:  # type: ignore[misc]
        """Starts the replica. Once this returns, Serve sends it traffic and retires an old replica.

        `keys` maps environment variables such as VLLM_API_KEY to their values in the process that built the
        application. A value in this process's own environment takes precedence. `environment` is a digest of the
        application's `runtime_env`. `_fleet` is unused: binding that handle is what makes Serve deploy the fleet with
        the proxy.
        """
        os.environ.update(WITHOUT_A_DEVICE)
        _keep_serves_log_open()
        os.environ.update({name: key for name, key in keys.items() if not os.environ.get(name)})
        self._config, self._limits, self._api = config, config.limits, digests.api(config, environment)
        self._membership = Membership(config)
        self._media_cache = MediaCache(self._membership, ray.util.get_node_ip_address())
        context = serve.get_replica_context()
        replica = context.replica_id.unique_id
        self._observer = Observer(self._membership, replica, route_names.OF_VLLM, context.app_name)
        self._tenants = TenantDirectory(config.tenants, self._membership, replica, self._observer.registry)
        routes = Routes(
            self._membership, self._observer, self._verify, lambda: self._limits.upload_timeout_s, self._tenants
        )
        ours = [*routes.table(), logs.route(self._membership, config), *apply_route.routes(self._membership)]
        self._router = Router(ours, default=Recorded(self._forward, self._observer))
        self._lifetime = AsyncExitStack()
        self._verifying = asyncio.Lock()
        find_fleet = StateStore(RayRevisions(context.app_name)).leader
        self._following = asyncio.create_task(self._membership.follow(find_fleet, self._answer_fleet))
        self._exporting = asyncio.create_task(export_to_ray(self._observer.own_metrics, context.app_name))
        await self._membership.changed()  # until the fleet has sent its first list of members
        self._require_key_if_fleet_has_one()
        self._on_loopback = is_loopback(await asyncio.to_thread(_http_host))
        self._in_front = await asyncio.to_thread(_haproxy_listeners)
        self._starting = asyncio.create_task(self._start())
        self._has_died: Callable[[], bool] = bool
        self._membership.own_problem = self._problem
        identity = m.ProxyReport(
            id=replica,
            version=digests.whole(config, environment),
            api=self._api,
            model=self._membership.model,
        )
        self._heartbeat = Heartbeat(self._membership, identity, self._starting)
        await self._heartbeat.admitted()

    async def __del__(self) -> None:
        """Tells the fleet that this replica is leaving. Serve awaits this after the replica's last request."""
        if hasattr(self, "_heartbeat"):
            await self._heartbeat.leave()

    def __serve_build_asgi_app__(self) -> ASGIApp:
        read_key, admin_key = os.environ.get("EPD_READ_KEY"), os.environ.get("EPD_ADMIN_KEY")
        guarded = auth.KeyGuard(
            self._router, self._config.api_keys(), read_key, admin_key, self._in_front, self._tenants
        )
        return route_names.NamedRoutes(latin_headers.Restored(Cors(guarded, self._config.api)), self._router.routes)

    async def exchange(self, method: str, path: str, body: bytes) -> AsyncIterator[tuple[int, bytes]]:
        """Serves one request from a client that `connect(handle)` made, and yields the status with each body chunk.

        Whoever has a Serve handle is inside the cluster, and so counts as the operator and needs no key.
        """
        app = auth.trusting(self._router)
        async with aclosing(inner_call.call(app, method, path, body, self._config.api_key)) as parts:
            async for part in parts:
                yield part

    async def record_autoscaling_stats(self) -> dict[str, float]:
        """Returns the CPU cores that this replica uses. Serve passes them to the policy in `app/proxy_scaling.py`."""
        return {"cores": self._observer.load.cores}

    async def check_health(self) -> None:
        """Raises if this replica cannot serve. Serve replaces a replica whose health check keeps failing."""
        if self._following.done():
            self._following.result()  # raises what made this replica stop following the fleet
        self._require_key_if_fleet_has_one()
        # During the fleet's first start, the heartbeat reports the problem, and the fleet raises it instead.
        if self._membership.members.started and (problem := self._problem()):
            raise DeploymentError(problem)

    def _problem(self) -> str | None:
        """Returns why this replica can never serve a request, or None if it can."""
        if self._starting.done() and not self._starting.cancelled() and (error := self._starting.exception()):
            return str(error) if isinstance(error, DeploymentError) else repr(error)
        return "the output loop of vLLM's API layer has died; see the proxy's log" if self._has_died() else None

    def _require_key_if_fleet_has_one(self) -> None:
        if self._membership.members.guarded and not self._config.api_keys():
            raise DeploymentError(
                "the fleet has VLLM_API_KEY and this proxy replica has not, so it would serve anyone: "
                "set the key in the application's `runtime_env.env_vars`, or on every node"
            )

    async def _answer_fleet(self, message: m.Message, _: Caller) -> m.Message | None:
        if isinstance(message, m.FindMedia):
            return self._media_cache.whereabouts(message.name)
        if isinstance(message, m.GetTenantUses):
            return self._tenants.own_use()
        if isinstance(message, m.MediaAliases):
            self._media_cache.aliases.learn(message.items)
            return None
        if isinstance(message, m.Drain):  # the reply tells the fleet that this replica is done with the worker
            while self._membership.view.may_use(message.worker):
                await asyncio.sleep(0.1)
            return None
        if isinstance(message, m.Sync):
            while max((event.id for event in self._membership.members.events), default=0) < message.event:
                await self._membership.changed()
            return None
        return await self._observer.answer(message)

    async def _start(self) -> ASGIApp:
        try:
            return await self._build()
        except Exception:
            logger.exception("vLLM's API layer did not start")
            raise

    async def _build(self) -> ASGIApp:
        """Imports and starts vLLM's API layer, and returns it behind the admission guard."""
        config = self._config
        own_keys = [*config.api_keys(), *filter(None, map(os.environ.get, ("EPD_READ_KEY", "EPD_ADMIN_KEY")))]
        if mistakes := [*unset_variables(config.tenants), *shared_keys(config.tenants, own_keys)]:
            raise DeploymentError("; ".join(mistakes))
        if not self._on_loopback and not config.needs_a_key:
            logger.warning("Anyone who can reach this host may use the model: set `api.api_key` or `http_options.host`")
        config.require_same_vllm()  # before vLLM is imported, since an import error would not name the cause
        await asyncio.to_thread(check_libraries, allow_untested_vllm=config.allow_untested_vllm)
        gc.disable()  # the import's objects are never freed, so collecting garbage during it only costs time
        try:
            await asyncio.to_thread(ascend_driver.hide_if_missing)
            front_end = await asyncio.to_thread(importlib.import_module, "ray_epd.app.proxy.vllm_api.build")
        finally:
            gc.freeze()
            gc.enable()
        pipeline, networks = Pipeline(self._membership, config.routing.split), list[Network]()
        parts = self._membership, pipeline, self._observer, self._media_cache, networks
        self._vllm_app, self._has_died = await front_end.start(config, self._api, *parts, self._lifetime)
        self._collecting = asyncio.create_task(garbage.collect())
        guard = Guard(PacedStreams(self._vllm_app), config.limits, len(set(config.api_keys())), self._tenants)

        def follow_config(members: m.Members) -> None:
            """Applies the settings that change without a restart. Running requests keep the limits they began with."""
            if live := members.live:
                guard.limits = self._limits = LimitsConfig.model_validate_json(live.limits)
                pipeline.split, pipeline.targets = live.split, TargetsConfig.model_validate_json(live.targets)
            # If only local clients can reach us, media URLs may point at this machine.
            networks[:] = [*guard.limits.media_networks, *(LOOPBACK if self._on_loopback else ())]

        self._membership.subscribe(follow_config)
        self._reporting = asyncio.create_task(self._tenants.keep_reporting()) if self._tenants else None
        self._measuring = asyncio.create_task(self._observer.load.measure())
        self._sampling = asyncio.create_task(self._observer.verdicts.keep_sampling())
        return guard

    async def _verify(self) -> dict[str, Any]:
        await asyncio.shield(self._starting)
        async with self._verifying:  # one run at a time: runs bypass `limits`, and would skew each other's timings
            live = self._membership.members.live  # a rollout may have changed the config without restarting this proxy
            config = Config.model_validate_json(live.config) if live else self._config
            return await verify(self._vllm_app, self._membership, config)

    async def _forward(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Passes a request that matches none of our routes to vLLM's API layer."""
        if not self._membership.members.started:
            starting = error_response(HTTPStatus.SERVICE_UNAVAILABLE, "The workers are starting; see /epd/status.")
            return await starting(scope, receive, send)
        if problem := self._problem():
            return await error_response(HTTPStatus.SERVICE_UNAVAILABLE, f"This proxy is broken: {problem}")(
                scope, receive, send
            )
        # Starlette sets `router` only if the scope has none yet, and vLLM's app must find its own router there.
        del scope["router"]
        app = self._starting.result() if self._starting.done() else await asyncio.shield(self._starting)
        return await app(scope, receive, send)


def _keep_serves_log_open() -> None:
    """vLLM configures logging as it starts, and Python then closes every handler that the process has.

    A restarted Serve controller asks each replica for the file of its handler, and stops a replica that has none.
    """
    for handler in logging.getLogger("ray.serve").handlers:
        if isinstance(handler, MemoryHandler):
            SERVE_LOG_HANDLER.replace(handler, handler.flush)


def _http_host() -> str | None:
    """Returns the address on which Serve's HTTP proxy listens. Serve has no public way to ask."""
    client = _get_global_client()
    return client.http_config.host if client else None


def _haproxy_listeners() -> list[local_proof.Endpoint]:
    """Returns the addresses on which HAProxy listens, or none if it is off.

    Behind HAProxy, a request's scope shows only the port that HAProxy connected to, not the one that the client used.
    """
    if not (client := haproxy.is_on(os.environ) and _get_global_client()):
        return []
    host, port = client.http_config.host, client.http_config.port
    return [(str(address[0]), port) for *_, address in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)]
