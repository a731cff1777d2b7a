"""What clients' own names for media items stand for. Each proxy has such a table, and so has the fleet. Pure."""

from collections import OrderedDict
from collections.abc import Mapping

from ray_epd.connectors.messages.fleet import AliasMeaning


class AliasTable:
    """Of two meanings of one alias the later stands, so tables agree in whatever order they hear of them."""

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
