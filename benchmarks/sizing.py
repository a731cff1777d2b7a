"""Times `epd simulate` and `epd plan` on 80,000 requests: `python -m benchmarks.sizing TRACE`.

Requests like the trace's own are added until it has so many. The model is Qwen2.5-VL-32B, on A100s.
"""

import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import results
from ray_epd.configs import file
from tests.support.model_shapes import folder_of, serve_file

EPD = Path(sys.executable).parent / "epd"
TARGETS = {"first_token": "5s", "token_gap": "100ms"}
REQUESTS = 80_000


def overlaid(trace, folder):
    """Each further request has the sizes of one of the trace's, and comes within a minute of another."""
    lines = [json.loads(line) for line in Path(trace).read_text().splitlines()]
    chance = random.Random(0)
    times = (line["timestamp"] + chance.uniform(0, 60_000) for line in chance.choices(lines, k=REQUESTS - len(lines)))
    lines += [chance.choice(lines) | {"timestamp": time} for time in times]
    (path := Path(folder, "trace.jsonl")).write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


def run(trace):
    def epd(command, config, *options):
        began = time.monotonic()
        words = [EPD, command, config, "--accelerator", "A100", "--trace", trace, *options]
        said = subprocess.run(words, stdout=subprocess.PIPE, text=True, check=True).stdout
        print(said, file=sys.stderr)
        return said, round(time.monotonic() - began, 1)

    def simulated(config):
        said, seconds = epd("simulate", config, "--json")
        found = json.loads(said)
        kept = {name: found[name] for name in ("within_targets", "device_seconds", "most_devices")}
        return kept | {"decisions": len(found["autoscale"]), "seconds": seconds}

    with tempfile.TemporaryDirectory() as folder:
        trace = overlaid(trace, folder)
        args = {"model": folder_of("Qwen2.5-VL-32B", folder), "engine": {"max_model_len": 28672}, "targets": TARGETS}
        _, fewest_seconds = epd("plan", serve_file(folder, **args), "--output", fixed := Path(folder, "fixed.yaml"))
        best = file.read(fixed).serve["applications"][0]["args"]
        fleets = {
            "fixed": simulated(fixed),
            "autoscale": simulated(serve_file(folder, **best, autoscale={"max_devices": 32})),
        }
    allocation = {role: best[role] for role in ("encoder", "prefill", "decode")}
    return {"fewest_seconds": fewest_seconds, "allocation": allocation, **fleets}


if __name__ == "__main__":
    figures = run(sys.argv[1])
    print(f"{results.save('sizing', figures)}: {json.dumps(figures, indent=2)}")
