"""A p2p channel between two processes over the real NCCL or HCCL, whose peer stalls and dies.

NCCL refuses two ranks on one GPU unless it takes them to be on two hosts. So with one GPU, the peer gets a host id of
its own, and the bytes go through sockets.
"""

import multiprocessing
import os
import signal
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import cache

import numpy as np
import pytest
import torch

from ray_epd.connectors.device.memory import Memory
from ray_epd.connectors.layout.copies import Copies, TransferError
from ray_epd.connectors.transports import p2p_channel
from tests.device.rig import End, noise, real_devices

HOST, BUFFER, PIECE, PIECES = "127.0.0.1", 4 << 20, 65536, 100
ORDER = np.random.default_rng(0).permutation(PIECES)


@cache
def sending_end():
    device = real_devices()[-1]
    if device.index == 0:
        os.environ["NCCL_HOSTID"] = "the peer"
    return End(device, BUFFER), noise(PIECES * PIECE).to(device)


def join(port):
    end, store = sending_end()[0], p2p_channel.join_store(HOST, port)
    end.channel = end.thread.submit(p2p_channel.Channel, store, "pair", p2p_channel.SENDER, HOST, end.staging).result()


def send():
    end, content = sending_end()
    sources = content.data_ptr() + ORDER * PIECE
    end.thread.submit(end.channel.send, Memory([content]), Copies(sources, sources, np.full(PIECES, PIECE))).result()


class Receiver:
    def __init__(self, device):
        self.end, self.target = End(device, BUFFER), torch.empty(PIECES, PIECE, dtype=torch.uint8, device=device)

    @contextmanager
    def paired(self):
        """Yields the peer's process, and a function that kills it."""
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as peer:
            pid, store, end = peer.submit(os.getpid).result(), p2p_channel.host_store(HOST), self.end
            try:
                joined = peer.submit(join, store.port)
                opened = end.thread.submit(p2p_channel.Channel, store, "pair", p2p_channel.RECEIVER, HOST, end.staging)
                joined.result(120)
                end.channel = opened.result(120)
                yield peer, lambda: os.kill(pid, signal.SIGKILL)
            finally:
                if pid in [child.pid for child in multiprocessing.active_children()]:
                    os.kill(pid, signal.SIGKILL)

    def receive(self):
        self.target.zero_().cpu()
        targets = self.target.data_ptr() + np.arange(PIECES) * PIECE
        copies = Copies(targets, targets, np.full(PIECES, PIECE))
        return self.end.thread.submit(self.end.channel.receive, Memory([self.target]), copies)

    def assert_bytes_arrive(self, peer):
        received = self.receive()
        peer.submit(send).result(60)
        received.result(60)
        assert torch.equal(self.target.cpu(), noise(PIECES * PIECE).view(PIECES, PIECE)[ORDER])


def test_a_peer_that_stalls_or_dies_costs_one_transfer_and_stops_no_step(monkeypatch):
    devices = real_devices()
    if len(devices) < 2 and not (devices and devices[0].type == "cuda"):
        pytest.skip("needs a GPU, or two NPUs")
    monkeypatch.setattr(p2p_channel, "TIMEOUT_S", 3.0)
    receiver, ones = Receiver(devices[0]), torch.ones(64, 64, device=devices[0])
    assert (ones @ ones)[0, 0].item() == 64

    for fault in ("stalls", "dies"):
        with receiver.paired() as (peer, kill):
            receiver.assert_bytes_arrive(peer)
            received = receiver.receive()
            time.sleep(0.5)
            assert (ones @ ones)[0, 0].item() == 64 and not received.done()
            if fault == "dies":
                kill()
            assert isinstance(received.exception(60), TransferError)

    with receiver.paired() as (peer, _):  # both slots of the buffer were in use at a fault, and are free again
        receiver.assert_bytes_arrive(peer)
        receiver.end.thread.submit(receiver.end.channel.close).result(60)
