"""Three minutes at each rate from `vllm bench serve`, on ray-epd and on each peer in turn.

That tool judges a request by its mean gap, in which a stall is lost. So we judge its detailed results by the longest.
"""

import json
import subprocess
import sys
import tempfile
from bisect import bisect_left
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.load import Load, goodput, measure, summary
from benchmarks.mixed import ALL_AT_ONCE
from benchmarks.stacks import STACKS, ray_epd
from ray_epd.app.client.local_cluster import private_environment

RATES = (0.2, 0.3, 0.4, 0.5, 0.6, 0.8, 1.0, 1.25)
FIRST_GUESS = {"ray-epd": 0.8}  # the others begin at the lowest rate
# The `vllm` command cannot find the CPU build's version.
VLLM_BENCH_SERVE = """
from vllm.benchmarks import serve
from vllm.utils.argparse_utils import FlexibleArgumentParser
serve.add_cli_args(parser := FlexibleArgumentParser())
serve.main(parser.parse_args())
"""
SECONDS = 180
LOAD = Load(gap_s=0.5)


def run(rates=RATES):
    ours = partial(ray_epd, targets={"first_token": LOAD.first_token_s, "token_gap": LOAD.gap_s})
    figures = {}
    for name, stack in (STACKS | {"ray-epd": ours}).items():
        with stack() as server:
            measure(server.url, server.model, ALL_AT_ONCE, replace(LOAD, requests=4, tokens=4))
            runs = search(partial(bench, server), sorted(rates), FIRST_GUESS.get(name, 0))
        figures[name] = {"runs": runs, "goodput": goodput(runs)}
        print(f"{name}: {json.dumps(figures[name])}", file=sys.stderr, flush=True)
    return figures


def search(bench_at, rates, guess):
    """Goes up from the guess until a rate misses the targets, or else down until one meets them."""
    first = min(bisect_left(rates, guess), len(rates) - 1)
    runs = [bench_at(rates[first])]
    holds = bool(goodput(runs))
    for rate in rates[first + 1 :] if holds else rates[:first][::-1]:
        runs.append(bench_at(rate))
        if bool(goodput(runs[-1:])) != holds:
            break
    return sorted(runs, key=lambda run: run["rate"])


def bench(server, rate):
    """About every second request has a new image. The seed follows the rate, so no stack sees an image twice."""
    options = {
        "backend": "openai-chat",
        "base-url": server.url,
        "endpoint": "/v1/chat/completions",
        "model": server.model,
        "dataset-name": "random-mm",
        "random-input-len": 16,
        "random-output-len": LOAD.tokens,
        "random-mm-base-items-per-request": 1,
        "random-mm-num-mm-items-range-ratio": 1,
        "random-mm-limit-mm-per-prompt": json.dumps({"image": 1, "video": 0}),
        "random-mm-bucket-config": f"{{({LOAD.image_size}, {LOAD.image_size}, 1): 1.0}}",
        "request-rate": rate,
        "num-prompts": round(rate * SECONDS),
        "seed": round(rate * 1000),
        "temperature": 0,
        "result-filename": "result.json",
    }
    command = [sys.executable, "-c", VLLM_BENCH_SERVE, *(f"--{k}={v}" for k, v in options.items())]
    with tempfile.TemporaryDirectory() as folder:
        switches = ["--ignore-eos", "--save-result", "--save-detailed", "--disable-tqdm", f"--result-dir={folder}"]
        subprocess.run([*command, *switches], env=private_environment(Path(folder)), stdout=sys.stderr, check=True)
        result = json.loads(Path(folder, "result.json").read_text())
    answers = [
        None if error or length < LOAD.tokens else list(np.cumsum([first, *gaps]))
        for first, gaps, length, error in zip(*map(result.get, ("ttfts", "itls", "output_lens", "errors")), strict=True)
    ]
    began, sent = min(result["start_times"]), zip(result["start_times"], result["input_lens"], strict=True)
    arrivals = [(round(at - began, 2), tokens) for at, tokens in sent]  # for `fidelity.py`
    return {"rate": rate} | summary(answers, result["start_times"], LOAD) | {"arrivals": arrivals}
