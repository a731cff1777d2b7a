"""What a disk cache holds, how much room that takes, and which file goes first. Pure.

A file is written once, with the entries that reached the pool at about the same time, and is deleted whole. The file
whose entries were used longest ago goes first. Using a prefix uses all its pages, so it loses its end before its start.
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


class DiskEntry(Struct, array_like=True, gc=False):
    """An entry on disk. All fields but the last are part of the stored format."""

    key: str
    dtype: str
    dims: tuple[int, ...]
    nbytes: int
    worth: float
    parent: str | None
    offset: int  # in its file
    checksum: int = 0
    file: str = ""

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
            if entry.parent in known:
                entry.parent = known[entry.parent].key  # one string for both, which saves a fifth of the memory
        self._files[file] = added = _File(entries, footprint(entries), len(entries))
        self.used += added.footprint
        self._feed.update(added=[brief(entry.key) for entry in entries])

    def touch(self, key: str) -> bool:
        """Counts a use of the entry, and returns whether the disk has it."""
        if entry := self.entries.get(key):
            self._files.move_to_end(entry.file)
        return entry is not None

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

    def shrink_to(self, nbytes: int) -> list[str]:
        """Forgets files until the rest take at most `nbytes`, or none is left. The caller must delete them."""
        names = []
        while self._files and self.used > nbytes:
            name, file = self._files.popitem(last=False)
            live = [entry.key for entry in file.entries if self.entries.get(entry.key) is entry]
            for key in live:
                del self.entries[key]
            self._feed.update(removed=map(brief, live))
            self.used -= file.footprint
            names.append(name)
        return names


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
