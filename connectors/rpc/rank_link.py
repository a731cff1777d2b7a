"""A plugin's link to its worker's server, on a thread of its own so that no engine step waits for it."""

import asyncio
import os
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from ray_epd.connectors.messages import Address, Message
from ray_epd.connectors.rpc.wire import Handler, Link, dial

T = TypeVar("T")


def machine() -> str:
    """Returns a name that is equal for two processes if they see each other in /proc.

    A rank opens the pool through /proc, so it can do so only if it has the same name as its worker.
    """
    return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()} {Path('/proc/self/ns/pid').readlink()}"


class RankLink:
    """Dials the worker, and ends this whole process if the link ever breaks. Use `link` only through `start`."""

    def __init__(
        self, worker: Address, handler: Handler | None, enter_device: Callable[[], None] = lambda: None
    ) -> None:
        """`enter_device` runs first in the link's thread, and in each thread that `asyncio.to_thread` starts there."""
        self._loop = asyncio.new_event_loop()
        self._loop.set_default_executor(ThreadPoolExecutor(None, "ray-epd", enter_device))
        self._loop.call_soon(enter_device)
        threading.Thread(target=self._loop.run_forever, name="ray-epd", daemon=True).start()
        self.link: Link = self.start(dial(worker, handler, watched=False)).result()
        self._watchdog = self.start(self._die_with_worker())

    def start(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        """Runs the coroutine on the link's thread. Any thread may call this, and it returns at once."""
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def introduce(self, message: Message) -> None:
        """Calls the worker, and blocks until it has answered. Calling it on the link's own thread would deadlock."""
        self.start(self.link.call(message, timeout=None)).result()

    async def _die_with_worker(self) -> None:
        await self.link.closed.wait()
        os._exit(1)  # an orphaned rank would hold its device for ever
