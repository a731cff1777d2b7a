"""Streams a cache's keys to the proxies, for cache-aware routing: first all of them, then each change."""

import asyncio
from collections import Counter
from collections.abc import AsyncGenerator, Iterable

_PERIOD_S = 0.01  # the least time between two reports; changes within it are sent together
_MOST_KEYS = 2048  # in one report, since a disk has millions, and a proxy's event loop takes each report whole


class Feed:
    """The keys that one cache holds, and the changes that each subscriber has not been sent yet."""

    def __init__(self) -> None:
        self._copies: Counter[str] = Counter()  # an engine may hold a block twice
        self._unsent: dict[asyncio.Event, dict[str, int]] = {}  # changed names, by the event that wakes a subscriber

    def update(self, added: Iterable[str] = (), removed: Iterable[str] = ()) -> None:
        """Records the changes and wakes every subscriber. Each then sends a report, even if nothing has changed."""
        added, removed = list(added), list(removed)
        self._copies.update(added)
        for name in removed:
            self._copies[name] -= 1
            if self._copies[name] <= 0:
                del self._copies[name]
        for changed, names in self._unsent.items():
            names.update(dict.fromkeys(added + removed, 0))
            changed.set()

    async def changes(self) -> AsyncGenerator[tuple[list[str], list[str]], None]:
        """Yields (held, gone): from the start all that the cache holds, and then with the names that have changed."""
        changed = asyncio.Event()
        names = self._unsent[changed] = dict(self._copies)  # for its keys; a copy is the quickest way
        try:
            while True:
                batch = [names.popitem()[0] for _ in range(min(len(names), _MOST_KEYS))][::-1]
                held = [name for name in batch if name in self._copies]
                gone = [name for name in batch if name not in self._copies]
                if not names:
                    names.clear()  # frees its table
                    changed.clear()
                yield held, gone
                await asyncio.sleep(_PERIOD_S)
                if not names:
                    await changed.wait()
        finally:
            del self._unsent[changed]
