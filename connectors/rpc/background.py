"""Tasks that nobody awaits."""

import asyncio
from collections.abc import Coroutine
from typing import Any


class Background(set[asyncio.Task[Any]]):
    """Keeps each task alive until it ends, which the event loop alone does not."""

    def start(self, coroutine: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        task = asyncio.create_task(coroutine)
        self.add(task)
        task.add_done_callback(self.discard)
        return task
