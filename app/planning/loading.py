"""How much of each role's capacity some requests take, by arithmetic alone. Pure.

An engine with a single stream is busy all the time, so being busy says little about how much more it could do.
"""

from collections.abc import Mapping, Sequence
from itertools import takewhile

from ray_epd.actors.autoscale import capacity
from ray_epd.app.planning.blueprint import Blueprint
from ray_epd.app.planning.workload import BLOCK, Arrival
from ray_epd.configs.schema import Role
from ray_epd.connectors.messages.traffic import Traffic


def traffic_of(arrivals: Sequence[Arrival], cached_share: float | None = None) -> Traffic:
    """Without a `cached_share` of the prompts, caches are taken to forget nothing."""
    seen: set[str] = set()
    tokens = pairs = 0.0
    for arrival in arrivals:
        if cached_share is None:
            cached: float = BLOCK * len(list(takewhile(seen.__contains__, arrival.hashes)))
            seen.update(arrival.hashes)
        else:
            cached = cached_share * arrival.prompt
        tokens += arrival.prompt - cached
        pairs += (arrival.prompt**2 - cached**2) / 2
    return Traffic(
        requests=len(arrivals),
        items=sum(len(arrival.pictures) for arrival in arrivals),
        embeddings=sum(sum(arrival.pictures) for arrival in arrivals),
        tokens=tokens,
        pairs=pairs,
        generated=sum(arrival.answer for arrival in arrivals),
        context=sum(arrival.answer * (arrival.prompt + arrival.answer / 2) for arrival in arrivals),
    )


def by_role(fleet: Blueprint, workers: Mapping[Role, float], traffic: Traffic, seconds: float) -> dict[Role, float]:
    """The share that each role's own work fills. The work of a role with no workers falls to the next."""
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


def proxy_cores(fleet: Blueprint, traffic: Traffic, seconds: float) -> float:
    costs, text = fleet.proxies, max(0.0, traffic.tokens - traffic.embeddings)  # less than all, if some is cached
    prompts = costs.request * traffic.requests + costs.picture * traffic.items + costs.text_token * text
    return (prompts + costs.token * traffic.generated) / seconds
