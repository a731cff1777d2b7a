"""How an engine shares its node's cores with other engines: its number of threads, and their niceness."""

import os
from contextlib import suppress

import psutil
import torch

from ray_epd.configs.schema import Role

_NICENESS: dict[Role, int] = {"decode": 0, "prefill": 5, "encoder": 10}  # decode goes first, to keep the ITL low


def available(wanted: int) -> int:
    return min(wanted, len(os.sched_getaffinity(0)))


def set_threads(wanted: int, forked: bool) -> None:
    """Gives each rank that starts from here `wanted` threads, or as many as this process has cores if that is fewer."""
    threads = available(wanted)
    os.environ["OMP_NUM_THREADS"] = str(threads)
    if forked:  # a fork inherits our torch, which has read the variable already
        torch.set_num_threads(threads)


def set_niceness(role: Role) -> None:
    """Gives every process below this one the role's niceness, on top of the caller's own.

    On Linux, each thread has its own niceness, and passes it on to the threads that it starts. Lowering it takes
    privileges. Without them, a prefill worker that is relabelled as decode keeps the niceness that it had.
    """
    niceness = os.nice(0) + _NICENESS[role]
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            for thread in process.threads():
                with suppress(OSError):
                    os.setpriority(os.PRIO_PROCESS, thread.id, niceness)
