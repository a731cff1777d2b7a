"""The node's pool as one of a rank's memories."""

import mmap
from pathlib import Path

import torch


class PoolMap:
    """Keeps the pool mapped between copies, since a new mapping costs a page fault for every 4 KiB."""

    def __init__(self) -> None:
        self._mapped: tuple[int, torch.Tensor] | None = None

    def open(self, path: str) -> torch.Tensor:
        """All its bytes. Each lease has a path of its own, so it is the inode that tells a restarted pool."""
        mapped, inode = self._mapped, Path(path).stat().st_ino
        if mapped is None or mapped[0] != inode:
            with Path(path).open("r+b") as file:
                mapped = self._mapped = inode, torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=torch.uint8)
        return mapped[1]
