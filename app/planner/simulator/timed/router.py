"""What plain replicas have in place of our routing and pools: a router, and vLLM's balancer and offloading. Pure."""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import takewhile

from ray_epd.app.planner.simulator.workload import BLOCK, Arrival

_MATCHED_SHARE = 0.3  # a request follows its prefix if more than this share of its prompt matches
# Prefixes are ignored once the replicas' open requests differ by more than both this number and this factor.
_UNEVEN_BY, _UNEVEN_TIMES = 64, 1.5
_KV_PRESSURE = 6.0


class CacheAwareRouter:
    """Decides as vllm-router's `cache_aware` policy does by default.

    It remembers where it sent each prefix, and does not learn what the replicas have evicted.
    """

    def __init__(self, replicas: int) -> None:
        self._open = [0] * replicas
        self._sent_to: dict[str, int] = {}  # the replica that last got each block

    @contextmanager
    def routed(self, arrival: Arrival) -> Iterator[tuple[int, str]]:
        """Yields a replica's number and why it was chosen. The request counts as open there until the `with` ends."""
        replica, reason = self._choose(arrival.hashes, arrival.prompt)
        self._sent_to.update(dict.fromkeys(arrival.hashes, replica))
        self._open[replica] += 1
        yield replica, reason
        self._open[replica] -= 1

    def _choose(self, hashes: Sequence[str], tokens: int) -> tuple[int, str]:
        fewest, most = min(self._open), max(self._open)
        is_uneven = most - fewest > _UNEVEN_BY and most > _UNEVEN_TIMES * fewest
        known = list(takewhile(self._sent_to.__contains__, hashes))
        if not is_uneven and len(known) * BLOCK > _MATCHED_SHARE * tokens:
            return self._sent_to[known[-1]], "it had been sent the prompt's prefix"
        return self._open.index(fewest), "it had the fewest requests"


def vllm_load(waiting: int, running: int, cache_used: float) -> float:
    """The score by which vLLM balances its data-parallel ranks. The rank with the lowest gets the next request."""
    return waiting + running + waiting * _KV_PRESSURE * max(0.0, cache_used - 0.5)


class OffloadedBlocks:
    """One replica's cache in host memory. It takes every block, and evicts the least recently used."""

    def __init__(self, blocks: int) -> None:
        self._capacity, self._blocks = blocks, OrderedDict[str, None]()

    def prefix(self, hashes: Sequence[str]) -> int:
        """How many of these blocks it has, from the first on."""
        return len(list(takewhile(self._blocks.__contains__, hashes)))

    def save(self, hashes: Sequence[str]) -> None:
        for name in reversed(hashes):  # so that a prefix loses its end first
            self._blocks[name] = None
            self._blocks.move_to_end(name)
        while len(self._blocks) > self._capacity:
            self._blocks.popitem(last=False)
