"""Tells the proxies the fleet's address, through Ray's key-value store.

A Serve handle would not do: it answers only once the fleet has started, and that start waits for a proxy.
"""

import msgspec
from ray.experimental import internal_kv

from ray_epd.configs.schema import Config
from ray_epd.connectors.messages import Address

_NAMESPACE = "ray-epd"


def publish(application: str, config: Config, fleet: Address) -> None:
    entry = msgspec.msgpack.encode((config.generation, fleet))
    internal_kv._internal_kv_put(application, entry, namespace=_NAMESPACE)


def find(application: str, config: Config) -> Address | None:
    """None until a fleet with the same config has published its address."""
    if entry := internal_kv._internal_kv_get(application, namespace=_NAMESPACE):
        generation, fleet = msgspec.msgpack.decode(entry, type=tuple[str, Address])
        if generation == config.generation:
            return fleet
    return None
