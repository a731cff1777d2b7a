"""Moving averages of how busy a worker's engine is and how many jobs queue for it, over 5 s and over a minute."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from math import exp

from ray_epd.connectors.records import Usage

_MEMORY_S = 5.0  # the averages' time constant: a moment this long ago has weight 1/e
_LONG_MEMORY_S = 60.0


class Occupancy:
    def __init__(self) -> None:
        self._jobs = {"queued": 0, "computing": 0, "streaming": 0}
        self._usage, self._since = Usage(), 0.0

    def read(self) -> Usage:
        """Brings the moving averages up to now, and returns them. Must be called before each change of the counts."""
        now, old = asyncio.get_running_loop().time(), self._usage
        elapsed, self._since = now - self._since, now
        computing, streams = self._jobs["computing"], self._jobs["streaming"]
        busy, queued = bool(computing or streams), self._jobs["queued"] + max(0, computing - 1)

        def means(before: Usage, memory_s: float) -> tuple[float, float, float]:
            kept = exp(-elapsed / memory_s)  # the weight that is left to the old averages
            return (
                busy + (before.busy - busy) * kept,
                queued + (before.queued - queued) * kept,
                streams + (before.streams - streams) * kept,
            )

        last_minute = Usage(*means(old.last_minute or Usage(), _LONG_MEMORY_S))
        self._usage = Usage(*means(old, _MEMORY_S), old.busy_seconds + busy * elapsed, last_minute)
        return self._usage

    @contextmanager
    def job(self, phase: str, counts: bool = True) -> Iterator[None]:
        """Counts a job in a phase while the block lasts, unless `counts` is false.

        A job is `queued`, then `computing` until its first result, and then `streaming`.
        """
        self.read()
        self._jobs[phase] += counts
        try:
            yield
        finally:
            self.read()
            self._jobs[phase] -= counts
