"""An event loop whose clock jumps to the next timer whenever nothing is ready. It does no I/O."""

import asyncio
import contextvars
from collections import deque
from collections.abc import Callable
from heapq import heappop, heappush
from itertools import count
from typing import Any


class Callback:
    """A replacement for asyncio's handles, which take several times as long to create and to run."""

    __slots__ = ("args", "context", "function")

    def __init__(self, function: Callable[..., object], args: tuple[Any, ...], context: contextvars.Context | None):
        self.function: Any = function  # None once it is cancelled
        self.args = args
        self.context = contextvars.copy_context() if context is None else context

    def cancel(self) -> None:
        self.function = None


class VirtualLoop(asyncio.BaseEventLoop):
    """An error in a callback ends the run, unless a subclass overrides `run_callback`."""

    _ready: deque[Callback]
    _stopping: bool

    def __init__(self) -> None:
        super().__init__()
        self.now = 0.0
        self._timers: list[tuple[float, int, Callback]] = []
        self._order = count()

    def time(self) -> float:
        return self.now

    def call_soon(self, callback: Callable[..., object], *args: Any, context: Any = None) -> Any:  # type: ignore[override]
        self._ready.append(handle := Callback(callback, args, context))
        return handle

    def call_at(self, when: float, callback: Callable[..., object], *args: Any, context: Any = None) -> Any:  # type: ignore[override]
        heappush(self._timers, (when, next(self._order), handle := Callback(callback, args, context)))
        return handle

    def call_later(self, delay: float, callback: Callable[..., object], *args: Any, context: Any = None) -> Any:  # type: ignore[override]
        return self.call_at(self.now + delay, callback, *args, context=context)

    def run_callback(self, handle: Callback) -> None:
        handle.context.run(handle.function, *handle.args)

    def finish(self) -> None:
        """Lets every task unwind, so that none is left to the garbage collector, and closes the loop."""
        while tasks := asyncio.all_tasks(self):
            for task in tasks:
                task.cancel()
            self.run_until_complete(asyncio.wait(tasks, timeout=1))
        self.close()

    def _run_once(self) -> None:
        ready, timers, run = self._ready, self._timers, self.run_callback
        while not self._stopping:
            if ready:
                handle = ready.popleft()
            elif timers:
                when, _, handle = heappop(timers)
                if handle.function and when > self.now:
                    self.now = when
            else:
                raise RuntimeError("every task waits, and nothing will ever happen")
            if handle.function:
                run(handle)
