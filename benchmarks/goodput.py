"""Simulated goodput on H100s, ours against plain replicas and a fixed split: `python -m benchmarks.goodput TRACE`.

Goodput is the highest rate at which 90% of the requests are within both targets. The trace's first requests are
replayed with time compressed. Each baseline gets the best settings that a search finds. See docs/simulator.md.
"""

import argparse
import json
from dataclasses import replace
from itertools import permutations
from pathlib import Path
from statistics import fmean

from benchmarks import results
from ray_epd.app.planner.logs import reader
from ray_epd.app.planner.simulator import workload
from ray_epd.app.planner.simulator.simulation_config import Proxies, SimulationConfig, Workers
from ray_epd.app.planner.simulator.simulator import simulate
from ray_epd.configs.schema import ROLES, TargetsConfig
from ray_epd.connectors.messages import Speeds

GOOD_SHARE = 0.9
TARGETS = TargetsConfig(first_token=2.0, token_gap=0.1)
CHUNKS = (*range(256, 4097, 256), 8192)  # plain vLLM's `max_num_batched_tokens`
LOWEST = 0.05  # of the ceiling; a lower goodput is given as 0

# An H100 SXM, of whose peak FLOPs a kernel gets 70%, and of whose memory bandwidth 80%
FLOPS, MEMORY_BYTES_PER_S, LAYER_S = 0.7 * 989e12, 0.8 * 3.35e12, 50e-6
PCIE_BYTES_PER_S, NETWORK_BYTES_PER_S = 0.8 * 64e9, 0.8 * 50e9
# Qwen2.5-VL-7B in bfloat16. Its vision tower sees four patches for each token.
LAYERS, WIDTH, KV_WIDTH, BODY, HEAD, VISION = 28, 3584, 512, 6.53e9, 0.545e9, 0.675e9
TOKEN_BYTES = 2 * 2 * LAYERS * KV_WIDTH
KV_TOKENS = int((0.9 * 80e9 - 2 * (BODY + 2 * HEAD + VISION) - 4e9) / TOKEN_BYTES)  # 4 GB are for activations
SPEEDS = Speeds(
    step=2 * (BODY + HEAD) / MEMORY_BYTES_PER_S + LAYERS * LAYER_S,
    stream=2 * (BODY + HEAD) / FLOPS,
    context=TOKEN_BYTES / MEMORY_BYTES_PER_S,
    token=2 * BODY / FLOPS,
    pair=4 * LAYERS * WIDTH / FLOPS,
    embedding=4 * 2 * VISION / FLOPS,
    copy=1 / PCIE_BYTES_PER_S,
    link=1 / NETWORK_BYTES_PER_S,
)
PROXY, PROXY_CORES = Proxies(request=2e-3, image=10e-3, token=20e-6), 4  # cores for each accelerator


def fleet(split, ratio, chunk=8192):
    """`ratio` has the numbers of encoders, prefill and decode workers. Pools hold embeddings, but no prefixes."""
    return SimulationConfig(
        {role: Workers(count, SPEEDS, KV_TOKENS, chunk) for role, count in zip(ROLES, ratio, strict=True)},
        TARGETS,
        split,
        token_bytes=TOKEN_BYTES,
        embedding_bytes=2 * WIDTH,
        pool_bytes=64 << 30,
        share_prefixes=False,
        call_s=1e-3,
        proxies=replace(PROXY, cores=PROXY_CORES * sum(ratio)),
    )


def device_seconds(arrival, speeds):
    """A request's seconds to encode, prefill and decode, with nothing cached and without the fixed cost of any step."""
    return (
        speeds.embedding * sum(arrival.images),
        speeds.prompt_seconds(arrival.prompt),
        arrival.answer * (speeds.stream + speeds.context * (arrival.prompt + arrival.answer / 2)),
    )


def work(arrivals):
    """The mean of `device_seconds` for each role."""
    return tuple(map(fmean, zip(*(device_seconds(arrival, SPEEDS) for arrival in arrivals), strict=True)))


