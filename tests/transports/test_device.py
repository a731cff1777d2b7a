"""The transports' device code, on every kind of device that this machine has.

Needs only torch and NumPy, and no install: python tests/transports/test_device.py
"""

import importlib.util
import multiprocessing
import sys
import types
import unittest
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch

if importlib.util.find_spec("ray_epd") is None:
    sys.modules["ray_epd"] = types.ModuleType("ray_epd")
    sys.modules["ray_epd"].__path__ = [str(Path(__file__).parents[2])]
if importlib.util.find_spec("torch_npu"):
    importlib.import_module("torch_npu")

from ray_epd.connectors import channel
from ray_epd.connectors.copies import Copies
from ray_epd.connectors.device import Memory, enter, mark

ACCELERATOR = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
DEVICES = [torch.device(ACCELERATOR.type, i) for i in range(torch.accelerator.device_count())] if ACCELERATOR else []
CPU = torch.device("cpu")
NBYTES = 8 << 20
CONTENT = torch.from_numpy(np.random.default_rng(0).integers(1, 256, NBYTES, np.uint8))


def scattered():
    """Offsets of pieces of many sizes, aligned and not, with what they must leave in zeroed memory."""
    rng = np.random.default_rng(1)
    size = rng.choice([1, 6, 64, 4096, 49_152, 200_000], 40)
    source, target = (rng.permutation(40) * 204_800 + np.where(size < 64, 3, 0) for _ in range(2))
    expected = torch.zeros(NBYTES, dtype=torch.uint8)
    for a, b, n in zip(source, target, size, strict=True):
        expected[b : b + n] = CONTENT[a : a + n]
    return source, target, size, expected


def settle(device):
    if event := mark(device):
        event.synchronize()


def run_end(end, device, store):
    source, target, size, _ = scattered()
    enter(device)
    cache = CONTENT.to(device) if end == channel.SENDER else torch.zeros_like(CONTENT, device=device)
    staging = channel.Staging(torch.empty(256 << 10, dtype=torch.uint8, device=device), 2)
    link = channel.Channel(store, "test", end, "127.0.0.1", staging)
    copies = Copies(cache.data_ptr() + source, cache.data_ptr() + target, size)
    (link.send if end == channel.SENDER else link.receive)(Memory([cache]), copies)
    return link, cache.cpu()


def send(device, port):
    store = channel.join_store("127.0.0.1", port)
    _open_until_received = run_end(channel.SENDER, device, store)
    store.wait(["received"])


class DeviceCode(unittest.TestCase):
    def test_pieces_move_within_a_device_and_between_it_and_the_host(self):
        source, target, size, expected = scattered()
        for here, there in {(a, b) for a in (CPU, *DEVICES[:1]) for b in (CPU, *DEVICES[:1])}:
            device = there if here == CPU else here
            origin, cache = CONTENT.to(here), torch.zeros_like(CONTENT, device=there)
            settle(device)
            copies = Copies(origin.data_ptr() + source, cache.data_ptr() + target, size)
            with (
                self.subTest(source=str(here), target=str(there)),
                ThreadPoolExecutor(1, "", enter, (device,)) as thread,
            ):
                thread.submit(Memory([cache]).copy_from, Memory([origin]), copies).result()
                thread.submit(settle, device).result()
                self.assertTrue(torch.equal(cache.cpu(), expected))

    def test_a_copy_outside_the_memory_is_refused(self):
        memory, start = Memory([CONTENT]), CONTENT.data_ptr()
        for source in (start - 1, start + NBYTES - 3):
            with self.assertRaisesRegex(ValueError, "outside the cache"):
                memory.copy_from(memory, Copies(np.array([source]), np.array([start]), np.array([4])))

    def test_pieces_cross_a_channel_between_processes(self):
        """NCCL and HCCL need two devices."""
        for sender, receiver in [(CPU, CPU), *([DEVICES[:2]] if len(DEVICES) > 1 else [])]:
            with self.subTest(device=receiver.type):
                store = channel.host_store("127.0.0.1")
                process = multiprocessing.get_context("spawn").Process(target=send, args=(sender, store.port))
                process.start()
                self.addCleanup(process.kill)
                link, received = run_end(channel.RECEIVER, receiver, store)
                store.set("received", "")
                process.join(60)
                link.close()
                self.assertTrue(torch.equal(received, scattered()[-1]))


if __name__ == "__main__":
    unittest.main(verbosity=2)
