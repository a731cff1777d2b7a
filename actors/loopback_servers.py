"""Moves the servers that Ray Serve would start on all interfaces to loopback. Importing this module does that.

On a private cluster, each Ray worker imports it as it starts (RAY_preload_python_modules), and waits for it. So of our
code it imports only the entries of its patches, which are light and need no vLLM.
"""

import os
from collections.abc import Callable
from functools import wraps
from typing import Any

from grpc.aio._server import Server  # type: ignore[import-untyped]
from ray._private.authentication import http_token_authentication as ray_http

from ray_epd.connectors.upstream.patches import ray_serve as patches

_HOST = "127.0.0.1"


def _on_loopback(add_port: Callable[..., int]) -> Callable[..., int]:
    @wraps(add_port)
    def add_port_on_loopback(server: Any, address: str, *args: Any, **kwargs: Any) -> int:
        host, _, port = address.rpartition(":")
        return add_port(server, f"{_HOST}:{port}" if host in ("[::]", "0.0.0.0") else address, *args, **kwargs)

    return add_port_on_loopback


def _metrics_on_loopback(start: Callable[..., Any]) -> Callable[..., Any]:
    def start_on_loopback(port: int, app: Any, addr: str = _HOST, reuse_port: bool = False) -> Any:
        return start(port, app, _HOST, reuse_port)

    return start_on_loopback


if "RAY_EPD_CLUSTER" in os.environ:
    patches.GRPC_INSECURE_PORT.wrap(Server, _on_loopback)
    patches.GRPC_SECURE_PORT.wrap(Server, _on_loopback)
    patches.HAPROXY_METRICS_SERVER.wrap(ray_http, _metrics_on_loopback)
