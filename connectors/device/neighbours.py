"""Lets the engines that share a device, or a machine's cores, see whether the others are prefilling or decoding.

A shared file has one byte for each kind of work, and an engine holds a lock on that byte while it has such work. A
check costs one system call, no message is sent, and the kernel releases the locks of an engine that dies.
"""

import fcntl
import os
import struct
import time
from pathlib import Path
from typing import Literal

# "prompts" is prefill, and also encoding, since that adds to a TTFT too. "streams" is decode.
Activity = Literal["prompts", "streams"]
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

    A step that uses more threads than there are spare cores takes many times longer, since each kernel waits for the
    thread that has no core.
    """

    def __init__(self) -> None:
        self._count = len(os.sched_getaffinity(0))
        self.restart()

    def restart(self) -> None:
        """Starts a new measurement. Call it after an idle period, so that the load during that period is ignored."""
        self._at, self._seconds = time.monotonic(), _own_and_idle_cpu_s()

    def count(self) -> int:
        """Returns the mean number of spare cores in the last measurement, which is renewed at most twice a second."""
        if (now := time.monotonic()) > self._at + _WINDOW_S:
            before, self._seconds = self._seconds, _own_and_idle_cpu_s()
            self._count, self._at = round((self._seconds - before) / (now - self._at)), now
        return self._count


def _own_and_idle_cpu_s() -> float:
    """Returns this process's CPU time plus the idle time of the cores that it may run on."""
    ours = {f"cpu{core}" for core in os.sched_getaffinity(0)}
    rows = (line.split() for line in Path("/proc/stat").read_text().splitlines())
    return time.process_time() + sum(int(row[4]) for row in rows if row[0] in ours) / os.sysconf("SC_CLK_TCK")
