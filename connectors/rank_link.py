"""A plugin's link to the worker actor, on a thread of its own so that no engine step waits for it."""

import asyncio
import os
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

from ray_epd.connectors.messages import Address, Message
from ray_epd.connectors.wire import Handler, Link, dial

T = TypeVar("T")


class RankLink:
    def __init__(self, worker: Address, handler: Handler) -> None:
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="ray-epd", daemon=True).start()
        self.link: Link = self.start(dial(worker, handler, watched=False)).result()
        self._watchdog = self.start(self._die_with_worker())

    def start(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def introduce(self, message: Message) -> None:
        self.start(self.link.call(message, timeout=None)).result()

    async def _die_with_worker(self) -> None:
        await self.link.closed.wait()
        os._exit(1)  # an orphan would keep its device for ever
