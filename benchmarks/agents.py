"""Simulates agents' sessions on eight H100s: `python -m benchmarks.agents TRACE`. See docs/sessions.md.

It compares each ratio of roles with the unsplit fleet, and finds how many sessions each stack can serve.
"""

import json
import sys
import tempfile
from dataclasses import replace
from functools import cache, partial
from multiprocessing import Pool

from benchmarks import results
from benchmarks.emulated import model_folder, models
from ray_epd.app.planner.load import OfferedLoad
from ray_epd.app.planner.logs import reader
from ray_epd.app.planner.simulator.simulation_config import Disk
from ray_epd.app.planner.simulator.simulator import simulate
from ray_epd.app.planner.sources import Estimate
from ray_epd.configs.schema import parse

WORKERS, TARGETS, GOOD_SHARE = 4, {"first_token": 5.0, "token_gap": 0.1}, 0.9
SESSIONS = 32, 96, 192
HOST_BYTES, DISK_BYTES = 512 << 30, 8 << 40
DISKS = {"one SSD": 6e9, "four SSDs": 24e9}  # bytes a second
CHUNKS = 512, 640, 768, 1024, 2048  # the plain replicas' `max_num_batched_tokens`
_STEP = 8  # sessions; the resolution of a capacity
_PROXY_CORES = 16  # for both stacks, so that neither is limited by tokenizing
_REPEAT_AFTER_S = 7.0


@cache
def _recorded(path):
    return [arrival for arrival in reader.read(path).arrivals if arrival.session is not None]


def first_sessions(path, count):
    """Beyond the trace's own, sessions are copies that share no prefix with their originals."""
    recorded, arrivals = _recorded(path), []
    sessions = 1 + max(arrival.session for arrival in recorded)
    for copy in range(-(-count // sessions)):
        for arrival in recorded:
            if (session := arrival.session + copy * sessions) < count:
                hashes = tuple(f"{copy:x}{name[1:]}" for name in arrival.hashes)
                arrivals.append(
                    arrival._replace(at=arrival.at + copy * _REPEAT_AFTER_S, session=session, hashes=hashes)
                )
    return OfferedLoad(sorted(arrivals, key=lambda arrival: arrival.at))


def serve(path, model, sessions, *, prefill=0, host_bytes=2 << 30, disk_speed=None, plain_chunk=None, least=0.0):
    load, engine = first_sessions(path, sessions), {"tensor_parallel_size": 2, "max_num_batched_tokens": plain_chunk}
    roles = {"encoder": {"replicas": 0}, "prefill": {"replicas": prefill}, "decode": {"replicas": WORKERS - prefill}}
    config = parse({"model": model, "engine": {k: v for k, v in engine.items() if v}, "targets": TARGETS, **roles})
    fleet = Estimate("H100", config).simulation_config(config, load)
    fleet = replace(fleet, pool_bytes=host_bytes, proxies=replace(fleet.proxies, cores=_PROXY_CORES))
    if plain_chunk:
        fleet = replace(fleet, split="plain", offload_bytes=host_bytes // WORKERS)
    found = simulate(
        replace(fleet, disk=disk_speed and Disk(DISK_BYTES, disk_speed)), load.arrivals, give_up_below=least
    )
    figures = {"within_targets": found.within_targets, "hits": found.cached_share}
    figures |= {"median_ttft_s": found.first_token.p50, "p99_ttft_s": found.first_token.p99}
    return {"sessions": sessions, **{name: round(value, 3) for name, value in figures.items()}}


def capacity(serving, start):
    """Walks from `start` in growing and then shrinking steps. Returns the largest run that was within targets."""
    low, high, best, sessions, step = 0, None, None, start, _STEP
    while high is None or high - low > _STEP:
        found = serving(sessions, least=GOOD_SHARE)
        if found["within_targets"] >= GOOD_SHARE:
            low, best = sessions, found
        else:
            high = sessions
        step *= 2
        sessions = low + step if high is None else max(high - step, (low + high) // 2 // _STEP * _STEP)
    return best or {"sessions": 0}


def _call(work):
    return work()


def run(path):
    with tempfile.TemporaryDirectory() as folder, Pool() as pool:
        serving = partial(serve, path, model_folder.write_config(models.QWEN3_30B_A3B, folder))
        plains = [partial(serving, host_bytes=HOST_BYTES, plain_chunk=chunk) for chunk in CHUNKS]
        tried = dict(zip(CHUNKS, pool.map(_call, [partial(capacity, one, 96) for one in plains]), strict=True))
        chunk = max(tried, key=lambda chunk: tried[chunk]["sessions"])
        plain, ours = tried[chunk]["sessions"], partial(serving, prefill=WORKERS // 2, host_bytes=HOST_BYTES)
        stacks = {f"a disk of {name}": (partial(ours, disk_speed=speed), 2) for name, speed in DISKS.items()}
        stacks["no disk"] = ours, 1.5
        searches = [partial(capacity, one, int(plain * times) // _STEP * _STEP) for one, times in stacks.values()]
        cases = [(sessions, prefill) for sessions in SESSIONS[::-1] for prefill in range(WORKERS)]
        found = pool.map(_call, searches + [partial(serving, sessions, prefill=n) for sessions, n in cases], 1)
    return {
        "plain": {"chunk": chunk, **tried[chunk]},
        "ours": dict(zip(stacks, found, strict=False)),
        "ratios": [{"prefill": n, **figures} for (_, n), figures in zip(cases, found[len(stacks) :], strict=True)],
    }


if __name__ == "__main__":
    figures = run(sys.argv[1])
    print(f"{results.save('agents', figures)}: {json.dumps(figures)}")
