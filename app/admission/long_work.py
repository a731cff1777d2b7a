"""Chooses where the work on a request's body runs, so that neither streams nor ordinary requests wait for it."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

# Sizes are in JSON values, or in what takes as long.
SMALL = 1024
LARGE = 32_768
# Python runs one thread at a time, so each further one would only take turns away from the event loop.
_FOR_THE_LARGE = ThreadPoolExecutor(1, "large-body")

_T = TypeVar("_T")


async def run(size: int, work: Callable[[], _T]) -> _T:
    """Small work runs at once, and large work queues for a thread of its own."""
    if size <= SMALL:
        return work()
    return await asyncio.get_running_loop().run_in_executor(_FOR_THE_LARGE if size >= LARGE else None, work)
