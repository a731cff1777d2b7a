"""How long steps take on the device, and how long the host takes to launch them: what the roofline estimates."""

import time

import numpy as np

from benchmarks.device.model import LanguageModel, VisionTower
from benchmarks.emulated.models import QWEN3_8B, QWEN3_VL_4B
from ray_epd.connectors.device.streams import mark, wait

MODELS = {"Qwen3-8B": QWEN3_8B, "Qwen3-VL-4B": QWEN3_VL_4B["text_config"]}
STREAMS = ((1, 1024), (16, 1024), (64, 1024), (256, 1024), (8, 16384), (32, 8192))  # and the tokens of each
PROMPTS = ((600, 0), (1024, 0), (2048, 0), (8192, 0), (2048, 8192), (2048, 32768))  # tokens, and those cached
IMAGES = ((1, 256), (8, 256), (1, 1024), (1, 2040), (4, 2040), (1, 8160))  # and the embeddings of each; 1080p has 2,040
_WARM_S, _ROUNDS = 0.4, 7  # a device under load lowers its clock, so it gets some load first


def run(device):
    figures = {}
    for name, config in MODELS.items():
        model = LanguageModel(config, device)
        figures[name] = {
            "streams": [[*sizes, *timed(model.streams(*sizes), device)] for sizes in STREAMS],
            "prompts": [[*sizes, *timed(model.prompt(*sizes), device)] for sizes in PROMPTS],
        }
    tower = VisionTower(QWEN3_VL_4B["vision_config"], device)
    figures["Qwen3-VL-4B"]["images"] = [[*sizes, *timed(tower.images(*sizes), device)] for sizes in IMAGES]
    return figures


def timed(step, device):
    """The median ms until the step is done, and until it is launched."""

    def once():
        began = time.perf_counter()
        step()
        launched = time.perf_counter()
        wait(mark(device))
        return time.perf_counter() - began, launched - began

    once()  # compiles
    warm_at = time.perf_counter() + _WARM_S
    while time.perf_counter() < warm_at:
        once()
    return (1e3 * np.median([once() for _ in range(_ROUNDS)], axis=0)).round(2).tolist()
