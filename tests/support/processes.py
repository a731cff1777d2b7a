"""Whether processes have ended. A zombie has."""

import time

import psutil


def is_dead(pid):
    try:
        return psutil.Process(pid).status() in (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD)
    except psutil.NoSuchProcess:
        return True


def survivors(processes, timeout):
    deadline = time.monotonic() + timeout
    while (alive := [process for process in processes if not is_dead(process.pid)]) and time.monotonic() < deadline:
        time.sleep(0.05)
    return alive
