"""Profiles the real fleet under one load, and has `epd simulate` predict it under others.

Each prediction gets the real run's own arrivals and sizes, as `epd profile --trace` exports them.
"""

import json
import subprocess
import tempfile
from pathlib import Path

from benchmarks.load import Load, measure
from benchmarks.sizing import EPD
from benchmarks.stacks import ARGS, ray_epd
from tests.support.model_shapes import serve_file

TARGETS = {"first_token": 15, "token_gap": 1}
PROFILED = 0.3, Load(requests=18, tokens=32, image_every=2)  # requests a second, and what they are
PREDICTED = {
    "more text, longer answers": (0.5, Load(requests=40, tokens=64, image_every=4)),
    "only images, short answers": (0.4, Load(requests=30, tokens=16, image_every=1)),
}


def run():
    with ray_epd(targets=TARGETS) as server, tempfile.TemporaryDirectory() as folder:
        return compare(server, Path(folder))


def compare(server, folder):
    def epd(*words):
        return subprocess.run([EPD, *words], cwd=folder, stdout=subprocess.PIPE, text=True, check=True).stdout

    config, trace, figures = serve_file(folder, **ARGS | {"targets": TARGETS}), folder / "trace.jsonl", {}
    measure(server.url, server.model, *PROFILED)
    epd("profile", "--url", server.url)
    for seed, (name, (rate, load)) in enumerate(PREDICTED.items(), 1):
        tokens_per_s = measure(server.url, server.model, rate, load, seed)["tokens_per_s"]
        traces = sorted(server.http.get("/epd/requests").json()["requests"], key=lambda t: t["arrived_at"])[
            -load.requests :
        ]
        real = {
            "first_token_ms": sum(t["first_token_ms"] for t in traces) / len(traces),
            "token_gap_ms": sum(t["end_ms"] - t["first_token_ms"] for t in traces) / len(traces) / (load.tokens - 1),
            "tokens_per_s": tokens_per_s,
            "within_targets": sum(t["within_targets"] for t in traces) / len(traces),
        }
        epd("profile", "--url", server.url, "--output", "later.json", "--trace", trace)
        trace.write_text("\n".join(trace.read_text().splitlines()[-load.requests :]))
        found = json.loads(epd("simulate", config, "--profile", "profile.json", "--trace", trace, "--json"))
        found |= {key: found[key]["mean"] for key in ("first_token_ms", "token_gap_ms")}
        figures[f"{rate:g} a second, {name}"] = {key: (found[key], round(value, 2)) for key, value in real.items()}
        (folder / f"trace-{seed}.jsonl").write_text(trace.read_text())
    return figures
