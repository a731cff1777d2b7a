"""What the tests and the benchmark of the device code share. Needs only torch and NumPy."""

import mmap
import os
from concurrent.futures import ThreadPoolExecutor
from math import prod

import numpy as np
import torch

from ray_epd.connectors.device.page_copier import Pages
from ray_epd.connectors.device.streams import SideStream
from ray_epd.connectors.layout.layout import Layout, Paging
from ray_epd.connectors.layout.page_format import PageFormat
from ray_epd.connectors.layout.planes import Attention, attention_planes
from ray_epd.connectors.transports import collectives, p2p_channel

CPU = torch.device("cpu")


def real_devices():
    """Torch loads torch_npu by itself."""
    if not torch.accelerator.is_available():
        return []
    kind = torch.accelerator.current_accelerator().type
    return [torch.device(kind, index) for index in range(torch.accelerator.device_count())]


def noise(nbytes, seed=0):
    return torch.from_numpy(np.random.default_rng(seed).integers(0, 1 << 63, nbytes // 8).view(np.uint8))


class PoolFile:
    """Memory as a connector actor has it."""

    def __init__(self, nbytes):
        self._file = os.fdopen(os.memfd_create("pool"), "r+b")
        self._file.truncate(nbytes)
        self.path = f"/proc/{os.getpid()}/fd/{self._file.fileno()}"
        self.bytes = torch.frombuffer(mmap.mmap(self._file.fileno(), 0), dtype=torch.uint8)


class KVCache:
    """One storage for each layer, as vLLM 0.35 has it."""

    BLOCK = 16

    def __init__(self, device, layers, blocks, heads=2, content=256, token_major=False, alignment=1):
        """`content` is the bytes of one head's K and V for one token. vllm-ascend aligns views as we do here."""
        shape = (blocks, self.BLOCK, heads, content) if token_major else (blocks, heads, self.BLOCK, content)
        rooms = [torch.empty(prod(shape) + alignment - 1, dtype=torch.uint8, device=device) for _ in range(layers)]
        self.storages = [room.narrow(0, -room.data_ptr() % alignment, prod(shape)).view(shape) for room in rooms]
        self.layers = [storage.transpose(1, 2) if token_major else storage for storage in self.storages]
        attention = Attention(Paging(0, self.BLOCK), blocks, heads, 0)
        planes = [attention_planes(f"{n:03}", layer, attention) for n, layer in enumerate(self.layers)]
        self.layout = Layout(0, tuple(plane for layer in planes for plane in layer))
        form = PageFormat([self.layout])
        self.share, self.page_bytes = form.share(self.layout), form.page_bytes[0]

    def pages(self, blocks, pool):
        """These blocks, and the pool's first pages."""
        return Pages(np.zeros_like(blocks), blocks, pool.path, np.arange(len(blocks)) * self.page_bytes)


class End:
    """One end of a channel, with its thread."""

    def __init__(self, device, buffer_bytes):
        collectives.prepare(device)
        self.thread = SideStream(device).thread()
        self.staging = p2p_channel.Staging(torch.empty(buffer_bytes, dtype=torch.uint8, device=device), 2)


def connect(sender, receiver, name="test"):
    store = p2p_channel.host_store("127.0.0.1")
    with ThreadPoolExecutor(1) as joining:
        stores = store, joining.submit(p2p_channel.join_store, "127.0.0.1", store.port).result()
    opened = [
        end.thread.submit(p2p_channel.Channel, stores[rank], name, rank, "127.0.0.1", end.staging)
        for rank, end in enumerate((sender, receiver))
    ]
    sender.channel, receiver.channel = (future.result(120) for future in opened)


def hand_over(sender, source, receiver, target, copies):
    sent = sender.thread.submit(sender.channel.send, source, copies)
    receiver.thread.submit(receiver.channel.receive, target, copies).result()
    sent.result()
