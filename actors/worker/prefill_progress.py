"""Tracks how much of a prefill job's KV is ready, so that decode can read each chunk while the next is computed."""

from ray_epd.connectors import messages as m
from ray_epd.connectors.rpc.broadcast import Broadcast
from ray_epd.connectors.rpc.wire import Caller, Link


def _order(chunk: m.Computed) -> tuple[int, int]:
    """The key that sorts reports from earliest to latest.

    Tokens alone would not do: a preempted job starts over, so a later report may have fewer.
    """
    return chunk.preemptions, chunk.tokens


class GrowingKV:
    def __init__(self) -> None:
        self.so_far: m.Computed | None = None  # the progress that every rank has reached
        self._by_rank: dict[Link, m.Computed] = {}
        self._ended = False
        self._whole: m.Prefilled | None = None
        self._changed = Broadcast()

    def grow(self, chunk: m.Computed, rank: Link, ranks: int) -> None:
        """Records one rank's progress. `ranks` is the engine's number of ranks, and `so_far` follows the slowest."""
        self._by_rank[rank] = max(chunk, self._by_rank.get(rank, chunk), key=_order)
        if len(self._by_rank) == ranks and not self._ended:
            self.so_far = min(self._by_rank.values(), key=_order)
            self._changed.notify()

    def end(self, whole: m.Prefilled | None) -> None:
        """Wakes the readers with prefill's result, or with None if the job was closed and its KV is gone."""
        self._ended, self._whole = True, whole
        self._changed.notify()

    async def follow(self, reader: Caller) -> m.Prefilled | None:
        """Tells a decode rank of each advance. Returns the whole KV, or None if the job was closed first."""
        told = None
        while not self._ended:
            if self.so_far is not None and self.so_far is not told:
                reader.reply(told := self.so_far)
            await self._changed.wait()
        return self._whole
