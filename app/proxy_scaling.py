"""The policy by which Serve's autoscaler sets the number of proxy replicas.

It scales by CPU use. Serve's default policy counts open requests, which say little here: a waiting stream costs
nothing, and a large image costs a lot.
"""

from math import ceil
from typing import Any

from ray_epd.configs.schema import ProxyConfig

# The target CPU use of a replica. The rest is headroom for bursts, and for the half minute that a new replica takes to
# start.
_CORES_PER_REPLICA = 0.6


def options(proxy: ProxyConfig) -> dict[str, Any]:
    """The options of the proxy's deployment that set its number of replicas."""
    if not proxy.scales:
        return {"num_replicas": proxy.replicas}
    bounds = {"min_replicas": proxy.replicas, "max_replicas": proxy.max_replicas}
    times = {"metrics_interval_s": 2, "look_back_period_s": 6, "upscale_delay_s": 5, "downscale_delay_s": 300}
    return {"autoscaling_config": {**bounds, **times, "policy": {"policy_function": policy}}}


def policy(context: Any) -> tuple[int, dict[str, Any]]:
    """Returns the number of replicas wanted. It runs in Serve's controller, which applies the bounds and delays."""
    loads = (context.aggregated_metrics or {}).get("cores", {})  # from each replica's `record_autoscaling_stats`
    if not loads:
        return context.target_num_replicas, {}
    return max(1, ceil(sum(loads.values()) / _CORES_PER_REPLICA)), {}
