"""How much of each role's capacity some requests take, by arithmetic alone. Pure.

This differs from the time that a role is busy. An engine that decodes a single request is busy all the time, although
it could serve many more.
"""

from collections.abc import Mapping, Sequence
from itertools import takewhile

from ray_epd.actors.autoscale import capacity
from ray_epd.app.planner.simulator.simulation_config import SimulationConfig
from ray_epd.app.planner.simulator.workload import BLOCK, Arrival
from ray_epd.configs.schema import Role
from ray_epd.connectors.messages.traffic import Traffic


def traffic_of(arrivals: Sequence[Arrival], cached_share: float | None = None) -> Traffic:
    """Sums up the requests' work.

    `cached_share` is the share of each prompt that is cached. If it is None, a prefix counts as cached whenever an
    earlier request had it, as if caches never evicted.
    """
    seen: set[str] = set()
    seen_images: set[int] = set()
    tokens = pairs = items = embeddings = 0.0
    for arrival in arrivals:
        if cached_share is None:
            cached: float = BLOCK * len(list(takewhile(seen.__contains__, arrival.hashes)))
            seen.update(arrival.hashes)
        else:
            cached = cached_share * arrival.prompt
        tokens += arrival.prompt - cached
        pairs += (arrival.prompt**2 - cached**2) / 2
        for start, size, image in arrival.placed_images():
            if start + size > cached and image not in seen_images:
                items, embeddings = items + 1, embeddings + size
            if image is not None:
                seen_images.add(image)
    return Traffic(
        requests=len(arrivals),
        items=items,
        embeddings=embeddings,
        tokens=tokens,
        pairs=pairs,
        generated=sum(arrival.answer for arrival in arrivals),
        context=sum(arrival.answer * (arrival.prompt + arrival.answer / 2) for arrival in arrivals),
    )


def by_role(
    fleet: SimulationConfig, workers: Mapping[Role, float], traffic: Traffic, seconds: float
) -> dict[Role, float]:
    """Returns each role's utilisation. The work of a role with no workers counts for the next stage's role."""
    supply, splits = fleet.supply, fleet.supply.split != "never"
    filled, shares = capacity.filled(traffic, seconds, supply), dict[Role, float]()
    if splits and workers.get("encoder"):
        shares["encoder"], traffic = filled["encoder"] / workers["encoder"], traffic._replace(embeddings=0)
    if splits and workers.get("prefill"):
        media = traffic.embeddings * fleet.kind("prefill").speeds.embedding / seconds
        return shares | {
            "prefill": (filled["prefill"] + media) / workers["prefill"],
            "decode": filled["decode"] / workers["decode"],
        }
    return shares | {"decode": capacity.filled_unsplit(traffic, seconds, supply) / workers["decode"]}


def proxy_seconds(fleet: SimulationConfig, arrivals: Sequence[Arrival]) -> float:
    """Returns the CPU seconds that these requests cost the proxies."""
    return sum(fleet.api_layer.preparing(arrival) + fleet.proxies.token * arrival.answer for arrival in arrivals)
