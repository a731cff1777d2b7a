"""Replays a trace through the production routing and eviction code: `python -m benchmarks.replay TRACE [--json]`.

Each line of the trace has `timestamp` (ms), `input_length` and `hash_ids`, one id for each 512 tokens of the prompt.
Engines are modelled: an LRU cache of blocks, and a queue that is served at a constant speed.
"""

import argparse
import json
from collections import OrderedDict
from contextlib import ExitStack
from heapq import heappop, heappush
from itertools import takewhile
from pathlib import Path

from ray_epd.app.proxy.routing import policy
from ray_epd.app.proxy.routing.cache_index import CacheIndex
from ray_epd.app.proxy.routing.load import FleetView
from ray_epd.app.proxy.routing.route import Demand
from ray_epd.connectors import messages as m
from ray_epd.connectors.layout.prefix_keys import CacheSpec, Group, Hashing
from ray_epd.connectors.pool.pool import Pool

BLOCK, WORKERS, WORKER_BLOCKS = 512, 8, 2048
KV_BYTES, STATE_BYTES, SIZES_GIB = 12 << 20, 38 << 20, (32, 64, 128)
UTILISATION = 0.7  # of the workers, if nothing were cached


def read(path):
    lines = sorted((json.loads(line) for line in Path(path).read_text().splitlines() if line.strip()), key=_arrival)
    return [(_arrival(line), line["input_length"], [f"{i:016x}" for i in line["hash_ids"]]) for line in lines]


def _arrival(line):
    return line["timestamp"] / 1000


def full_attention(trace, utilisation=UTILISATION):
    total = sum(tokens for _, tokens, _ in trace)
    token_s = utilisation * WORKERS * max(trace[-1][0] - trace[0][0], 1) / total
    spec = CacheSpec(Hashing(BLOCK, ""), (Group(0, BLOCK, None),))
    view = FleetView()
    members = [
        m.Member(id=str(n), role="decode", state="ready", address=m.Address("", n, ""), cache=spec)
        for n in range(WORKERS)
    ]
    view.update(m.Members(workers=tuple(members)))
    for worker in view.workers.values():
        worker.speeds = m.Speeds(token=token_s)
    caches = {name: OrderedDict() for name in view.workers}
    free_at, computed, running = dict.fromkeys(caches, 0.0), dict.fromkeys(caches, 0), []
    for serial, (now, tokens, hashes) in enumerate(trace):
        while running and running[0][0] <= now:
            heappop(running)[2].close()
        demand = Demand(tokens, hashes=lambda _, hashes=hashes: hashes)
        plan = policy.choose(demand, "auto", view.snapshot()).prompt
        name, holder = plan.worker.member.id, plan.worker.holder
        keys = [f"/0/{digest}" for digest in hashes]
        work = tokens - min(tokens, BLOCK * len(list(takewhile(caches[name].__contains__, keys))))
        view.index.update(holder, keys, _touch(caches[name], dict.fromkeys(reversed(keys), 1), WORKER_BLOCKS))
        computed[name] += work
        free_at[name] = max(free_at[name], now) + work * token_s
        booking = ExitStack()
        booking.enter_context(view.booked(plan.worker, tokens=tokens - plan.cached, jobs=1))
        heappush(running, (free_at[name], serial, booking))
    work = sum(computed.values())
    return {"hit_rate": 1 - work / total, "busiest_over_mean": max(computed.values()) * WORKERS / work}


def _touch(cache, sizes, capacity):
    """Returns what an LRU cache evicts. It keeps its total size as an attribute."""
    for key, size in sizes.items():
        cache.size = getattr(cache, "size", 0) + size - cache.pop(key, 0)
        cache[key] = size
    evicted = []
    while getattr(cache, "size", 0) > capacity:
        key, size = cache.popitem(last=False)
        cache.size -= size
        evicted.append(key)
    return evicted


def hybrid_lru(trace, capacity):
    """vLLM's rule: states at the ends of prompts and where a prompt leaves cached KV, all evicted by LRU."""
    cache, hits = OrderedDict(), 0
    for _, tokens, hashes in trace:
        hashes = hashes[: (tokens - 1) // BLOCK]  # noqa: PLW2901
        shared = len(list(takewhile(cache.__contains__, hashes)))
        hit = next((n for n in range(shared, 0, -1) if ("state", hashes[n - 1]) in cache), 0)
        hits += hit * BLOCK
        used = {}
        for n in range(len(hashes), 0, -1):  # vLLM frees a request's last block first
            if n in (hit, shared, len(hashes)):
                used["state", hashes[n - 1]] = STATE_BYTES
            used[hashes[n - 1]] = KV_BYTES
        _touch(cache, used, capacity)
    return hits / sum(tokens for _, tokens, _ in trace)


def hybrid_ours(trace, capacity):
    """One pool, used as a worker with no cache of its own would use it."""
    kv, state = Group(0, BLOCK, None, KV_BYTES), Group(1, BLOCK, 1, STATE_BYTES)
    spec, pool, index, hits = CacheSpec(Hashing(BLOCK, ""), (kv, state)), Pool(capacity), CacheIndex(), 0
    holder = index.join()
    pool.feed.update = lambda added=(), removed=(): index.update(holder, added, removed)
    for serial, (_, tokens, hashes) in enumerate(trace):
        match = index.match(spec, hashes, tokens - 1)
        hit, end = match.tokens.get(holder, 0), min((tokens - 1) // BLOCK, len(hashes)) * BLOCK
        hits += hit
        with ExitStack() as held:
            pool.borrow(held, spec.keys(hashes, hit) if hit else (), str(serial))
        ends = [(kv, n) for n in range(hit + BLOCK, end + 1, BLOCK)]
        ends += [(state, n) for n in sorted({match.shared, end}) if n > hit]
        pages = [spec.page(*at, tokens, lambda n, hashes=hashes: hashes[n // BLOCK - 1]) for at in ends]
        with ExitStack() as held:
            for key, entry in pool.reserve(held, spec.shapes(pages, 1e-4), str(serial), optional=True).items():
                pool.publish(key, entry)
    return hits / sum(tokens for _, tokens, _ in trace)


def run(path):
    trace = read(path)
    hybrid = {
        str(size): {"ours": hybrid_ours(trace, size << 30), "lru": hybrid_lru(trace, size << 30)} for size in SIZES_GIB
    }
    return {"requests": len(trace), "full_attention": full_attention(trace), "hybrid": hybrid}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    result = run(options.trace)
    if options.json:
        print(json.dumps(result))
    else:
        full = result["full_attention"]
        print(f"full attention: {full['hit_rate']:.1%} hit, busiest worker {full['busiest_over_mean']:.3f} of the mean")
        for size, rates in result["hybrid"].items():
            print(f"hybrid, {size} GiB: {rates['ours']:.1%} hit; vLLM's rule {rates['lru']:.1%}")
