"""The figures of each benchmark's last run, with the machine that gave them. They are kept in the repository."""

import json
import os
import re
from importlib.metadata import version
from pathlib import Path

import psutil

from ray_epd.configs import haproxy

FOLDER = Path(__file__).parent / "runs"
FORMAT = 1


def save(name, figures):
    """A run behind HAProxy has a file of its own."""
    processor = Path("/proc/cpuinfo").read_text()
    cpu = re.search(r"model name\s*: (.*)", processor)
    machine = {
        "cpu": cpu and cpu[1],
        "bf16": "avx512_bf16" in processor,
        "cores": len(os.sched_getaffinity(0)),
        "memory_gb": round(psutil.virtual_memory().total / 2**30),
        "ray": version("ray"),
    }
    FOLDER.mkdir(exist_ok=True)
    path = FOLDER / f"{name}{'-haproxy' * haproxy.is_on(os.environ)}.json"
    path.write_text(json.dumps({"format": FORMAT, "machine": machine, "figures": figures}) + "\n")
    return path


def load(name):
    return json.loads((FOLDER / f"{name}.json").read_text())["figures"]
