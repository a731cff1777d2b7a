"""One routing decision for 256 workers and a prompt of 32k tokens, of which each holds another share."""

import random
import time
from statistics import median

from ray_epd.app.proxy.routing import policy
from ray_epd.app.proxy.routing.load import FleetView
from ray_epd.app.proxy.routing.route import Demand
from ray_epd.connectors import messages as m
from ray_epd.connectors.layout.prefix_keys import CacheSpec, Group, Hashing

WORKERS, NODES, TOKENS = 256, 32, 32_768
MODELS = {
    "full attention, blocks of 16": (Group(0, 16, None, 1 << 20),),
    "sliding window, blocks of 16": (Group(0, 16, None, 1 << 20), *(Group(n, 16, 8, 1 << 20) for n in (1, 2))),
    "GDN, blocks of 512": (Group(0, 512, None, 12 << 20), *(Group(n, 512, 1, 12 << 20) for n in (1, 2, 3))),
}


def run():
    return {
        name: _measure(CacheSpec(Hashing(groups[0].block, ""), groups, "n", True)) for name, groups in MODELS.items()
    }


def _measure(spec):
    rng, view = random.Random(0), FleetView()
    workers = [
        m.Member(
            id=str(n),
            role=("prefill", "decode")[n % 2],
            state="ready",
            node=str(n // 8),
            address=m.Address("", n, ""),
            cache=spec,
        )
        for n in range(WORKERS)
    ]
    view.update(
        m.Members(
            workers=tuple(workers),
            connectors=tuple(m.ConnectorInfo("", str(n), 0, m.Address("p", n, "")) for n in range(NODES)),
        )
    )
    hashes = [rng.randbytes(8).hex() for _ in range(TOKENS // spec.block)]
    for holder in view.holders.values():
        view.index.update(holder, spec.keys(hashes, rng.randrange(TOKENS * 7 // 8) // spec.block * spec.block), ())
    for worker in view.workers.values():
        worker.tokens, worker.jobs = rng.randrange(10_000), rng.randrange(50)
    demand, seconds = Demand(TOKENS, {"image": 1 << 20}, hashes=lambda _: hashes), []
    for _ in range(500):
        began = time.perf_counter()
        route = policy.choose(demand, "auto", view.snapshot())
        seconds.append(time.perf_counter() - began)
    assert route.prefill and route.prompt.cached > TOKENS // 2
    return {"median_ms": round(median(seconds) * 1000, 3), "p99_ms": round(sorted(seconds)[-5] * 1000, 3)}
