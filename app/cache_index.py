"""Who holds which blocks and embeddings, as far as one proxy has heard. Pure.

Each holder, be it a worker or a pool, is one bit, so one walk along a prompt answers for all of them.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import accumulate, compress, repeat, takewhile
from operator import and_, ne

from ray_epd.connectors.prefixes import CacheSpec, brief


@dataclass(frozen=True)
class Match:
    tokens: dict[int, int]  # by holder: the longest prefix that it could resume from
    shared: int = 0  # the longest prefix that anybody has KV of, with or without the state after it


class CacheIndex:
    def __init__(self) -> None:
        self._tables: dict[str, dict[str, int]] = defaultdict(dict)
        self._holders = 0

    def join(self) -> int:
        holder = ~self._holders & (self._holders + 1)  # the lowest free bit
        self._holders |= holder
        return holder

    def leave(self, holder: int) -> None:
        self.clear(holder)
        self._holders &= ~holder

    def clear(self, holder: int) -> None:
        for name, table in self._tables.items():
            self.update(holder, (), [f"{name}/{digest}" for digest, holders in table.items() if holders & holder])

    def update(self, holder: int, held: Iterable[str], gone: Iterable[str]) -> None:
        for key in held:
            name, _, digest = key.rpartition("/")
            table = self._tables[name]
            table[digest] = table.get(digest, 0) | holder
        for key in gone:
            name, _, digest = key.rpartition("/")
            if others := self._tables[name].pop(digest, 0) & ~holder:
                self._tables[name][digest] = others

    def holders(self, key: str) -> int:
        name, _, digest = brief(key).rpartition("/")
        return self._tables[name].get(digest, 0)

    def match(self, spec: CacheSpec, hashes: Sequence[str], limit: int) -> Match:
        """Among prefixes of at most `limit` tokens. The hashes are brief ones."""
        hashes = hashes[: limit // spec.block * spec.block // spec.hashing.unit]
        reach = [self._holders] * (len(hashes) * spec.hashing.unit // spec.block)  # who has the first i + 1 blocks
        for group in spec.dense:
            holders = map(self._tables[spec.table(group)].get, spec.blocks(group, hashes), repeat(0))
            stride = spec.block // group.block
            found = list(takewhile(bool, accumulate(holders, and_)))[stride - 1 :: stride]
            reach = found if group is spec.dense[0] else list(map(and_, reach, found))
        windows = [(self._tables[spec.table(g)], spec.blocks(g, hashes), g.block, g.window or 0) for g in spec.sparse]
        ends: Iterable[bool] = map(ne, reach, [*reach[1:], 0])
        for table, blocks, block, _ in windows[:1]:
            ends = map(table.__contains__, blocks[spec.block // block - 1 :: spec.block // block])

        tokens: dict[int, int] = {}
        unmatched = reach[0] if reach else 0
        for index in reversed(list(compress(range(len(reach)), ends))):
            if not (found_here := reach[index] & unmatched):
                continue
            end = (index + 1) * spec.block
            for table, blocks, block, window in windows:
                stop = end // block
                if found_here := found_here & table.get(blocks[stop - 1], 0):
                    needed = blocks[stop - window if stop > window else 0 : stop - 1]
                    found_here = reduce(and_, map(table.get, needed, repeat(0)), found_here)
                if not found_here:
                    break
            unmatched ^= found_here
            while found_here:
                tokens[holder := found_here & -found_here] = end
                found_here ^= holder
        return Match(tokens, len(reach) * spec.block if spec.dense else 0)
