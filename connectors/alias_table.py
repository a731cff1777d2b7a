"""Maps each alias (the `uuid` that a client gives a media item) to the data that was last sent with it.

Each proxy has such a table, and so does the fleet. This module does no I/O.
"""

from collections import OrderedDict
from collections.abc import Mapping

from ray_epd.connectors.messages.media import AliasMeaning


class AliasTable:
    """An LRU table of aliases.

    If an alias was sent with different data, the data sent last wins. So tables agree whatever the order of updates.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit  # the most aliases to keep; the least recently used are dropped
        self.meanings: OrderedDict[str, AliasMeaning] = OrderedDict()

    def use(self, alias: str) -> AliasMeaning | None:
        if alias in self.meanings:
            self.meanings.move_to_end(alias)
        return self.meanings.get(alias)

    def merge(self, meanings: Mapping[str, AliasMeaning]) -> None:
        for alias, meaning in meanings.items():
            self.meanings[alias] = max(meaning, self.use(alias) or meaning)
        while len(self.meanings) > self._limit:
            self.meanings.popitem(last=False)
