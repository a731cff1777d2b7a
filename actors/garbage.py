"""Collects a serving process's garbage in pauses that are too short to show between two tokens.

Python's collector stops the process for about a microsecond for each object that it walks. Left alone, it walks the
open requests again and again, and now and then all that torch and vLLM have imported, which takes a second. Here an
object is walked once while it is new, and again only when the process has grown. So a request must leave no reference
cycles behind: they would keep its memory until then.
"""

import asyncio
import gc
import sys
from typing import NoReturn

import psutil

_PERIOD_S = 0.1  # between two collections of the objects that are new
_PERIODS_PER_CHECK = 10  # of the memory
# The memory may grow by so much before all objects are walked. The more of them there are, the longer that is put off.
_BYTES_PER_OBJECT, _LEAST_BYTES, _MOST_BYTES = 8 << 10, 64 << 20, 1 << 30
_MOST_OBJECTS = 10_000_000  # small ones reuse freed memory, so their growth has a limit of its own
_THRESHOLDS = 50_000, 10, 1_000_000  # Python's own collections remain for a burst within one period


async def collect() -> NoReturn:
    """Start it once the process has loaded what it keeps for good. That is never walked again."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(*_THRESHOLDS)
    process, frozen = psutil.Process(), sys.getallocatedblocks()
    while True:
        least_memory, fewest_objects = process.memory_info().rss, sys.getallocatedblocks()
        while True:
            for _ in range(_PERIODS_PER_CHECK):
                await asyncio.sleep(_PERIOD_S)
                gc.collect(1)
            memory, objects = process.memory_info().rss, sys.getallocatedblocks()
            allowed = min(max(_LEAST_BYTES, _BYTES_PER_OBJECT * (objects - frozen)), _MOST_BYTES)
            if memory > least_memory + allowed or objects > fewest_objects + _MOST_OBJECTS:
                break
            least_memory, fewest_objects = min(memory, least_memory), min(objects, fewest_objects)
        gc.collect()
