"""The makers' wheel of vLLM 0.35 as a folder for PYTHONPATH, able to run a tiny model on this CPU.

It runs the GPU's own model runners, with their Triton kernels under Triton's interpreter. The wheel's compiled kernels
need CUDA, so those of our 0.32 CPU build take their place. A token takes about half a second.
"""

import importlib.util
import re
import subprocess
import sys
from pathlib import Path

from tests.support.servers import ROOT

PACKAGES = ("vllm", "orjson", "compressed-tensors", "xgrammar")


def gpu_runners():
    """The environment for it. vLLM keeps Triton without a driver only if the list of devices is empty."""
    return {
        "PYTHONPATH": f"{overlay()}:{ROOT}",
        "VLLM_TARGET_DEVICE": "cpu",
        "TRITON_INTERPRET": "1",
        "CUDA_VISIBLE_DEVICES": "",
    }


def overlay():
    lock = (ROOT / "requirements/cuda.txt").read_text()
    pins = "".join(re.search(rf"^{name}==.*\n(    --hash.*\n)+", lock, re.M)[0] for name in PACKAGES)
    folder = Path(sys.prefix) / "next-vllm"
    if not (folder / "pins.txt").exists() or (folder / "pins.txt").read_text() != pins:
        install = [Path(sys.executable).parent / "uv", "pip", "install", "--python", sys.executable, "--quiet"]
        options = ["--no-deps", "--require-hashes", "--compile-bytecode", "--target", folder, "-r", "-"]
        subprocess.run([*install, *options], input=pins, text=True, check=True)
        for kernels in Path(importlib.util.find_spec("vllm").origin).parent.glob("_C*.so"):
            (folder / "vllm" / kernels.name).unlink(missing_ok=True)
            (folder / "vllm" / kernels.name).symlink_to(kernels)
        plugin = folder / "stand_in-0.dist-info"
        plugin.mkdir(exist_ok=True)
        (plugin / "METADATA").write_text("Name: stand-in\nVersion: 0\n")
        (plugin / "entry_points.txt").write_text(
            "[vllm.general_plugins]\nstand_in = tests.support.next_plugin:install\n"
        )
        (folder / "pins.txt").write_text(pins)
    return folder
