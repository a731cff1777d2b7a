"""Holds the simulator's gangs against the whole stack on emulated H100s: `python -m benchmarks.emulated.gangs`.

One gang of four ranks serves the trace's conversations. See docs/expert-parallelism.md.
"""

import argparse
import json

from benchmarks import results
from benchmarks.emulated import compare, loads, model_folder, models, predict, stacks
from ray_epd.app.planner.simulator.simulator import simulate

RANKS, REQUESTS = 4, 200
ENGINE = {"data_parallel_size": RANKS, "enable_expert_parallel": True}


def run(load, rates, slowdown):
    """The rates take turns on one stack. Each has prompts of its own, so none finds another's in a cache."""
    with stacks.emulating("H100", slowdown) as emulation:
        model, runs = model_folder.write_config(models.QWEN3_30B_A3B, emulation.folder), []
        roles = {"encoder": {"replicas": 0}, "prefill": {"replicas": 0}, "decode": {"engine": ENGINE}}
        args = {"model": model, "targets": loads.TARGETS, **roles}
        with stacks.ray_epd(emulation, args) as server:
            for number, rate in enumerate(rates):
                offered = load.at(rate, REQUESTS)
                arrivals = [
                    one._replace(hashes=tuple(f"{number:x}{name[1:]}" for name in one.hashes))
                    for one in offered.arrivals
                ]
                found = simulate(predict.of_args(args, offered, slowdown), arrivals)
                simulated = {"within_targets": found.within_targets, "median_ttft_s": found.first_token.p50}
                simulated["mean_itl_s"] = found.mean_gap.p50
                runs.append({"rate": rate, **compare.measure(server, emulation, arrivals), "simulated": simulated})
                print(json.dumps(runs[-1]), flush=True)
    return {"slowdown": slowdown, "requests": REQUESTS, "runs": runs}


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.emulated.gangs", description=__doc__)
    parser.add_argument("load", type=loads.Load, help="the path of a trace")
    parser.add_argument("rates", type=float, nargs="+", help="in requests a second")
    parser.add_argument("--slowdown", type=float, default=2.0)
    options = parser.parse_args()
    print(results.save("gangs_emulated", run(options.load, options.rates, options.slowdown)))
