"""A disk with no data, whose reads and writes only take time."""

import asyncio
from collections.abc import Sequence
from itertools import count

from ray_epd.app.planner.simulator.simulation_config import Disk
from ray_epd.connectors.pool.disk.index import DiskEntry
from ray_epd.connectors.pool.disk.storage import Listed


class TimedDisk:
    """Implements `Storage`. It serves one read or write at a time, in the order of their arrival."""

    def __init__(self, disk: Disk) -> None:
        self._disk, self._names, self._free_at = disk, count(), 0.0
        self.bytes_written = 0

    async def open(self) -> Listed:
        return Listed({}, 0)

    async def write(self, entries: Sequence[DiskEntry], places: Sequence[int]) -> str:
        self.bytes_written += (nbytes := sum(entry.nbytes for entry in entries))
        await self._occupy(nbytes / self._disk.write_bytes_per_s)
        return str(next(self._names))

    async def read(self, run: Sequence[DiskEntry], places: Sequence[int]) -> list[bool]:
        await self._occupy(sum(entry.nbytes for entry in run) / self._disk.read_bytes_per_s)
        return [True] * len(run)

    async def delete(self, files: Sequence[str]) -> None:
        pass

    async def shrink_leftovers(self, nbytes: int) -> None:
        pass

    async def _occupy(self, seconds: float) -> None:
        now = asyncio.get_running_loop().time()
        self._free_at = max(self._free_at, now) + seconds
        await asyncio.sleep(self._free_at - now)
