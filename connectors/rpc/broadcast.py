"""Tells any number of tasks that something has changed."""

import asyncio


class Broadcast:
    """Like an `asyncio.Event` that never stays set: `notify` wakes only the tasks that are waiting at that moment."""

    def __init__(self) -> None:
        self._next = asyncio.Event()

    def notify(self) -> None:
        self._next.set()
        self._next = asyncio.Event()

    async def wait(self) -> None:
        """Returns after the next `notify`."""
        await self._next.wait()
