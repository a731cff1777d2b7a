"""Tells the engines that share a device, or a machine's cores, what each other is doing.

Each holds a lock on one byte of a common file for as long as it has that kind of work. A look costs a system call, no
message is sent, and the kernel takes away the locks of an engine that dies.
"""

import fcntl
import os
import struct
import time
from pathlib import Path
from typing import Literal

Activity = Literal["prompts", "streams"]  # encoding counts as the first: somebody waits for a first token
_BYTE: dict[Activity, int] = {"prompts": 0, "streams": 1}
_FLOCK = struct.Struct("hhqqi4x")  # Linux's `struct flock`: kind, whence, start, length, pid
_WINDOW_S = 0.5


class Neighbours:
    def __init__(self, path: str) -> None:
        self._file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        self._ours: dict[Activity, bool] = dict.fromkeys(_BYTE, False)

    def tell(self, activity: Activity, *, active: bool) -> None:
        if active != self._ours[activity]:
            self._ours[activity] = active
            self._lock(fcntl.F_OFD_SETLK, fcntl.F_RDLCK if active else fcntl.F_UNLCK, activity)

    def have(self, activity: Activity) -> bool:
        """Whether any other engine has such work now."""
        return self._lock(fcntl.F_OFD_GETLK, fcntl.F_WRLCK, activity) != fcntl.F_UNLCK

    def _lock(self, command: int, kind: int, activity: Activity) -> int:
        answer = fcntl.fcntl(self._file, command, _FLOCK.pack(kind, os.SEEK_SET, _BYTE[activity], 1, 0))
        return int(_FLOCK.unpack(answer)[0])


class SpareCores:
    """Counts the cores that other programs leave to this process.

    A step on more threads than that takes many times longer, since each kernel waits for the thread that has no core.
    """

    def __init__(self) -> None:
        self._count = len(os.sched_getaffinity(0))
        self.restart()

    def restart(self) -> None:
        """Call after a pause. What others did with the cores meanwhile was in nobody's way, and does not count."""
        self._at, self._seconds = time.monotonic(), _ours_or_idle()

    def count(self) -> int:
        """The mean since it was last worked out, which is done at most twice a second."""
        if (now := time.monotonic()) > self._at + _WINDOW_S:
            before, self._seconds = self._seconds, _ours_or_idle()
            self._count, self._at = round((self._seconds - before) / (now - self._at)), now
        return self._count


def _ours_or_idle() -> float:
    """Seconds of the cores that this process may run on."""
    ours = {f"cpu{core}" for core in os.sched_getaffinity(0)}
    rows = (line.split() for line in Path("/proc/stat").read_text().splitlines())
    return time.process_time() + sum(int(row[4]) for row in rows if row[0] in ours) / os.sysconf("SC_CLK_TCK")
