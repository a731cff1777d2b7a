"""The environment of a process that imports vLLM for CUDA, or vllm-ascend on top of the release that it needs."""

import os
import subprocess
import sys
from pathlib import Path

from tests.support.next_vllm import overlay
from tests.support.servers import ROOT

ASCEND = "vllm-ascend==0.35.0rc1 --hash=sha256:ab2c6d24d53776cf4136216a00c8c0feefa1e55bc97fff7b10c9f11a14e15527\n"
ASCEND_VLLM = "0.35"
ASCEND_PLUGINS = "ascend,ascend_kv_connector,ascend_model,ascend_model_loader"


def environment(device, home):
    """Both write caches and logs under `home`. Only the vendor's own plugins are loaded."""
    folders = [ROOT, overlay(ASCEND_VLLM), _ascend()] if device == "npu" else [ROOT, overlay()]
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("VLLM_")}
    inherited.pop("CUDA_VISIBLE_DEVICES", None)
    if device == "cuda":  # vLLM then keeps Triton, although that finds no driver
        inherited |= {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}
    return inherited | {
        "VENDOR_DEVICE": device,
        "PYTHONPATH": os.pathsep.join(map(str, folders)),
        "HOME": str(home),
        "HF_HUB_OFFLINE": "1",
        "OMP_NUM_THREADS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_PLUGINS": ASCEND_PLUGINS if device == "npu" else "",
    }


def fake_package(folder, name, group, source):
    """A module whose `load` is an entry point of this group, for whoever has the folder on its path."""
    (folder / f"{name}.py").write_text(source)
    (metadata := folder / f"{name}-0.dist-info").mkdir()
    (metadata / "METADATA").write_text(f"Name: {name}\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text(f"[{group}]\n{name} = {name}:load\n")


def _ascend():
    """The wheel is built for Python 3.12. Only its Python files are used, and they run on ours."""
    folder = Path(sys.prefix) / "vllm-ascend"
    if not (folder / "pins.txt").exists() or (folder / "pins.txt").read_text() != ASCEND:
        install = [Path(sys.executable).parent / "uv", "pip", "install", "--python", sys.executable, "--quiet"]
        platform = ["--python-version", "3.12", "--python-platform", "x86_64-manylinux_2_34"]
        options = ["--no-deps", "--require-hashes", "--target", folder, "-r", "-"]
        subprocess.run([*install, *platform, *options], input=ASCEND, text=True, check=True)
        (folder / "pins.txt").write_text(ASCEND)
    return folder
