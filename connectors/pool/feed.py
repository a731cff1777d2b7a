"""Tells the proxies what a cache holds: all of it first, then what changes."""

import asyncio
from collections import Counter
from collections.abc import AsyncGenerator, Iterable

_PERIOD_S = 0.01  # changes that come faster travel together


class Feed:
    def __init__(self) -> None:
        self._copies: Counter[str] = Counter()  # an engine may hold a block twice
        self._unsent: dict[asyncio.Event, set[str]] = {}  # by follower

    def update(self, added: Iterable[str] = (), removed: Iterable[str] = ()) -> None:
        """Also wakes the followers when given nothing."""
        added, removed = list(added), list(removed)
        self._copies.update(added)
        for name in removed:
            self._copies[name] -= 1
            if self._copies[name] <= 0:
                del self._copies[name]
        for changed, names in self._unsent.items():
            names.update(added, removed)
            changed.set()

    async def changes(self) -> AsyncGenerator[tuple[list[str], list[str]], None]:
        """The names that are held now, and those that no longer are."""
        changed = asyncio.Event()
        names = self._unsent[changed] = set(self._copies)
        try:
            while True:
                change = [n for n in names if n in self._copies], [n for n in names if n not in self._copies]
                names.clear()
                changed.clear()
                yield change
                await asyncio.sleep(_PERIOD_S)
                await changed.wait()
        finally:
            del self._unsent[changed]
