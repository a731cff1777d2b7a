"""The pool's entries that wait to be written to disk. It does no I/O."""

from contextlib import ExitStack

from ray_epd.connectors.pool.disk.index import DiskEntry
from ray_epd.connectors.pool.pool import Entry, Pool

_LEASED_SHARE = 0.25  # of the pool; entries beyond it wait without a lease, so that a slow disk cannot fill the pool


class WriteQueue:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._waiting: dict[str, tuple[Entry, ExitStack]] = {}  # oldest first
        self._writing: set[str] = set()
        self._leased_bytes = 0
        self.nbytes = 0  # of the entries that wait

    def __contains__(self, key: str) -> bool:
        return key in self._waiting or key in self._writing

    def add(self, key: str, entry: Entry) -> None:
        lease, nbytes = ExitStack(), entry.shape.nbytes
        if self._leased_bytes + nbytes <= _LEASED_SHARE * self._pool.memory.capacity:
            lease.enter_context(self._pool.lease(entry))
            self._count_leased(nbytes)
            lease.callback(self._count_leased, -nbytes)
        self._waiting[key] = entry, lease
        self.nbytes += nbytes

    def remove(self, key: str) -> bool:
        """Returns whether the entry was waiting."""
        if waiting := self._waiting.pop(key, None):
            self.nbytes -= waiting[0].shape.nbytes
            waiting[1].close()
        return waiting is not None

    def clear(self) -> int:
        """Returns how many entries were waiting."""
        return sum(map(self.remove, list(self._waiting)))

    def take(self, held: ExitStack, file_bytes: int) -> tuple[list[DiskEntry], list[int]]:
        """Returns the entries of the next file, and their offsets in the pool. They are leased until `held` closes."""
        stored, places, size = list[DiskEntry](), [], 0
        for key, (entry, _) in self._waiting.items():
            if stored and size + entry.shape.nbytes > file_bytes:
                break
            places.append(held.enter_context(self._pool.lease(entry)).offset)
            stored.append(DiskEntry.of(key, entry.shape, size))
            size += entry.shape.nbytes
        keys = [entry.key for entry in stored]
        for key in keys:
            self.remove(key)
        self._writing.update(keys)
        held.callback(self._writing.difference_update, keys)
        return stored, places

    def _count_leased(self, nbytes: int) -> None:
        self._leased_bytes += nbytes
