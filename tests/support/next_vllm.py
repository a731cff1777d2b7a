"""The makers' wheels of vLLM 0.35 and 0.36 as *overlays*: folders for PYTHONPATH that run a tiny model on this CPU.

An overlay runs the GPU's own model runners, with their Triton kernels under Triton's interpreter. The wheel's compiled
kernels need CUDA, so those of our 0.32 CPU build take their place. A token takes about half a second.
"""

import fcntl
import importlib.util
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from ray_epd.configs.vllm_args import Installed
from tests.support.servers import ROOT

CUDA_RELEASE = "0.36"  # of the `cuda` extra
UNDER_TEST = "VLLM_UNDER_TEST"  # `make test-vllm` sets it to the folder of an overlay that takes that release's place
UV_INSTALL = [Path(sys.executable).parent / "uv", "pip", "install", "--python", sys.executable, "--quiet"]
# For each release, the file in requirements/ that pins it, and the packages there that our environment cannot supply.
PINS = {
    "0.35": ("vllm-0.35.txt", ("vllm", "orjson", "compressed-tensors", "xgrammar")),
    "0.36": ("cuda.txt", ("vllm", "meteorjson", "compressed-tensors", "xgrammar")),
}


def gpu_runners(release=CUDA_RELEASE):
    """The environment for an overlay. vLLM keeps Triton without a driver only if the list of devices is empty."""
    return {
        "PYTHONPATH": f"{overlay(release)}:{ROOT}",
        "VLLM_TARGET_DEVICE": "cpu",
        "TRITON_INTERPRET": "1",
        "CUDA_VISIBLE_DEVICES": "",
    }


def version(release=CUDA_RELEASE):
    """The overlay's full version, as vLLM's /version route gives it."""
    return Installed.at(overlay(release) / "vllm").version


def overlay(release=CUDA_RELEASE):
    """Returns the overlay's folder. Builds it first if it is missing, or if its pins have changed."""
    if release == CUDA_RELEASE and os.environ.get(UNDER_TEST):
        return Path(os.environ[UNDER_TEST])
    file, packages = PINS[release]
    lock = (ROOT / "requirements" / file).read_text()
    pins = "".join(re.search(rf"^{name}==.*\n(    --hash.*\n)+", lock, re.M)[0] for name in packages)
    folder = Path(sys.prefix) / f"vllm-{release}"
    with Path(f"{folder}.lock").open("a") as builder:
        fcntl.flock(builder, fcntl.LOCK_EX)  # another run of the tests may be building it
        if not (folder / "pins.txt").exists() or (folder / "pins.txt").read_text() != pins:
            shutil.rmtree(folder, ignore_errors=True)
            options = ["--no-deps", "--require-hashes", "--compile-bytecode", "--target", folder, "-r", "-"]
            subprocess.run([*UV_INSTALL, *options], input=pins, text=True, check=True)
            fit_to_this_cpu(folder)
            (folder / "pins.txt").write_text(pins)
    return folder


def fit_to_this_cpu(folder):
    """Gives a new overlay our CPU build's kernels, and the plugin that makes its CPU worker act as a GPU's."""
    for kernels in Path(importlib.util.find_spec("vllm").origin).parent.glob("_C*.so"):
        (folder / "vllm" / kernels.name).unlink(missing_ok=True)
        (folder / "vllm" / kernels.name).symlink_to(kernels)
    (plugin := folder / "stand_in-0.dist-info").mkdir()
    (plugin / "METADATA").write_text("Name: stand-in\nVersion: 0\n")
    (plugin / "entry_points.txt").write_text("[vllm.general_plugins]\nstand_in = tests.support.next_plugin:install\n")
