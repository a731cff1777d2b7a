"""Collects a serving process's garbage in pauses that are too short to show between two tokens.

Python's collector stops the process for about a microsecond for each object that it walks. Left alone, it walks the
requests that are open again and again, and now and then all that torch and vLLM have imported, which takes a second.
Requests leave it next to nothing to find.
"""

import asyncio
import gc
import sys
from typing import NoReturn

import psutil

_PERIOD_S = 0.1  # between two collections of the objects that are new
_PERIODS_PER_CHECK = 10  # of the memory
_GROWTH = 1.5  # of the memory or of the number of objects, after which the older ones are collected too
_THRESHOLDS = 50_000, 10, 1_000_000  # Python's own collections remain for a burst within one period


async def collect() -> NoReturn:
    """Start it once the process has loaded what it keeps for good. That is never walked again."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(*_THRESHOLDS)
    process = psutil.Process()

    def in_use() -> tuple[int, int]:
        return process.memory_info().rss, sys.getallocatedblocks()

    while True:
        limits = [_GROWTH * amount for amount in in_use()]
        while all(amount <= limit for amount, limit in zip(in_use(), limits, strict=True)):
            for _ in range(_PERIODS_PER_CHECK):
                await asyncio.sleep(_PERIOD_S)
                gc.collect(1)
        gc.collect()
