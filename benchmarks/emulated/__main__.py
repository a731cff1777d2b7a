"""Serves a config on emulated devices, at its `http_options`, until Ctrl-C."""

import argparse
import math
import sys
from contextlib import suppress
from pathlib import Path

from benchmarks.emulated import stacks
from ray_epd.app.client import deploy
from ray_epd.app.client.remote import our_application
from ray_epd.configs import file
from ray_epd.configs.errors import DeploymentError

parser = argparse.ArgumentParser("python -m benchmarks.emulated", description=__doc__)
parser.add_argument("config", type=Path, help="a Serve config; its `model` may be a folder with only config.json")
parser.add_argument("--accelerator", required=True, metavar="NAME", help="as for `epd plan`, such as H100")
parser.add_argument(
    "--slowdown", type=float, default=1.0, metavar="N", help="stretches the devices' times and the config's targets"
)
options = parser.parse_args()
if not 0 < options.slowdown < math.inf:
    parser.error("--slowdown must be a number above 0")
show = deploy.progress(sys.stdout)
try:
    serve = file.read_all(options.config)[0].serve
    with (
        suppress(KeyboardInterrupt),
        stacks.emulating(options.accelerator, options.slowdown) as emulation,
        stacks.ray_epd(emulation, our_application(serve)["args"], serve, show) as server,
    ):
        show(f"Ready at {server.url}, with the tokenizer in {server.tokenizer}. Ctrl-C stops everything.")
        raise DeploymentError(f"Ray exited with status {server.cluster.wait()}; the logs are in {server.cluster.logs}")
except DeploymentError as error:
    sys.exit(f"error: {error}")
