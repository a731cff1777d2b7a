"""Runs a serving process's garbage collection in pauses that are too short to affect the ITL.

Python's collector stops the process for about a microsecond for each object that it walks. Left alone, it walks the
open requests' objects again and again. Now and then it also walks everything that torch and vLLM have imported, which
takes a second.

Here an object is walked once while it is new, and again only when the process's memory has grown. So a request must
leave no reference cycles behind: they would keep its memory until that next full collection.
"""

import asyncio
import gc
import sys
from typing import NoReturn

import psutil

_PERIOD_S = 0.1  # between two collections of the objects that are new
_PERIODS_PER_CHECK = 10  # periods between two checks of the process's memory
# How much the memory may grow before a full collection: so many bytes per object, within these bounds. A process with
# more objects pauses for longer, so it collects less often.
_BYTES_PER_OBJECT, _LEAST_BYTES, _MOST_BYTES = 8 << 10, 64 << 20, 1 << 30
_MOST_OBJECTS = 10_000_000  # a separate limit on growth in objects, since small ones reuse freed memory
# Python's automatic collections stay on, with thresholds that only a burst of allocations within one period reaches.
_THRESHOLDS = 50_000, 10, 1_000_000


async def collect() -> NoReturn:
    """Collects garbage for ever.

    It first freezes all existing objects, so that they are never walked again. So start it after the process has loaded
    its permanent objects.
    """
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
