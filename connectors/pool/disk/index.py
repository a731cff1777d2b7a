"""What a disk cache holds, how much room that takes, and which file goes first. Pure.

A file is written once, with the entries that reached the pool at about the same time, and is deleted whole. The file
whose entries were used longest ago goes first. Using or writing a page then uses the pages before it, so that a prefix
loses its end before its start.
"""

from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from msgspec import Struct

from ray_epd.connectors.layout.prefix_keys import brief
from ray_epd.connectors.pool.feed import Feed
from ray_epd.connectors.records import Shape

_BLOCK = 4096  # of a file system
_FIXED_BYTES = 64 * _BLOCK  # for the folder itself, and for an empty database with its journal
_ROW_BYTES = 96  # an entry's numbers in the database, beside its key and its parent's
_RUN_BYTES, _RUN_ENTRIES = 8 << 20, 512  # the most in one read; the kernel takes 1,024 buffers
_MOST_ANCESTORS = 128  # files that are used along with a page; this bounds the time to list a disk


class DiskEntry(Struct, array_like=True, gc=False):
    """An entry on disk. All fields but the last two are part of the stored format."""

    key: str
    dtype: str
    dims: tuple[int, ...]
    nbytes: int
    worth: float
    parent: str | None
    offset: int  # in its file
    checksum: int = 0
    file: str = ""
    earlier: "DiskEntry | None" = None  # its nearest ancestor in another file

    @classmethod
    def of(cls, key: str, shape: Shape, offset: int) -> "DiskEntry":
        return cls(key, shape.dtype, shape.dims, shape.nbytes, shape.worth, shape.parent, offset)

    @property
    def shape(self) -> Shape:
        return Shape(self.dtype, self.dims, self.nbytes, self.worth, self.parent)


def footprint(entries: Sequence[DiskEntry]) -> int:
    """An upper bound on the disk space that one file takes, with its name, its row in the database and that journal."""
    row = sum(_ROW_BYTES + len(entry.key) + len(entry.parent or "") for entry in entries)
    return sum(entry.nbytes for entry in entries) + 2 * row + 3 * _BLOCK


@dataclass(slots=True)
class _File:
    entries: Sequence[DiskEntry]
    footprint: int
    live: int  # how many of its entries may still be read


class DiskIndex:
    def __init__(self, feed: Feed) -> None:
        self._feed = feed
        self.entries: dict[str, DiskEntry] = {}
        self.used = _FIXED_BYTES
        self._files: OrderedDict[str, _File] = OrderedDict()  # least recently used first

    def add(self, file: str, entries: Sequence[DiskEntry]) -> None:
        """Lists a file that is complete. Its entries take the place of any older ones with their keys."""
        known = self.entries
        for older in [known[entry.key] for entry in entries if entry.key in known]:
            self.discard(older)
        for entry in entries:
            known[entry.key], entry.file = entry, file
            if parent := known.get(entry.parent or ""):
                entry.parent = parent.key  # one string for both, which saves a fifth of the memory
                entry.earlier = parent.earlier if parent.file == file else parent
        self._files[file] = added = _File(entries, footprint(entries), len(entries))
        self.used += added.footprint
        self._feed.update(added=[brief(entry.key) for entry in entries])
        self._use(entries)

    def touch(self, keys: Iterable[str]) -> None:
        """Counts a use of those that the disk has. A prefix's keys must be in order."""
        self._use([*filter(None, map(self.entries.get, keys))])

    def _use(self, entries: Sequence[DiskEntry]) -> None:
        seen: set[tuple[str, int]] = set()
        for last in reversed(entries):
            entry: DiskEntry | None = last
            for _ in range(_MOST_ANCESTORS):
                if entry is None or entry.file not in self._files or (step := (entry.file, id(entry.earlier))) in seen:
                    break
                seen.add(step)
                self._files.move_to_end(entry.file)
                entry = entry.earlier

    def discard(self, entry: DiskEntry) -> bool:
        """Forgets an entry, and returns whether it was listed. Its bytes are freed only with its file."""
        if self.entries.get(entry.key) is not entry:
            return False
        del self.entries[entry.key]
        self._feed.update(removed=[brief(entry.key)])
        (file := self._files[entry.file]).live -= 1
        if not file.live:
            self._files.move_to_end(entry.file, last=False)
        return True

    def shrink_to(self, nbytes: int) -> Iterator[str]:
        """Forgets files until the rest take at most `nbytes`, or none is left. Yields each, to be deleted."""
        while self._files and self.used > nbytes:
            name, file = self._files.popitem(last=False)
            live = [entry.key for entry in file.entries if self.entries.get(entry.key) is entry]
            for key in live:
                del self.entries[key]
            self._feed.update(removed=map(brief, live))
            self.used -= file.footprint
            yield name


def runs(entries: Iterable[DiskEntry]) -> Iterator[list[DiskEntry]]:
    """Groups entries that follow each other in a file, so that one read gets them. Files come in the order given."""
    by_file: dict[str, list[DiskEntry]] = {}
    for entry in entries:
        by_file.setdefault(entry.file, []).append(entry)
    for of_file in by_file.values():
        run: list[DiskEntry] = []
        for entry in sorted(of_file, key=lambda entry: entry.offset):
            is_full = run and (len(run) == _RUN_ENTRIES or entry.offset + entry.nbytes - run[0].offset > _RUN_BYTES)
            if is_full or (run and run[-1].offset + run[-1].nbytes != entry.offset):
                yield run
                run = []
            run.append(entry)
        yield run
