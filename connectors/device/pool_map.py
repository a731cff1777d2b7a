"""The node's pool as one of a rank's memories."""

import mmap
import threading
import time
from pathlib import Path

import torch

_IDLE_S = 60.0


class PoolMap:
    """Keeps the pool mapped between copies, since a new mapping costs a page fault for every 4 KiB.

    When copies stop it lets go, or it would keep the memory of a pool whose actor has died.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._mapped: tuple[int, torch.Tensor] | None = None
        self._used_at = 0.0

    def open(self, path: str) -> torch.Tensor:
        """All its bytes. Each lease has a path of its own, so it is the inode that tells a restarted pool."""
        inode = Path(path).stat().st_ino
        with self._lock:
            self._used_at = time.monotonic()
            if self._mapped is None or self._mapped[0] != inode:
                with Path(path).open("r+b") as file:
                    pool = torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=torch.uint8)
                if self._mapped is None:
                    threading.Thread(target=self._let_go_when_idle, name="ray-epd", daemon=True).start()
                self._mapped = inode, pool
            return self._mapped[1]

    def _let_go_when_idle(self) -> None:
        """A copy that still runs has the tensor, and so the mapping."""
        while True:
            time.sleep(_IDLE_S)
            with self._lock:
                if time.monotonic() - self._used_at >= _IDLE_S:
                    self._mapped = None
                    return
