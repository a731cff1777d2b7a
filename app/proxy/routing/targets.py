"""Computes a request's SLO: the config's targets, or defaults that follow from the fleet's speeds. Pure."""

from collections.abc import Mapping

from ray_epd.app.proxy.routing.route import Demand, Targets
from ray_epd.app.proxy.routing.snapshot import Snapshot
from ray_epd.configs.schema import ROLES, Role, TargetsConfig
from ray_epd.connectors.messages import Speeds

_SLOWDOWN = 5.0  # the default targets allow this many times the latency of an idle fleet
_MIN_ITL_S = 0.05  # the floor of the default ITL target, since nobody reads faster
_MIN_TTFT_IN_ITLS = 20  # the floor of the default TTFT target, as a multiple of the default ITL target


def of(demand: Demand, config: TargetsConfig, fleet: Snapshot) -> Targets:
    generators = fleet.workers["decode"] or fleet.workers["prefill"]
    speeds = min((worker.speeds for worker in generators), key=lambda speeds: speeds.step, default=Speeds())
    encoder, prefill = (next((w.speeds for w in fleet.workers[role]), speeds) for role in ROLES[:2])
    embeddings = sum(item.embeddings for item in demand.items)
    return of_sizes(demand.tokens, embeddings, config, {"encoder": encoder, "prefill": prefill, "decode": speeds})


def of_sizes(tokens: int, embeddings: int, config: TargetsConfig, speeds: Mapping[Role, Speeds]) -> Targets:
    default_itl_s = max(_MIN_ITL_S, _SLOWDOWN * speeds["decode"].step_seconds(1, 0))
    idle_ttft_s = speeds["prefill"].prompt_seconds(tokens) + speeds["encoder"].embedding * embeddings
    first_token = config.first_token or max(_MIN_TTFT_IN_ITLS * default_itl_s, _SLOWDOWN * idle_ttft_s)
    return Targets(first_token, config.token_gap or default_itl_s)
