"""The KV of 1,024 tokens of SmolVLM between two processes: in scattered pages, and as one large buffer."""

import asyncio
import time

import numpy as np
import torch

from benchmarks.figures import spread
from ray_epd.configs.schema import TransferConfig
from ray_epd.connectors.layout.copies import Copies
from tests.support.peer import open_transport, peer

LAYERS, PAGES, PAGE_BYTES, PROMPT_PAGES, ROUNDS = 30, 128, 48 << 10, 32, 31
BUFFER = TransferConfig().buffer_size


def run():
    torch.set_num_threads(1)
    cache = torch.zeros(LAYERS * PAGES * PAGE_BYTES, dtype=torch.uint8)
    figures = {}
    for backend in ("mooncake", "p2p"):
        with peer(backend, BUFFER, len(cache)) as source:
            figures[backend] = asyncio.run(_measure(backend, source, cache))
    return figures


def _scattered(rng, address):
    """No two are adjacent."""
    pages = 2 * rng.permutation(PAGES // 2)[:PROMPT_PAGES]
    return address + np.add.outer(np.arange(LAYERS) * PAGES, pages).ravel() * PAGE_BYTES


async def _measure(backend, source, cache):
    transport, rng = await open_transport(backend, cache, BUFFER), np.random.default_rng(0)

    async def speed(copies):
        began = time.perf_counter()
        await transport.read(source.endpoint, copies)
        return copies.nbytes / (time.perf_counter() - began) / 1e9

    rounds = []
    for _ in range(ROUNDS + 1):
        sizes = np.full(LAYERS * PROMPT_PAGES, PAGE_BYTES)
        pages = Copies(_scattered(rng, source.address), _scattered(rng, cache.data_ptr()), sizes)
        whole = Copies(*np.array([[source.address], [cache.data_ptr()], [pages.nbytes]]))
        rounds.append((await speed(pages), await speed(whole)))
    scattered, one_buffer = np.array(rounds[1:]).T
    return {
        "scattered_gb_s": spread(scattered),
        "one_buffer_gb_s": spread(one_buffer),
        "ratio": spread(scattered / one_buffer),
    }
