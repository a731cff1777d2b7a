"""Detects an engine that is alive but makes no progress."""

import asyncio
from collections.abc import Awaitable, Callable
from multiprocessing.process import BaseProcess
from typing import NoReturn

import psutil

_STOPPED_LIMIT_S = 5  # how long a process may stay stopped; longer than a profiler would stop it
_STEP_LIMIT_S = 600.0
_PING_PERIOD_S = 10.0


class StuckError(RuntimeError):
    """The engine runs, but a step does not end. A request may be to blame."""


async def watch_processes(actor: psutil.Process, coordinator: BaseProcess | None = None) -> NoReturn:
    """Raises once the actor or a process of the engine has been stopped, as by SIGSTOP, for several seconds.

    Also raises if a gang's `coordinator` has ended. vLLM would not notice, and idle ranks would never be woken again.
    """
    processes, stopped_s = [actor, *psutil.Process().children(recursive=True)], 0
    while stopped_s < _STOPPED_LIMIT_S:
        await asyncio.sleep(1)
        if coordinator and not coordinator.is_alive():
            raise RuntimeError("the coordinator of its gang has ended")
        stopped_s = stopped_s + 1 if any(map(_is_stopped, processes)) else 0
    raise RuntimeError("one of its processes is stopped")


async def watch_steps(ping: Callable[[], Awaitable[None]]) -> NoReturn:
    """Raises StuckError once a step takes too long. `ping` must return when the scheduled steps have ended."""
    while True:
        await asyncio.sleep(_PING_PERIOD_S)
        try:
            await asyncio.wait_for(ping(), _STEP_LIMIT_S)
        except TimeoutError:
            raise StuckError(f"a step has taken more than {_STEP_LIMIT_S:g} s") from None


def _is_stopped(process: psutil.Process) -> bool:
    try:
        return process.status() == psutil.STATUS_STOPPED
    except psutil.NoSuchProcess:
        return False
