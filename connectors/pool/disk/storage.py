"""What the disk cache needs of a disk. `folder.py` provides it, and simulations have their own."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from ray_epd.connectors.pool.disk.index import DiskEntry

READS_AT_ONCE, WRITES_AT_ONCE = 8, 4


class Listed(NamedTuple):
    files: dict[str, list[DiskEntry]]  # oldest first
    damaged: int  # files that were missing or unlisted because of damage, and a damaged database


class Storage(Protocol):
    """Each method raises OSError if the disk fails. `places` has each entry's offset in the pool's memory."""

    async def open(self) -> Listed:
        """Returns the complete files, and deletes what a kill has left of others. It may be called again."""

    async def write(self, entries: Sequence[DiskEntry], places: Sequence[int]) -> str:
        """Writes a new file, sets each entry's checksum, and returns the file's name. A failure leaves nothing."""

    async def read(self, run: Sequence[DiskEntry], places: Sequence[int]) -> list[bool]:
        """Reads consecutive entries of one file, and returns whether each matches its checksum."""

    async def delete(self, files: Sequence[str]) -> None: ...

    async def shrink_leftovers(self, nbytes: int) -> None:
        """Deletes what the application's earlier connectors have left in other folders, down to this size."""
