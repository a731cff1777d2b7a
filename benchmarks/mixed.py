"""Text and images at random times, on ray-epd and on each peer in turn, with the same arrivals."""

import json
import sys
from dataclasses import replace

from benchmarks.load import Load, goodput, measure
from benchmarks.stacks import STACKS

RATES = (0.25, 0.5, 0.75, 1, 1.5, 2)
ALL_AT_ONCE = 1000  # requests a second


def run(rates=RATES, repeats=2):
    figures, load = {}, Load()
    for name, stack in STACKS.items():
        with stack() as server:
            measure(server.url, server.model, ALL_AT_ONCE, replace(load, requests=4, tokens=4))
            runs = [measure(server.url, server.model, rate, load, seed) for seed in range(repeats) for rate in rates]
            saturated = measure(server.url, server.model, ALL_AT_ONCE, replace(load, requests=16))
        figures[name] = {"runs": runs, "goodput": goodput(runs), "saturated": saturated}
        print(f"{name}: {json.dumps(figures[name])}", file=sys.stderr, flush=True)
    return figures
