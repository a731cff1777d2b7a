"""Maps the node's pool into a rank's process, as a tensor of bytes."""

import mmap
import threading
import time
from pathlib import Path

import torch

_IDLE_S = 60.0


class PoolMap:
    """Keeps the pool mapped between copies, since a new mapping costs a page fault for every 4 KiB.

    A pool that has not been used for a while is unmapped. Otherwise the mapping would keep the pool's memory allocated
    after its connector has died.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._mapped: tuple[int, torch.Tensor] | None = None
        self._used_at = 0.0

    def open(self, path: str) -> torch.Tensor:
        """Returns all of the pool's bytes, which stay mapped while the tensor lives. Touch only those that are leased.

        Different paths may open the same pool, so a pool is identified by its inode. When a connector restarts, its
        pool has a new inode.
        """
        inode = Path(path).stat().st_ino
        with self._lock:
            self._used_at = time.monotonic()
            if self._mapped is None or self._mapped[0] != inode:
                with Path(path).open("r+b") as file:
                    pool = torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=torch.uint8)
                if self._mapped is None:
                    threading.Thread(target=self._unmap_when_idle, name="ray-epd", daemon=True).start()
                self._mapped = inode, pool
            return self._mapped[1]

    def _unmap_when_idle(self) -> None:
        """Drops our reference to the mapping. A copy that is still running has its own, so it is not disturbed."""
        while True:
            time.sleep(_IDLE_S)
            with self._lock:
                if time.monotonic() - self._used_at >= _IDLE_S:
                    self._mapped = None
                    return
