"""What is emulated. Each process reads it from its environment."""

import json
import os
from functools import cache
from pathlib import Path
from typing import NamedTuple

VARIABLE = "RAY_EPD_EMULATION"
ROOT = Path(__file__).parents[2]


class Emulation(NamedTuple):
    accelerator: str
    slowdown: float  # all times are so many times as long
    folder: str  # for the files that processes share
    disk_bytes_per_s: float = 0.0  # if given, a disk cache is emulated too: it stores nothing, and reads at this speed

    def environment(self):
        """The variables for Ray, or for plain vLLM. Writes the plugin's entry point into `folder`."""
        from tests.support.next_vllm import overlay

        plugin = Path(self.folder, "emulated_devices-0.dist-info")
        plugin.mkdir(exist_ok=True)
        (plugin / "METADATA").write_text("Name: emulated-devices\nVersion: 0\n")
        (plugin / "entry_points.txt").write_text(f"[vllm.platform_plugins]\nemulated = {__name__}:platform\n")
        return {
            VARIABLE: json.dumps(self),
            "PYTHONPATH": f"{self.folder}:{overlay()}:{ROOT}",  # the overlay has the vLLM that GPUs run
            "OMP_NUM_THREADS": "1",
        }


@cache
def current():
    return Emulation(*json.loads(os.environ[VARIABLE]))


def platform():
    return "benchmarks.emulated.platform.EmulatedPlatform"