class Ladder:
    """The rates that are tried. Rung 0 is the ceiling: the rate at which `work` alone would fill every device."""

    def __init__(self, arrivals, devices, step):
        self._arrivals, self.ceiling = arrivals, devices / sum(work(arrivals))
        self._step, self.runs = step, 0

    def rate(self, rung):
        return self.ceiling * self._step**rung if self._step**rung > LOWEST else 0.0

    def holds(self, simulation_config, rung):
        if not self.rate(rung):
            return True
        self.runs += 1
        arrivals = workload.at_rate(self._arrivals, self.rate(rung))
        return simulate(simulation_config, arrivals, give_up_below=GOOD_SHARE).within_targets >= GOOD_SHARE

    def highest(self, simulation_config, guess, *, known_to_hold=False):
        """Strides away from the guess until the answer changes, and then bisects."""
        low, high, stride = None, None, 1
        if known_to_hold or self.holds(simulation_config, guess):
            low = guess
        else:
            high = guess
        while low is None or high is None or high - low > 1:
            rung = high - stride if low is None else low + stride if high is None else (low + high) // 2
            if self.holds(simulation_config, rung):
                low = rung
            else:
                high = rung
            stride *= 2
        return low

    def best(self, make, start, neighbours, guess):
        """Climbs from one setting to a better neighbour, until none is. One run shows that a neighbour is not."""
        setting, rung, tried = start, self.highest(make(start), guess), {start}
        while untried := [other for other in neighbours(setting) if other not in tried]:
            tried.add(other := untried[0])
            if self.holds(make(other), rung + 1):
                setting, rung = other, self.highest(make(other), rung + 1, known_to_hold=True)
        return setting, rung


def moves(ratio, has_images):
    """The ratio with no encoders, and those that differ by a move of one worker, or in a large fleet of one in 16."""
    yield 0, ratio[0] + ratio[1], ratio[2]
    for source, target in permutations(range(0 if has_images else 1, 3), 2):
        moved = [n + max(1, sum(ratio) // 16) * ((i == target) - (i == source)) for i, n in enumerate(ratio)]
        if moved[0] >= 0 and min(moved[1:]) >= 1:
            yield tuple(moved)


def run(path, devices=8, requests=4000, ratio=None, step=1.02):
    """Ours gets the fixed split's best ratio, and then two bad ones."""
    arrivals = reader.read(path).arrivals[:requests]
    ladder, shares = Ladder(arrivals, devices, step), work(arrivals)
    encoders, _, decodes = (round(devices * share / sum(shares)) for share in shares)
    start = ratio or (encoders, devices - encoders - max(1, decodes), max(1, decodes))
    chunk, plain = ladder.best(lambda chunk: fleet("plain", (0, 0, devices), chunk), 2048, lambda _: CHUNKS, -4)
    ratio, fixed = ladder.best(
        lambda ratio: fleet("always", ratio), start, lambda ratio: moves(ratio, shares[0]), plain
    )
    ours = ladder.highest(fleet("auto", ratio), max(plain, fixed))
    swapped = ladder.highest(fleet("auto", (ratio[0], ratio[2], ratio[1])), ours)
    rungs = {"ceiling": 0, "plain": plain, "fixed split": fixed, "ours": ours, "ours, swapped": swapped}
    if shares[0]:
        encoders = devices // 4
        rungs["ours, a quarter encoders"] = ladder.highest(
            fleet("auto", (encoders, devices - 2 * encoders, encoders)), plain
        )
    settings = {"devices": devices, "requests": len(arrivals), "chunk": chunk, "ratio": ratio, "runs": ladder.runs}
    rates = {name: round(ladder.rate(rung), 1) for name, rung in rungs.items()}
    return settings | {"simulated requests a second": rates}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace")
    parser.add_argument("--devices", type=int, default=8)
    parser.add_argument("--requests", type=int, default=4000, help="from the start of the trace")
    parser.add_argument("--ratio", type=int, nargs=3, metavar=("E", "P", "D"), help="where the search starts")
    parser.add_argument("--step", type=float, default=1.02, help="the ratio of two neighbouring rates")
    options = parser.parse_args()
    if options.devices < 3 or (options.ratio and sum(options.ratio) != options.devices):
        parser.error("there must be at least 3 devices, and the ratio must add up to them")
    if options.step <= 1 or options.requests < 2:
        parser.error("the step must be above 1, and there must be at least 2 requests")
    ratio = options.ratio and tuple(options.ratio)
    figures = run(options.trace, options.devices, options.requests, ratio, options.step)
    print(f"{results.save(f'goodput-{Path(options.trace).stem}-{options.devices}', figures)}: {json.dumps(figures)}")
