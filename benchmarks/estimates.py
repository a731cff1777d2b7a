"""How far `epd simulate --accelerator` is from measurements on GPUs: `python -m benchmarks.estimates CSV`.

Each row is plain vLLM with a fixed number of clients. See docs/sizing.md for the file.
"""

import csv
import json
import sys
import tempfile
from multiprocessing import Pool
from pathlib import Path

import numpy as np

from benchmarks import results
from ray_epd.app.planner.load import OfferedLoad
from ray_epd.app.planner.simulator.simulator import simulate
from ray_epd.app.planner.simulator.workload import Arrival
from ray_epd.app.planner.sources import Estimate
from ray_epd.configs.schema import parse
from tests.support.model_shapes import SHAPES, folder_of, replicas

QUANTIZATION = {"fp8": "fp8", "fp4": "modelopt_fp4"}


def case(row, folder, kv_cache_dtype="fp8"):
    """The rows do not name the KV cache's dtype. With 16 bits, many of their batches would not have fitted."""
    model = folder_of(next(name for name in SHAPES if name in row["model"]), folder)
    engine = {"tensor_parallel_size": row["tensor_parallel_size"], "quantization": QUANTIZATION[row["precision"]]}
    config = parse({"model": model, "engine": engine | {"kv_cache_dtype": kv_cache_dtype}, **replicas(0, 0, 1)})
    load = OfferedLoad.of_clients(
        Arrival(0, int(row["input_length"]), int(row["output_length"])), int(row["concurrency"])
    )
    return Estimate(row["gpu"].removesuffix("_sxm"), config).simulation_config(config, load), load


def factors_of(row, kv_cache_dtype="fp8"):
    with tempfile.TemporaryDirectory() as folder:
        fleet, load = case(row, folder, kv_cache_dtype)
    found = simulate(fleet, load.arrivals, at_once=load.at_once)
    predicted = {"token_gap_ms": 1000 * found.gap.mean, "first_token_ms": 1000 * found.first_token.mean}
    real = {name: float(row[name]) for name in predicted}
    factors = {name: real[name] / ms for name, ms in predicted.items()}  # that would make a prediction right
    latency = [ms["first_token_ms"] + (int(row["output_length"]) - 1) * ms["token_gap_ms"] for ms in (predicted, real)]
    return factors | {"throughput": latency[0] / latency[1]}


def run(path):
    rows = list(csv.DictReader(Path(path).read_text().splitlines()))
    with Pool() as pool:
        found = list(zip(rows, pool.map(factors_of, rows), strict=True))
    groups = {"All": found}
    for row, factors in found:
        model = next(name for name in SHAPES if name in row["model"])
        groups.setdefault(f"{model}, {row['gpu'].removesuffix('_sxm').upper()}", []).append((row, factors))

    def summary(group, name):
        factors = np.array([found[name] for _, found in group])
        errors, likely = np.abs(1 / factors - 1), np.percentile(factors, (10, 90)).round(2).tolist()
        return {"mean": round(errors.mean(), 3), "median": round(np.median(errors), 3), "factors": likely}

    return {
        title: {"rows": len(group), **{name: summary(group, name) for name in group[0][1]}}
        for title, group in sorted(groups.items())
    }


if __name__ == "__main__":
    figures = run(sys.argv[1])
    print(f"{results.save('estimates', figures)}: {json.dumps(figures, indent=2)}")
