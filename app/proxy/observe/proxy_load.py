"""Measures this proxy replica's CPU use, and what it is spent on. The GIL limits a replica to about one core."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Sequence
from math import exp
from typing import NoReturn

import numpy as np

_PERIOD_S = 1.0
_TIME_CONSTANT_S = 5.0  # of the exponential moving average in `cores`
_SAMPLES_KEPT = 1800  # a sample is the traffic and the CPU time of one period; periods without traffic give none
_MIN_SAMPLES = 10


class ProxyLoad:
    def __init__(self, handled: Callable[[], Sequence[int]] = tuple) -> None:
        """`handled` returns the totals of requests, media items and output tokens since the proxy started."""
        self.cores = 0.0  # above 1 if threads decode media beside the event loop
        self._handled = handled
        # Each sample is (requests, media items, tokens, elapsed seconds, CPU seconds).
        self._samples: deque[tuple[float, ...]] = deque(maxlen=_SAMPLES_KEPT)

    async def measure(self) -> NoReturn:
        """Samples the CPU use for ever. Start it after vLLM is imported, so that the import does not count as load."""
        while True:
            began, used, before = time.monotonic(), time.process_time(), self._handled()
            await asyncio.sleep(_PERIOD_S)
            elapsed, used = time.monotonic() - began, time.process_time() - used
            self.cores = used / elapsed + (self.cores - used / elapsed) * exp(-elapsed / _TIME_CONSTANT_S)
            if any(amounts := [now - then for now, then in zip(self._handled(), before, strict=True)]):
                self._samples.append((*amounts, elapsed, used))

    def costs(self) -> list[float] | None:
        """Returns the CPU seconds for each request, media item and token, or None if there are too few samples.

        They come from a least-squares fit, which also has a term for the CPU use of an idle proxy.
        """
        if len(self._samples) < _MIN_SAMPLES:
            return None
        rows = np.array(self._samples)
        rows = rows[rows[:, -1] <= np.percentile(rows[:, -1], 98)]  # drop outliers: the first requests also load code
        amounts, used = rows[:, :-1], rows[:, -1]
        while (costs := np.linalg.lstsq(amounts, used)[0]).min() < -1e-12:
            amounts[:, costs.argmin()] = 0
        return [max(0.0, float(cost)) for cost in costs[:-1]]
