"""Remembers which item a client's own name for it stands for: the data that the name was last sent with.

Such a name is a `uuid`, or the hash in a rendered request. Items themselves are cached by their content, so a name
that is used again for other data cannot bring back the earlier item.
"""

import threading
from collections import OrderedDict
from collections.abc import Mapping

_KEPT = 100_000  # about 30 MB; the least recently used goes first


class Aliases:
    """An alias is a digest of the client's name within its namespace. It stands for a digest of the content."""

    def __init__(self) -> None:
        self._items: OrderedDict[str, str] = OrderedDict()
        self._lock = threading.RLock()  # the processor's thread recalls aliases too

    def recall(self, alias: str) -> str | None:
        """What the alias stands for, if this replica knows it."""
        with self._lock:
            if alias in self._items:
                self._items.move_to_end(alias)
            return self._items.get(alias)

    async def assign(self, aliases: Mapping[str, str]) -> None:
        """Records the data that a request has sent with these aliases."""
        self.learn(aliases)

    def learn(self, aliases: Mapping[str, str]) -> None:
        """Stores these meanings in place of any earlier ones."""
        with self._lock:
            for alias, item in aliases.items():
                self._items[alias] = item
                self._items.move_to_end(alias)
            while len(self._items) > _KEPT:
                self._items.popitem(last=False)

    def learn_if_unknown(self, alias: str, item: str) -> None:
        """Stores a meaning that was read from another replica, unless a newer one has arrived meanwhile."""
        with self._lock:
            self.learn({alias: self._items.get(alias, item)})
