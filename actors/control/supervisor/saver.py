"""Saves each new state, and then tells the proxies of it.

Another fleet may take over at any moment, and knows only the saved state. So a change is saved before the proxies hear
of it, and before an actor is created or killed for it. A fleet that has been superseded cannot save, and so misleads
nobody.
"""

from collections.abc import Callable
from typing import NoReturn

from ray_epd.actors.control.state import State
from ray_epd.actors.control.store import StateStore, SupersededError
from ray_epd.actors.control.supervisor.writer import Writer
from ray_epd.connectors import messages as m
from ray_epd.connectors.rpc.broadcast import Broadcast


class Saver:
    def __init__(
        self, writer: Writer, store: StateStore, address: m.Address, announce: Callable[[State], None]
    ) -> None:
        """The writer's state must have been saved and announced. By `address`, the proxies find this fleet."""
        self._writer, self._store, self._address, self._announce = writer, store, address, announce
        self._saved = self._announced = writer.changes
        self._progress, self._has_ended = Broadcast(), False

    async def run(self) -> NoReturn:
        """Raises SupersededError once another fleet has taken over."""
        writer = self._writer
        try:
            while True:
                await writer.until(lambda _: writer.changes > self._saved)
                changes, state = writer.changes, writer.state
                await self._store.write(self._address, state)
                self._saved = changes
                if changes > self._announced:
                    self._announced = changes
                    self._announce(state)
                self._progress.notify()
        finally:
            self._has_ended = True
            self._progress.notify()

    async def saved(self) -> None:
        """Returns once every change so far has been saved. Raises SupersededError if that will not happen."""
        changes = self._writer.changes
        while self._saved < changes:
            if self._has_ended:
                raise SupersededError
            await self._progress.wait()

    def announce_unsaved(self) -> None:
        """For when Ray does not answer. No other fleet can take over then, and the proxies must hear of deaths."""
        if self._writer.changes > self._announced:
            self._announced = self._writer.changes
            self._announce(self._writer.state)
