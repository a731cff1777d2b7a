"""Maps the names that clients give to media items (aliases) to their data. Each proxy and the fleet has one. Pure."""

from collections import OrderedDict
from collections.abc import Mapping

from ray_epd.connectors.messages.fleet import AliasMeaning


class AliasTable:
    """An LRU table of aliases. The later of two meanings wins, so tables agree whatever the order of updates."""

    def __init__(self, limit: int) -> None:
        self._limit = limit  # beyond it, the alias that was least recently used goes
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
