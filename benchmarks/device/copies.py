"""Saves, loads and hand-offs of 8,192 tokens beside a busy stream, each against one plain copy of the same size.

Runs on the GPU or NPU if there is one. Needs only torch and NumPy.
"""

import threading
import time
from contextlib import contextmanager

import numpy as np
import torch

from benchmarks.figures import spread
from ray_epd.connectors.device.memory import Memory
from ray_epd.connectors.device.page_copier import PageCopier
from ray_epd.connectors.device.streams import SideStream, mark, pinned_bytes, wait
from ray_epd.connectors.layout.copies import Copies
from tests.device.rig import CPU, End, KVCache, PoolFile, connect, hand_over, real_devices

LAYERS, PAGES, ROUNDS, BUFFER = 64, 8192 // KVCache.BLOCK, 5, 128 << 20


def run():
    devices = real_devices()[:2] or [CPU, CPU]
    SideStream(devices[0]).enter()
    torch.set_num_threads(1)  # as in an engine
    figures = {"device": "cpu" if devices[0] == CPU else torch.get_device_module(devices[0]).get_device_name()}
    with _busy(devices[0]) as steps:
        figures["steps_per_s_alone"] = round(_timed(lambda: time.sleep(1), steps)[1], 1)
        for name, token_major in (("head_major", False), ("token_major", True)):
            figures[name] = _measure(devices, token_major, steps, figures["steps_per_s_alone"])
    return figures


@contextmanager
def _busy(device):
    """A model whose steps are many short kernels, launched from Python. Yields the list of the steps' ends."""
    steps, stop = [], threading.Event()

    def model():
        side, dtype = (128, torch.float32) if device == CPU else (2048, torch.bfloat16)
        weights = torch.zeros(side, side, dtype=dtype, device=device)
        while not stop.is_set():
            for _ in range(100):
                weights @ weights
            wait(mark(device))
            steps.append(time.perf_counter())

    running = SideStream(device).thread().submit(model)
    while not steps and not running.done():
        time.sleep(0.01)
    try:
        yield steps
    finally:
        stop.set()
        running.result()


def _timed(work, steps):
    """Its seconds, and the model's steps a second meanwhile."""
    began, before = time.perf_counter(), len(steps)
    work()
    seconds = time.perf_counter() - began
    return seconds, (len(steps) - before) / seconds


def _measure(devices, token_major, steps, steps_alone):
    device = devices[0]
    heads, content = (2, 256) if device == CPU else (4, 512)  # 256 MiB, or 1 GiB
    cache = KVCache(device, LAYERS, 2 * PAGES, heads, content, token_major)
    blocks, nbytes = np.random.default_rng(0).permutation(2 * PAGES)[:PAGES], PAGES * cache.page_bytes
    pool, copier = PoolFile(nbytes), PageCopier(Memory(cache.layers))
    pages, flat = cache.pages(blocks, pool), torch.empty(nbytes, dtype=torch.uint8, device=device)
    pinned = pinned_bytes(nbytes, device)

    def plain(target, source):
        target.copy_(source, non_blocking=True)
        wait(mark(device))

    pairs = {
        "save": (lambda: copier.save(cache.share, pages, None).result(), lambda: plain(pinned, flat)),
        "load": (lambda: copier.load(cache.share, pages, None).result(), lambda: plain(flat, pinned)),
    }
    if len(devices) > 1:  # NCCL and HCCL need two
        far = torch.empty(nbytes, dtype=torch.uint8, device=devices[1])
        sender, receiver = End(devices[1], BUFFER), End(device, BUFFER)
        connect(sender, receiver, f"token-major {token_major}")
        size = cache.page_bytes // LAYERS
        targets = np.add.outer([layer.data_ptr() for layer in cache.layers], blocks * size).ravel()
        sources = far.data_ptr() + np.random.default_rng(1).permutation(len(targets)) * size
        copies, memory = Copies(sources, targets, np.full_like(targets, size)), Memory(cache.layers)
        pairs["hand_off"] = (
            lambda: hand_over(sender, Memory([far]), receiver, memory, copies),
            lambda: plain(flat, far),
        )

    figures = {}
    for name, (ours, one_copy) in pairs.items():
        rounds = np.array([(*_timed(ours, steps), _timed(one_copy, steps)[0]) for _ in range(ROUNDS + 1)][1:])
        seconds, steps_meanwhile, plain_seconds = rounds.T
        figures[name] = {
            "gb_s": spread(nbytes / seconds / 1e9),
            "one_copy_gb_s": spread(nbytes / plain_seconds / 1e9),
            "share_of_the_models_steps_kept": spread(steps_meanwhile / steps_alone),
        }
    return figures
