"""How far estimates are from published runs with images: `python -m benchmarks.image_estimates CSV`.

It takes the rows that give a throughput, their hardware and their sizes. Each is simulated as it was run, which was not
behind our proxy. See docs/sizing.md for the file.
"""

import csv
import json
import sys
import tempfile
from dataclasses import replace
from multiprocessing import Pool
from pathlib import Path

import numpy as np

from benchmarks import results
from benchmarks.emulated import model_folder, models
from ray_epd.app.planner.load import OfferedLoad
from ray_epd.app.planner.simulator.simulator import simulate
from ray_epd.app.planner.simulator.workload import Arrival
from ray_epd.app.planner.sources import Estimate
from ray_epd.configs.schema import parse
from tests.support.model_shapes import replicas

MODELS = {"Qwen3-VL-4B": models.QWEN3_VL_4B, "Qwen3-VL-8B": models.QWEN3_VL_8B}
IMAGE_TOKENS = {"640x640": 400, "1080p": 2040}
HIGHEST_RATE, RUN_S = 24, 30  # that vLLM's post offered; it does not say for how long
TTFT_S, TPOT_S = 20, 0.1  # its targets, for the 99th percentile
PLAIN_TOKEN_S = 90e-6  # of vLLM's API server, for a token that it sends alone: measured by `relay`


def fleet(row, load, folder):
    """Data-parallel engines stepped together then, behind one API server that did all of the host's work.

    With an encoder, that server prepared the images, and other processes sent the tokens.
    """
    is_plain = row["fleet"] == "DP4"
    args = {"model": model_folder.write_config(MODELS[row["model"]], folder), "routing": {"split": "always"}}
    args |= replicas(0, 0, 1) if is_plain else replicas(1, 0, int(row["gpus"]) - 1)
    args |= {"engine": {"data_parallel_size": 4 if is_plain else 1}}
    config = parse(args | {"targets": {"first_token": 600, "token_gap": 600}})  # so that no chunk is cut short
    found = Estimate(row["hardware"], config).simulation_config(config, load)
    proxies = replace(found.proxies, token=PLAIN_TOKEN_S if is_plain else 0, file_token=None)  # API servers decoded
    return replace(found, split="plain" if is_plain else "always", proxies=proxies)


def predicted(row):
    images = (IMAGE_TOKENS[row["image_size"]],) * int(row["images"])
    shape = Arrival(0, int(row["text_tokens"]), int(row["output_tokens"]), images)

    def run(load):
        with tempfile.TemporaryDirectory() as folder:
            return simulate(fleet(row, load, folder), load.arrivals, at_once=load.at_once)

    def holds(rate):
        found = run(OfferedLoad.at_rate(shape, rate, rate * RUN_S))
        return found.first_token.p99 < TTFT_S and found.mean_gap.p99 < TPOT_S

    if row["metric"] == "goodput_req_s":
        return next((rate for rate in range(HIGHEST_RATE, 0, -1) if holds(rate)), 0)
    if row["load"] == "overload":
        found = run(OfferedLoad.at_rate(shape, HIGHEST_RATE, HIGHEST_RATE * RUN_S))
    else:
        found = run(OfferedLoad.of_clients(shape, int(row["load"].split()[0])))
    return found.answered / found.seconds


def run(path):
    rows = csv.DictReader(Path(path).read_text().splitlines())
    rows = [row for row in rows if row["metric"].endswith("req_s") and row["model"] in MODELS]
    with Pool() as pool:
        found = pool.map(predicted, rows, chunksize=1)
    kept = ("source", "fleet", "text_tokens", "images", "load", "metric", "value")
    rows = [
        {key: row[key] for key in kept} | {"predicted": round(rate, 3)} for row, rate in zip(rows, found, strict=True)
    ]
    factors = np.array([float(row["value"]) / row["predicted"] for row in rows if not row["value"].startswith(">")])
    error, likely = np.abs(1 / factors - 1).mean(), np.percentile(factors, (10, 90)).round(2).tolist()
    return {"rows": rows, "mean_error": round(error, 3), "throughput_factors": likely}


if __name__ == "__main__":
    figures = run(sys.argv[1])
    print(f"{results.save('image_estimates', figures)}: {json.dumps(figures)}")
