"""Declares our Serve deployments, with their options: an application's fleet and proxy, and the gateway."""

import logging
import os
from typing import Any

import ray
from ray import serve

from ray_epd.actors.control.reconciler import DRAIN_LIMIT_S
from ray_epd.actors.control.serve_sync import NO_USER_CONFIG
from ray_epd.actors.fleet.deployment import Fleet
from ray_epd.app import proxy_scaling
from ray_epd.app.gateway.deployment import Gateway
from ray_epd.app.proxy.http.proxy import Proxy
from ray_epd.configs import digests
from ray_epd.configs.file import FLEET, PROXY
from ray_epd.configs.platform.gateway import GATEWAY, GatewayConfig
from ray_epd.configs.platform.tenants import key_variables
from ray_epd.configs.schema import Config
from ray_epd.configs.vllm_args import installed_vllm
from ray_epd.connectors.upstream.registry import check_libraries

logger = logging.getLogger(__name__)

# By default Serve runs a replica's code on a second thread, which every token would have to cross. The proxy does not
# block its event loop, so it can share Serve's.
_ON_SERVES_THREAD = {"RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0"}
# Serve replaces a dead replica at once, and an unresponsive one after three health checks in a row have timed out. A
# check queues behind the replica's requests, so a short timeout would mistake a burst on busy cores for a hang.
_HEALTH_CHECK_TIMEOUT_S = 15
# A proxy's connections end with its node, so Ray uses a spot node only if no other has room.
OFF_SPOT_NODES = {"label_selector": {"ray.io/market-type": "!spot"}, "fallback_strategy": [{"label_selector": {}}]}
_KEY_VARIABLES = ("VLLM_API_KEY", "EPD_READ_KEY", "EPD_ADMIN_KEY")


def bind(config: Config) -> serve.Application:
    check_libraries(allow_untested_vllm=config.allow_untested_vllm)
    if not (vllm := installed_vllm()).is_tested:
        logger.warning("vLLM %s is untested: run `epd verify` before you rely on its answers", vllm.version)
    if config.api.get("api_key") and logging.getLogger("ray.serve").isEnabledFor(logging.INFO):
        logger.warning("Ray Serve has just logged `args`, with `api.api_key`. Set VLLM_API_KEY instead")
    is_written = any(len(tenant.keys) > len(tenant.variables) for tenant in config.tenants.values())
    if is_written and logging.getLogger("ray.serve").isEnabledFor(logging.INFO):
        logger.warning("Ray Serve has just logged `args`, with the tenants' keys. Set its `log_level` to WARNING")
    environment = digests.digest(dict(ray.get_runtime_context().runtime_env) if ray.is_initialized() else {})
    fleet = serve.deployment(
        Fleet,
        name=FLEET,
        ray_actor_options={"num_cpus": 0, **OFF_SPOT_NODES},
        user_config=NO_USER_CONFIG,
        max_surge_percent=100,  # the old control plane keeps running if the new one cannot start
        health_check_period_s=2,
        health_check_timeout_s=_HEALTH_CHECK_TIMEOUT_S,
        graceful_shutdown_wait_loop_s=0,
        graceful_shutdown_timeout_s=2,
    )
    proxy = serve.deployment(
        serve.ingress()(Proxy),
        name=PROXY,
        **proxy_scaling.options(config.proxy),
        ray_actor_options={"num_cpus": 0.1, **OFF_SPOT_NODES, **_proxy_environment()},
        max_ongoing_requests=100_000,  # vLLM's engines queue; Serve's default of 5 would starve them
        max_surge_percent=100,  # old replicas serve until the new ones do
        graceful_shutdown_timeout_s=DRAIN_LIMIT_S,  # Serve's default of 20 s would cut streams
        health_check_period_s=2,
        health_check_timeout_s=_HEALTH_CHECK_TIMEOUT_S,
    )
    keys = {name: key for name in (*_KEY_VARIABLES, *key_variables(config.tenants)) if (key := os.environ.get(name))}
    application: serve.Application = proxy.bind(config, keys, environment, fleet.bind(config, environment))
    return application


def bind_gateway(config: GatewayConfig) -> serve.Application:
    gateway = serve.deployment(
        serve.ingress()(Gateway),
        name=GATEWAY,
        ray_actor_options={"num_cpus": 0.1, **OFF_SPOT_NODES, **_proxy_environment()},
        max_ongoing_requests=100_000,  # each application has its own `limits`
        max_surge_percent=100,  # when the shares change, old replicas serve until the new ones do,
        graceful_shutdown_timeout_s=DRAIN_LIMIT_S,  # and then finish their streams
        health_check_period_s=2,
        health_check_timeout_s=_HEALTH_CHECK_TIMEOUT_S,
    )
    application: serve.Application = gateway.bind(config)
    return application


def _proxy_environment() -> dict[str, Any]:
    """Returns the proxy's `runtime_env` option: the application's, plus `_ON_SERVES_THREAD`.

    A deployment's own `runtime_env` replaces the application's, so ours must contain that one. Serve calls `build`
    within the application's environment, so Ray's runtime context has it. A driver that has not joined Ray yet has no
    such context, and then no option is set.
    """
    if not ray.is_initialized():
        return {}
    environment = dict(ray.get_runtime_context().runtime_env)
    return {"runtime_env": environment | {"env_vars": _ON_SERVES_THREAD | environment.get("env_vars", {})}}
