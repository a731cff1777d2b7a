"""`epd simulate` and `epd plan` on a trace, with a 32B model on H100s: `python -m benchmarks.sizing TRACE`.

It times both commands, and sets `autoscale` against the smallest fixed fleet that `epd plan` finds.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import results
from ray_epd.configs import file
from tests.support.model_shapes import folder_of, serve_file

EPD = Path(sys.executable).parent / "epd"
TARGETS = {"first_token": "2s", "token_gap": "100ms"}


def run(trace):
    def epd(command, config, *options):
        began = time.monotonic()
        words = [EPD, command, config, "--accelerator", "H100", "--trace", trace, *options]
        said = subprocess.run(words, stdout=subprocess.PIPE, text=True, check=True).stdout
        print(said, file=sys.stderr)
        return said, round(time.monotonic() - began, 1)

    def simulated(config):
        said, seconds = epd("simulate", config, "--json")
        found = json.loads(said)
        kept = {name: found[name] for name in ("within_targets", "device_seconds", "most_devices")}
        return kept | {"decisions": len(found["autoscale"]), "seconds": seconds}

    with tempfile.TemporaryDirectory() as folder:
        args = {"model": folder_of("Qwen2.5-VL-32B", folder), "engine": {"max_model_len": 28672}, "targets": TARGETS}
        _, plan_seconds = epd("plan", serve_file(folder, **args), "--devices", "16")
        _, fewest_seconds = epd("plan", serve_file(folder, **args), "--output", fixed := Path(folder, "fixed.yaml"))
        best = file.read(fixed).serve["applications"][0]["args"]
        fleets = {
            "fixed": simulated(fixed),
            "autoscale": simulated(serve_file(folder, **best, autoscale={"max_devices": 16})),
        }
    lineup = {role: best[role] for role in ("encoder", "prefill", "decode")}
    return {"plan_seconds": plan_seconds, "fewest_seconds": fewest_seconds, "lineup": lineup, **fleets}


if __name__ == "__main__":
    figures = run(sys.argv[1])
    print(f"{results.save('sizing', figures)}: {json.dumps(figures, indent=2)}")
