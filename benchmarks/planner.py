"""Time to plan a prompt of 128k tokens on 80 layers, down to the address of every piece, with no two pages adjacent."""

import random
import time
from dataclasses import replace
from statistics import median
from typing import Any

import torch

from ray_epd.connectors.layout.layout import Layout, Paging
from ray_epd.connectors.layout.planes import Attention, attention_planes
from ray_epd.connectors.layout.planner import Planner

TOKENS, LAYERS, KV_HEADS, BLOCK = 128 * 1024, 80, 8, 16
PAGES = 2 * TOKENS // BLOCK


def _layout(rank: int, ranks: int) -> Layout:
    heads = KV_HEADS // ranks
    cache = torch.empty(PAGES, heads, BLOCK, 256, dtype=torch.half, device="meta")
    (plane,) = attention_planes("", cache, Attention(Paging(0, BLOCK), PAGES, heads, rank))
    return Layout(rank, tuple(replace(plane, name=str(i), address=i * cache.nbytes) for i in range(LAYERS)))


def run() -> dict[str, Any]:
    tables = [(tuple(random.Random(seed).sample(range(PAGES), TOKENS // BLOCK)),) for seed in range(2)]
    figures = {}
    for prefill, decode in ((4, 4), (4, 8), (8, 4)):
        planner = Planner([_layout(rank, prefill) for rank in range(prefill)], _layout(0, decode))
        times = []
        for _ in range(21):
            began = time.perf_counter()
            pieces = sum(map(len, planner.plan(*tables, 0, TOKENS).values()))
            times.append((time.perf_counter() - began) * 1000)
        figures[f"tp {prefill} to {decode}"] = {
            "pieces": pieces,
            "median_ms": round(median(times), 1),
            "max_ms": round(max(times), 1),
        }
    return figures
