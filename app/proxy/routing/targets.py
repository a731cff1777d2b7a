"""The latency targets of one request: those of the config, or else ones that follow from the fleet's speeds. Pure."""

from collections.abc import Mapping

from ray_epd.app.proxy.routing.route import Demand, Targets
from ray_epd.app.proxy.routing.snapshot import Snapshot
from ray_epd.configs.schema import ROLES, Role, TargetsConfig
from ray_epd.connectors.messages import Speeds

_SLOWDOWN = 5.0  # against an idle fleet, which the default targets allow
_SHORTEST_GAP_S = 0.05  # nobody reads faster
_GAPS_TO_FIRST_TOKEN = 20  # the least that the default allows, however short the prompt


def of(demand: Demand, config: TargetsConfig, fleet: Snapshot) -> Targets:
    generators = fleet.workers["decode"] or fleet.workers["prefill"]
    speeds = min((worker.speeds for worker in generators), key=lambda speeds: speeds.step, default=Speeds())
    encoder, prefill = (next((w.speeds for w in fleet.workers[role]), speeds) for role in ROLES[:2])
    embeddings = sum(item.embeddings for item in demand.items)
    return of_sizes(demand.tokens, embeddings, config, {"encoder": encoder, "prefill": prefill, "decode": speeds})


def of_sizes(tokens: int, embeddings: int, config: TargetsConfig, speeds: Mapping[Role, Speeds]) -> Targets:
    usual_gap = max(_SHORTEST_GAP_S, _SLOWDOWN * speeds["decode"].step_seconds(1, 0))
    alone = speeds["prefill"].prompt_seconds(tokens) + speeds["encoder"].embedding * embeddings
    first_token = config.first_token or max(_GAPS_TO_FIRST_TOKEN * usual_gap, _SLOWDOWN * alone)
    return Targets(first_token, config.token_gap or usual_gap)
