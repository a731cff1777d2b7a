"""An encoder beside a language model on one GPU, each in a process of its own: taking turns, and under MPS."""

import multiprocessing
import shutil
import time
from concurrent.futures import ProcessPoolExecutor
from functools import cache

import numpy as np
import torch

from benchmarks.device.model import LanguageModel, VisionTower
from benchmarks.emulated.models import QWEN3_VL_4B
from ray_epd.connectors.device import mps
from ray_epd.connectors.device.streams import mark, wait

_SECONDS = 2.0


def run(device):
    figures = {"taking turns": _measure(device, under_mps=False)}
    if device.type == "cuda" and shutil.which(mps.CONTROL):
        figures["MPS"] = _measure(device, under_mps=True)
    return figures


def _measure(device, under_mps):
    """The mean ms of each kind of step: alone, and beside the other."""

    def process():
        return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _enter, (under_mps,))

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


def _enter(under_mps):
    if under_mps and not mps.join():
        raise RuntimeError("MPS did not start")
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
