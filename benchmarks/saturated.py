"""Sixteen requests at once, every second one with a new image: ray-epd and one vLLM server, by turns."""

from dataclasses import replace

from benchmarks import lone_speeds
from benchmarks.figures import spread
from benchmarks.load import Load, measure
from benchmarks.mixed import ALL_AT_ONCE
from benchmarks.stacks import both, one_server

ROUNDS = 3
LOAD = Load(requests=16)


def run():
    with both() as (ours, theirs):
        return compare(ours, theirs) | {"lone_on_one_core": on_one_core()}


def on_one_core():
    """Tells `fidelity.py` how much an engine gains from the other cores."""
    with one_server(threads=1) as server:
        return lone_speeds.measure(server)


def compare(ours, theirs, rounds=ROUNDS):
    servers = {"ray-epd": ours, "vllm": theirs}
    runs = {name: [] for name in servers}
    for server in servers.values():
        measure(server.url, server.model, ALL_AT_ONCE, replace(LOAD, requests=4, tokens=8))
    for _ in range(rounds):
        for name, server in servers.items():
            runs[name].append(measure(server.url, server.model, ALL_AT_ONCE, LOAD))
    ratios = [our["tokens_per_s"] / their["tokens_per_s"] for our, their in zip(*runs.values(), strict=True)]
    return runs | {"ratio": spread(ratios), "lone": lone_speeds.measure(theirs)}
