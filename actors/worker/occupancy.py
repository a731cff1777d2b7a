"""How busy a worker's engine has been in the last few seconds, and how many jobs have queued for it."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from math import exp

from ray_epd.connectors.records import Usage

_MEMORY_S = 5.0  # what lies this far back counts 1/e


class Occupancy:
    def __init__(self) -> None:
        self._jobs = {"queued": 0, "computing": 0, "streaming": 0}
        self._usage, self._since = Usage(), 0.0

    def read(self) -> Usage:
        """Brings the moving averages up to now, and returns them. The counts have not changed since the last call."""
        now, old = asyncio.get_running_loop().time(), self._usage
        elapsed, self._since = now - self._since, now
        computing, streams = self._jobs["computing"], self._jobs["streaming"]
        busy, queued = bool(computing or streams), self._jobs["queued"] + max(0, computing - 1)
        kept = exp(-elapsed / _MEMORY_S)  # the weight that is left to the old averages
        self._usage = Usage(
            busy + (old.busy - busy) * kept,
            queued + (old.queued - queued) * kept,
            streams + (old.streams - streams) * kept,
            old.busy_seconds + busy * elapsed,
        )
        return self._usage

    @contextmanager
    def job(self, phase: str, counts: bool = True) -> Iterator[None]:
        """Counts a job while the block lasts: `queued`, then `computing` until its first result, then `streaming`."""
        self.read()
        self._jobs[phase] += counts
        try:
            yield
        finally:
            self.read()
            self._jobs[phase] -= counts
