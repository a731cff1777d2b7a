"""Ours against plain replicas on four emulated H100s: `python -m benchmarks.emulated.compare LOAD --ours R --plain R`.

The stacks take turns, each from a cold start, and `vllm bench serve` sends the load. Each run is also
simulated. Rates and times are in emulated seconds. See docs/emulator.md.
"""

import argparse
import json
import math
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from itertools import zip_longest
from pathlib import Path
from statistics import fmean, median

import psutil

from benchmarks import results
from benchmarks.emulated import loads, model_folder, predict, stacks
from benchmarks.stacks import tools
from ray_epd.app.client.local_cluster import private_environment
from ray_epd.app.planner.simulator.simulator import simulate
from ray_epd.configs.schema import ROLES

MOST_HOST_LOAD = 0.7  # of all cores, as a mean; beyond it a run shows the host, and not the devices
MOST_OF_A_CORE = 0.8  # the same, for the busiest process
_SAMPLE_S = 2.0
_FOR_IMAGES = {
    "limit_mm_per_prompt": {"video": 0},  # this and the next make a start quicker
    "mm_processor_kwargs": {"max_pixels": 1 << 21},
    "mm_processor_cache_gb": 0.25,  # no image repeats, and the default in each of eight processes would fill the memory
}


@contextmanager
def _host_load():
    """Yields a list that gets the time, the share of all cores in use, and the CPU seconds of each of our processes."""
    samples, stop = [], threading.Event()

    def sample():
        while not stop.is_set():
            used, seconds = psutil.cpu_times_percent(_SAMPLE_S), {}
            share = 1 - (used.idle + used.iowait) / 100
            for process in psutil.Process().children(recursive=True):
                with suppress(psutil.Error):
                    seconds[process.pid] = sum(process.cpu_times()[:2])
            samples.append((time.perf_counter(), share, seconds))

    threading.Thread(target=sample).start()
    try:
        yield samples
    finally:
        stop.set()


def _send(server, emulation, arrivals):
    """Returns what `vllm bench serve` has saved."""
    folder = Path(emulation.folder)
    load, result = folder / "arrivals.json", folder / "result.json"
    load.write_text(json.dumps([arrival._replace(at=arrival.at * emulation.slowdown) for arrival in arrivals]))
    command = [sys.executable, "-m", "benchmarks.emulated.bench_serve", "--dataset-name", "custom"]
    command += ["--dataset-path", load, "--num-prompts", str(len(arrivals)), "--result-filename", result]
    command += ["--base-url", server.url, "--model", server.model, "--tokenizer", server.tokenizer]
    command += ["--ignore-eos", "--disable-tqdm", "--save-result", "--save-detailed"]
    if any(arrival.images for arrival in arrivals):
        command += ["--backend", "openai-chat", "--endpoint", "/v1/chat/completions"]
    subprocess.run(command, env=private_environment(folder), stdout=subprocess.DEVNULL, check=True)
    return json.loads(result.read_text())


def measure(server, emulation, arrivals):
    slowdown, ttft_s, itl_s = emulation.slowdown, loads.TARGETS["first_token"], loads.TARGETS["token_gap"]
    with _host_load() as samples:
        sent = _send(server, emulation, arrivals)
    # The client takes a stream that ends with an error for a short answer.
    failed = [tokens != arrival.answer for tokens, arrival in zip(sent["output_lens"], arrivals, strict=True)]
    ttfts = [math.inf if fails else ttft / slowdown for ttft, fails in zip(sent["ttfts"], failed, strict=True)]
    longest_itls = [max(itls, default=0) / slowdown for itls in sent["itls"]]
    first, last = min(sent["start_times"]) - 1.5 * _SAMPLE_S, max(sent["start_times"]) + 1.5 * _SAMPLE_S
    during = [sample for sample in samples if first < sample[0] < last]
    (began, _, before), *_, (ended, _, after) = during
    host = fmean(share for _, share, _ in during)
    busiest = max(after[pid] - before.get(pid, 0) for pid in after) / (ended - began)
    return {
        "within_targets": fmean(ttft <= ttft_s and itl <= itl_s for ttft, itl in zip(ttfts, longest_itls, strict=True)),
        "failed": fmean(failed),
        "late_ttft": fmean(ttft > ttft_s for ttft in ttfts),
        "long_itl": fmean(itl > itl_s for itl in longest_itls),
        "median_ttft_s": median(ttfts),
        "mean_itl_s": median(fmean(itls or [0]) for itls in sent["itls"]) / slowdown,  # of the median request
        "host_load": host,
        "busiest_process": busiest,
        "rejected": host > MOST_HOST_LOAD or busiest > MOST_OF_A_CORE,
    }


def run(load, rate, setting, slowdown, count=None):
    """`setting` is as for `predict.fleet`."""
    offered, engine = load.at(rate, count), _FOR_IMAGES if load.has_images else {}
    with stacks.emulating("H100", slowdown) as emulation:
        model = model_folder.write_config(load.model, emulation.folder)
        found = simulate(predict.fleet(model, offered, setting, slowdown), offered.arrivals)
        simulated = {"within_targets": found.within_targets, "median_ttft_s": found.first_token.p50}
        if isinstance(setting, tuple):
            roles = {role: {"replicas": n} for role, n in zip(ROLES, setting, strict=True)}
            args = {"model": model, "targets": loads.TARGETS, "engine": engine, **roles}
            stack = stacks.ray_epd(emulation, args)
        else:
            stack = stacks.replicas(emulation, model, predict.DEVICES, engine | {"max_num_batched_tokens": setting})
        with stack as server:
            figures = measure(server, emulation, offered.arrivals)
    return {"rate": rate, "requests": len(offered.arrivals), **figures, "simulated": simulated}


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.emulated.compare", description=__doc__)
    parser.add_argument("load", type=loads.Load, help=loads.HELP)
    for stack in ("ours", "plain"):
        parser.add_argument(f"--{stack}", type=float, nargs="+", default=[], help="rates, in requests a second")
    parser.add_argument("--slowdown", type=float, default=1.0)
    parser.add_argument("--ratio", type=int, nargs=3, default=[0, 1, 3], metavar=("E", "P", "D"))
    parser.add_argument("--chunk", type=int, default=1024, help="the replicas' `max_num_batched_tokens`")
    parser.add_argument("--requests", type=int, help="for a short trial, which is not saved")
    options, runs = parser.parse_args(), []
    if sum(options.ratio) != predict.DEVICES:
        parser.error(f"the ratio must add up to {predict.DEVICES}")
    if not (options.ours or options.plain):
        parser.error("give the rates with --ours, --plain or both")
    tools()  # the router, so that a failed install does not waste our turn
    for ours, plain in zip_longest(options.ours, options.plain):
        for name, rate, setting in (("ray-epd", ours, tuple(options.ratio)), ("plain", plain, options.chunk)):
            if rate:
                figures = run(options.load, rate, setting, options.slowdown, options.requests)
                runs.append({"stack": name, "setting": setting, **figures})
                print(json.dumps(runs[-1]), flush=True)
    if options.ours and options.plain and not options.requests:
        print(results.save(f"emulated-{options.load.name}", {"slowdown": options.slowdown, "runs": runs}))


if __name__ == "__main__":
    main()
