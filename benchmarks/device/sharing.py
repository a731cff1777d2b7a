"""An encoder beside a language model on one GPU, each in a process of its own: taking turns, and under MPS."""

import multiprocessing
import os
import shutil
import subprocess
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import cache

import numpy as np
import torch

from benchmarks.device.model import LanguageModel, VisionTower
from benchmarks.emulated.models import QWEN3_VL_4B
from ray_epd.connectors.device.streams import mark, wait

_SECONDS = 2.0
_CONTROL = "nvidia-cuda-mps-control"


def run(device):
    figures = {"taking turns": _measure(device, {})}
    if device.type == "cuda" and shutil.which(_CONTROL):
        with _mps() as environment:
            figures["MPS"] = _measure(device, environment)
    return figures


@contextmanager
def _mps():
    """A daemon of our own, which only processes with these variables use."""
    with tempfile.TemporaryDirectory() as folder:
        ours = {"CUDA_MPS_PIPE_DIRECTORY": folder, "CUDA_MPS_LOG_DIRECTORY": folder}
        subprocess.run([_CONTROL, "-d"], env=os.environ | ours, check=True)
        try:
            yield ours
        finally:
            subprocess.run([_CONTROL], input=b"quit\n", env=os.environ | ours, check=True, timeout=60)


def _measure(device, environment):
    """The mean ms of each kind of step: alone, and beside the other."""

    def process():
        return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _enter, (environment,))

    with process() as encoder, process() as language:

        def together(*kinds):
            start = time.time() + 0.2
            runs = [(encoder if kind == "image" else language).submit(_repeat, device, kind, start) for kind in kinds]
            return [run.result() for run in runs]

        together("image", "streams", "prompt")  # compiles
        alone = {kind: together(kind)[0] for kind in ("image", "streams", "prompt")}
        return {"alone": alone} | {
            f"image and {kind}": dict(zip(("image", kind), together("image", kind), strict=True))
            for kind in ("streams", "prompt")
        }


def _enter(environment):
    os.environ.update(environment)
    torch.set_num_threads(1)


@cache
def _step(device, kind):
    if kind == "image":
        return VisionTower(QWEN3_VL_4B["vision_config"], device).images(1, 2040)
    model = LanguageModel(QWEN3_VL_4B["text_config"], device)
    return model.streams(16, 8192) if kind == "streams" else model.prompt(2048)


def _repeat(device, kind, start):
    step, ends = _step(device, kind), []
    time.sleep(max(0.0, start - time.time()))
    while len(ends) < 2 or time.time() < start + _SECONDS:
        step()
        wait(mark(device))
        ends.append(time.perf_counter())
    return round(1e3 * float(np.diff(ends).mean()), 2)
