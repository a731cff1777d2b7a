"""How busy this proxy replica is, and with what. Python lets it use about one core."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Sequence
from math import exp
from typing import NoReturn

import numpy as np

_PERIOD_S = 1.0
_MEMORY_S = 5.0  # what lies this far back counts 1/e
_SECONDS_KEPT = 1800  # in which something was handled
_FEWEST_SECONDS = 10


class ProxyLoad:
    def __init__(self, handled: Callable[[], Sequence[int]] = tuple) -> None:
        """`handled` counts requests, media items and tokens since the start."""
        self.cores = 0.0  # above 1 if threads decode media beside the event loop
        self._handled = handled
        self._seconds: deque[tuple[float, ...]] = deque(maxlen=_SECONDS_KEPT)  # each has its amounts, then its CPU time

    async def measure(self) -> NoReturn:
        """Start it after vLLM's import, which is no load."""
        while True:
            began, used, before = time.monotonic(), time.process_time(), self._handled()
            await asyncio.sleep(_PERIOD_S)
            elapsed, used = time.monotonic() - began, time.process_time() - used
            self.cores = used / elapsed + (self.cores - used / elapsed) * exp(-elapsed / _MEMORY_S)
            if any(amounts := [now - then for now, then in zip(self._handled(), before, strict=True)]):
                self._seconds.append((*amounts, elapsed, used))

    def costs(self) -> list[float] | None:
        """The CPU seconds for each request, item and token, fitted beside the cost of idling. None if too early."""
        if len(self._seconds) < _FEWEST_SECONDS:
            return None
        rows = np.array(self._seconds)
        rows = rows[rows[:, -1] <= np.percentile(rows[:, -1], 98)]  # the first requests also load code
        amounts, used = rows[:, :-1], rows[:, -1]
        while (costs := np.linalg.lstsq(amounts, used)[0]).min() < -1e-12:
            amounts[:, costs.argmin()] = 0
        return [max(0.0, float(cost)) for cost in costs[:-1]]
