"""Goodput on emulated devices, ours against plain replicas: `python -m benchmarks.emulated.compare LOAD --rates R`.

At each rate the stacks take turns, each from a cold start, and `vllm bench serve` sends the load. Rates and times are
in emulated seconds. See docs/emulator.md.
"""

import argparse
import json
import math
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import fmean, median

import psutil

from benchmarks import results
from benchmarks.emulated import model_folder, models, stacks
from ray_epd.app.driver.local_cluster import private_environment
from ray_epd.configs.schema import ROLES

TTFT_S, ITL_S = 2.0, 0.1
LEAST_REQUESTS, LEAST_S = 300, 60
MOST_HOST_LOAD = 0.7  # of all cores, as a mean; beyond it a run shows the host, and not the devices
MOST_OF_A_CORE = 0.8  # the same, for the busiest process


def _dataset(load, rate, count, slowdown):
    """The arguments of `vllm bench serve`. A trace keeps its bursts, and its time is scaled to the rate."""
    if load == "short":
        return f"--dataset-name random --random-input-len 256 --random-output-len 128 --request-rate {rate / slowdown}"
    first, *_, last = (json.loads(line)["timestamp"] for line in Path(load).read_text().splitlines()[:count])
    scale = slowdown * count / rate / (last - first)
    return f"--dataset-name timed_trace --timed-trace-chunk-hash-size 512 --timed-trace-sec-multiplier {scale}"


@contextmanager
def _host_load():
    """Yields a list that gets the time, the share of all cores in use, and the CPU seconds of each of our processes."""
    samples, stop = [], threading.Event()

    def sample():
        while not stop.is_set():
            share, seconds = psutil.cpu_percent(2) / 100, {}
            for process in psutil.Process().children(recursive=True):
                with suppress(psutil.Error):
                    seconds[process.pid] = sum(process.cpu_times()[:2])
            samples.append((time.perf_counter(), share, seconds))

    threading.Thread(target=sample).start()
    try:
        yield samples
    finally:
        stop.set()


def measure(server, emulation, load, rate):
    count, slowdown = max(LEAST_REQUESTS, math.ceil(LEAST_S * rate)), emulation.slowdown
    folder = Path(emulation.folder)
    command = [sys.executable, "-m", "benchmarks.emulated.bench_serve", *_dataset(load, rate, count, slowdown).split()]
    command += [] if load == "short" else ["--dataset-path", load]
    command += ["--base-url", server.url, "--model", server.model, "--tokenizer", server.tokenizer]
    command += f"--num-prompts {count} --ignore-eos --disable-tqdm --save-result --save-detailed".split()
    command += ["--result-filename", str(folder / "result.json")]
    with _host_load() as samples:
        subprocess.run(command, env=private_environment(folder), stdout=subprocess.DEVNULL, check=True)
    sent = json.loads((folder / "result.json").read_text())
    ttfts = [math.inf if error else ttft / slowdown for ttft, error in zip(sent["ttfts"], sent["errors"], strict=True)]
    longest_itls = [max(itls, default=0) / slowdown for itls in sent["itls"]]
    during = [sample for sample in samples if min(sent["start_times"]) < sample[0] < max(sent["start_times"])]
    (began, _, before), *_, (ended, _, after) = during
    host = fmean(share for _, share, _ in during)
    busiest = max(after[pid] - before.get(pid, 0) for pid in after) / (ended - began)
    return {
        "requests": count,
        "within_targets": fmean(ttft <= TTFT_S and itl <= ITL_S for ttft, itl in zip(ttfts, longest_itls, strict=True)),
        "late_ttft": fmean(ttft > TTFT_S for ttft in ttfts),
        "long_itl": fmean(itl > ITL_S for itl in longest_itls),
        "median_ttft_s": median(ttfts),
        "host_load": host,
        "busiest_process": busiest,
        "rejected": host > MOST_HOST_LOAD or busiest > MOST_OF_A_CORE,
    }


def _stack(name, emulation, options):
    model = model_folder.write_config(models.QWEN3_8B, emulation.folder)
    if name == "plain":
        return stacks.replicas(emulation, model, sum(options.ratio), {"max_num_batched_tokens": options.chunk})
    roles = {role: {"replicas": count} for role, count in zip(ROLES[1:], options.ratio, strict=True)}
    targets = {"first_token": TTFT_S, "token_gap": ITL_S}
    return stacks.ray_epd(emulation, {"model": model, "targets": targets, "encoder": {"replicas": 0}, **roles})


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.emulated.compare", description=__doc__)
    parser.add_argument("load", help="`short`, or a trace of text with `hash_ids`")
    parser.add_argument("--rates", type=float, nargs="+", required=True, help="requests an emulated second")
    parser.add_argument("--slowdown", type=float, default=1.0)
    parser.add_argument("--ratio", type=int, nargs=2, default=[3, 1], metavar="N", help="prefill and decode workers")
    parser.add_argument("--chunk", type=int, default=1024, help="the replicas' `max_num_batched_tokens`")
    parser.add_argument("--stacks", nargs="+", default=["ray-epd", "plain"], choices=["ray-epd", "plain"])
    options, runs = parser.parse_args(), []
    for rate in options.rates:
        for name in options.stacks:
            with stacks.emulating("H100", options.slowdown) as emulation, _stack(name, emulation, options) as server:
                runs.append({"stack": name, "rate": rate} | measure(server, emulation, options.load, rate))
            print(json.dumps(runs[-1]), flush=True)
    settings = {name: getattr(options, name) for name in ("slowdown", "ratio", "chunk")}
    print(results.save(f"emulated-{Path(options.load).stem}", settings | {"runs": runs}))


if __name__ == "__main__":
    main()
