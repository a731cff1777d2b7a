"""Simulates a comparison, to find the settings and rates to try: `python -m benchmarks.emulated.predict LOAD`.

It prints the goodput of each ratio of roles, and of plain replicas with each chunk size.
"""

import argparse
import tempfile
from dataclasses import replace
from itertools import product
from statistics import fmean

from msgspec import structs

from benchmarks.emulated import loads, model_folder
from benchmarks.goodput import device_seconds
from ray_epd.app.planner.simulator.simulator import simulate
from ray_epd.app.planner.sources import Estimate
from ray_epd.configs.schema import ROLES, parse

DEVICES = 4
CHUNKS = 512, 1024, 1536, 2048, 3072, 4096, 8192  # the replicas' `max_num_batched_tokens`
_RESOLUTION, _LOWEST = 0.02, 0.05  # of a goodput; of the ceiling
_PROXY_CORES = 16  # a slowdown gives the emulated stack's proxy the same advantage


def fleet(model, load, setting, slowdown=1.0):
    """`setting` is our numbers of encoders, prefill and decode workers, or else the plain replicas' chunk."""
    is_ours = isinstance(setting, tuple)
    args = {role: {"replicas": n} for role, n in zip(ROLES, setting if is_ours else (0, 0, DEVICES), strict=True)}
    args |= {"model": model, "targets": loads.TARGETS, "engine": {} if is_ours else {"max_num_batched_tokens": setting}}
    return replace(of_args(args, load, slowdown), split="auto" if is_ours else "plain")


def of_args(args, load, slowdown):
    """A slowdown does not stretch the host's times, so in emulated seconds they shrink."""
    config = parse(args)
    ours = Estimate("H100", config).simulation_config(config, load)
    on_host = "request", "image_token", "file_token", "token", "text_token"
    costs = {name: getattr(ours.proxies, name) / slowdown for name in on_host}
    roles = {
        role: replace(kind, speeds=structs.replace(kind.speeds, preprocess=kind.speeds.preprocess / slowdown))
        for role, kind in ours.roles.items()
    }
    ours = replace(ours, roles=roles)
    proxies = replace(ours.proxies, cores=_PROXY_CORES, **costs)
    return replace(ours, proxies=proxies, call_s=ours.call_s / slowdown)


def ceiling(model, load):
    """The rate that would fill every device, with no cache hit and without the fixed cost of any step."""
    speeds = fleet(model, load, CHUNKS[0]).roles["decode"].speeds
    requests = (device_seconds(arrival, speeds) for arrival in load.arrivals)
    return DEVICES / fmean(encode + prefill + decode for encode, prefill, decode in requests)


def goodput(model, load, setting, most):
    low, high = 0.0, 2 * most  # cache hits, and the end of a short run, may carry a stack past the ceiling
    while high - low > _RESOLUTION * high and high > _LOWEST * most:
        offered = load.at(rate := (low + high) / 2)
        found = simulate(fleet(model, offered, setting), offered.arrivals, give_up_below=loads.GOOD_SHARE)
        low, high = (rate, high) if found.within_targets >= loads.GOOD_SHARE else (low, rate)
    return low


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.emulated.predict", description=__doc__)
    parser.add_argument("load", type=loads.Load, help=loads.HELP)
    load = parser.parse_args().load
    encoders = range(DEVICES if load.has_images else 1)
    ratios = [(e, p, DEVICES - e - p) for e, p in product(encoders, range(DEVICES)) if e + p < DEVICES]
    with tempfile.TemporaryDirectory() as folder:
        model = model_folder.write_config(load.model, folder)
        print(f"ceiling: {(most := ceiling(model, load.at(1))):.1f} requests a second")
        for setting in (*CHUNKS, *ratios):
            name = "ray-epd, ratio" if setting in ratios else "plain, chunk"
            print(f"{name} {setting}: {goodput(model, load, setting, most):.1f}", flush=True)


if __name__ == "__main__":
    main()
