"""How near a large disk comes to an unbounded cache: `python -m benchmarks.disk_hits TRACE...`.

One node's production pool and disk tier serve a worker that has no cache of its own, at the trace's times. The disk
holds no data, and takes the time of one SSD. A hybrid model has its states where `docs/caching.md` says.
"""

import asyncio
import json
import sys
from contextlib import ExitStack
from itertools import takewhile
from pathlib import Path

from benchmarks import results
from benchmarks.replay import BLOCK, KV_BYTES, STATE_BYTES
from ray_epd.app.planner.logs import reader
from ray_epd.app.planner.simulator.simulation_config import Disk
from ray_epd.app.planner.simulator.timed.disk import TimedDisk
from ray_epd.app.planner.simulator.timed.links import Network
from ray_epd.app.proxy.routing.cache_index import CacheIndex
from ray_epd.connectors.layout.prefix_keys import CacheSpec, Group, Hashing
from ray_epd.connectors.pool.disk.tier import DiskTier
from ray_epd.connectors.pool.pool import Pool

POOL_BYTES, DISK = 64 << 30, Disk(16 << 40)
_KV, _STATE = Group(0, BLOCK, None, KV_BYTES), Group(1, BLOCK, 1, STATE_BYTES)
MODELS = {"full attention": (_KV,), "hybrid": (_KV, _STATE)}
_TOKEN_S = 1e-4


def unbounded(arrivals):
    """Every prefix that has been seen is a hit, which for a hybrid model would take a state at every block."""
    seen, hits = set(), 0
    for arrival in arrivals:
        hits += BLOCK * len(list(takewhile(seen.__contains__, arrival.hashes[: (arrival.prompt - 1) // BLOCK])))
        seen.update(arrival.hashes)
    return hits


async def with_disk(arrivals, groups):
    spec, pool, index, hits = CacheSpec(Hashing(BLOCK, ""), groups), Pool(POOL_BYTES), CacheIndex(), 0
    disk, holder, loop = DiskTier(pool, TimedDisk(DISK), DISK.size), index.join(), asyncio.get_running_loop()

    async def follow():
        async for held, gone in disk.feed.changes():
            index.update(holder, held, gone)

    async def serve(user, hashes, tokens):
        nonlocal hits
        match = index.match(spec, hashes, tokens - 1)
        hit, end = match.tokens.get(holder, 0), len(hashes) * BLOCK
        with ExitStack() as held:
            keys = spec.keys(hashes[: hit // BLOCK], hit) if hit else []
            found = pool.borrow(held, keys, user)
            found |= (await disk.read(held, [key for key in keys if key not in found], user)).entries
        hits += (hit := hit * (len(found) == len(keys)))
        ends = [(_KV, n) for n in range(hit + BLOCK, end + 1, BLOCK)]
        ends += [(group, n) for group in spec.sparse for n in sorted({match.shared, end}) if n > hit]
        pages = [spec.page(*at, tokens, lambda n: hashes[n // BLOCK - 1]) for at in ends]
        with ExitStack() as held:
            for key, entry in pool.reserve(held, spec.shapes(pages, _TOKEN_S), user, optional=True).items():
                pool.publish(key, entry)

    background, requests = [loop.create_task(disk.run()), loop.create_task(follow())], []
    for serial, arrival in enumerate(arrivals):
        await asyncio.sleep(arrival.at - loop.time())
        requests.append(loop.create_task(serve(str(serial), arrival.hashes, arrival.prompt)))
    await asyncio.gather(*requests)
    for task in background:
        task.cancel()
    return hits


def run(*paths):
    rows = []
    for path in paths:
        arrivals = reader.read(path).arrivals
        tokens = sum(arrival.prompt for arrival in arrivals)
        for name, groups in MODELS.items():
            hits = (network := Network()).run_until_complete(with_disk(arrivals, groups))
            network.finish()
            shares = {"hits": round(hits / tokens, 4), "unbounded": round(unbounded(arrivals) / tokens, 4)}
            rows.append({"trace": Path(path).name.partition(".")[0], "model": name, **shares})
    return rows


if __name__ == "__main__":
    figures = run(*sys.argv[1:])
    print(f"{results.save('disk_hits', figures)}: {json.dumps(figures)}")
