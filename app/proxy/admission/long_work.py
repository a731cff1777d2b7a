"""Chooses where the work on a request's body runs, so that neither streams nor ordinary requests wait for it."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

# Thresholds for the size of the work. The unit is the time to parse one JSON value, also for work that is not parsing.
SMALL = 1024
LARGE = 32_768
# One thread only: under the GIL, each further one would just take time away from the event loop.
_LARGE_BODY_EXECUTOR = ThreadPoolExecutor(1, "large-body")

_T = TypeVar("_T")


async def run(size: int, work: Callable[[], _T]) -> _T:
    """Returns `work()`. Small work runs inline, medium in the default executor, and large on one shared thread."""
    if size <= SMALL:
        return work()
    return await asyncio.get_running_loop().run_in_executor(_LARGE_BODY_EXECUTOR if size >= LARGE else None, work)
