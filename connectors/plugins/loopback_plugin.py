"""On a private cluster, restricts the ports that vLLM opens in an engine's processes to loopback.

vLLM finds `install` through the entry point in pyproject.toml, and calls it in each of its processes.
"""

import errno
import socket
from collections.abc import Callable
from functools import wraps
from typing import Any

from ray_epd.connectors.transports import loopback
from ray_epd.connectors.upstream.patches.engine import EVENT_PUBLISHER_FACTORY, KV_CONNECTOR_FACTORY, TCP_STORE


def install() -> None:
    if not loopback.on_private_cluster():
        return
    from torch.distributed import TCPStore
    from vllm.distributed.kv_events import EventPublisherFactory
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    TCP_STORE.wrap(TCPStore, _binding_its_host)
    # vLLM's own connectors start Mooncake when they are created, and register the cache only later. So their ports are
    # restricted before any memory can be read through them.
    KV_CONNECTOR_FACTORY.wrap(KVConnectorFactory, _then_restricting)
    EVENT_PUBLISHER_FACTORY.wrap(EventPublisherFactory, _then_restricting)


def _then_restricting(create: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(create)
    def create_and_restrict(*args: Any, **kwargs: Any) -> Any:
        created = create(*args, **kwargs)
        loopback.restrict_listeners()
        return created

    return staticmethod(create_and_restrict)


def _binding_its_host(start: Callable[..., None]) -> Callable[..., None]:
    """Wraps `TCPStore.__init__` so that a store is handed a socket that is bound to its host."""

    def start_on_loopback(
        store: Any,
        host_name: str,
        port: int,
        world_size: int | None = None,
        is_master: bool = False,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        if is_master and kwargs.get("master_listen_fd") is None:
            try:
                family = socket.AF_INET6 if ":" in host_name else socket.AF_INET
                listener = socket.create_server((host_name, port), family=family)
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
                # A `multi_tenant` store shares the server of an earlier one, which may have started before `install`.
                loopback.restrict_listeners()
            else:
                port, kwargs["master_listen_fd"] = listener.getsockname()[1], listener.detach()
        start(store, host_name, port, world_size, is_master, *args, **kwargs)

    return start_on_loopback
