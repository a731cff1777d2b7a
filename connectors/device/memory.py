"""Tensors as plain memory on their device, and copies by address within one device."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch

from ray_epd.connectors.device.streams import pinned_bytes
from ray_epd.connectors.layout.copies import Copies, Ints
from ray_epd.connectors.layout.planes import Cache

# A piece of at least this size gets its own copy call. Smaller pieces are copied in batches.
_LARGE_ON_CPU_BYTES = 128 << 10
_LARGE_ON_DEVICE_BYTES = 4 << 20
_WIDE_ROW_BYTES = 4096  # pieces whose sizes are multiples of this share a batch, even if the sizes differ


class Memory:
    """The memory of some tensors on one device, accessed by address. This object keeps the tensors allocated.

    `regions` maps each region's address to its size. Each storage has one region, from the start of its lowest view to
    the end of its highest. A region is not the whole storage because Ascend registers only memory that is aligned to 2
    MiB, and vllm-ascend aligns the views, not the storages.
    """

    def __init__(self, caches: Iterable[Cache]) -> None:
        views: dict[int, list[torch.Tensor]] = {}
        for cache in caches:
            for tensor in [cache] if isinstance(cache, torch.Tensor) else cache:
                if tensor.numel():
                    views.setdefault(tensor.untyped_storage().data_ptr(), []).append(tensor)
        self._bytes = sorted(map(_span, views.values()), key=lambda span: span.data_ptr())
        self.device = self._bytes[0].device
        self.regions = {span.data_ptr(): span.numel() for span in self._bytes}
        self._starts, self._sizes = np.array(list(self.regions)), np.array(list(self.regions.values()))

    def at(self, address: int, nbytes: int) -> torch.Tensor:
        """Returns a view of these bytes. Raises ValueError unless they lie within one region."""
        region = int(self._locate(np.array([address]), np.array([nbytes]))[0])
        return self._bytes[region].narrow(0, int(address - self._starts[region]), int(nbytes))

    def copy_from(self, source: "Memory", copies: Copies) -> None:
        """Queues the copies on this thread's stream. On a device, they are done only after `wait(mark(device))`.

        Both memories are on the same device. A large piece gets a copy call of its own. The small ones take a kernel or
        two for each region that they touch, and scratch memory of at most their size.
        """
        copies = copies.joined()
        from_regions, to_regions = source._locate(copies.source, copies.size), self._locate(copies.target, copies.size)
        region_pairs = from_regions * len(self._bytes) + to_regions  # one number for each pair
        large = copies.size >= (_LARGE_ON_CPU_BYTES if self.device.type == "cpu" else _LARGE_ON_DEVICE_BYTES)
        for i in np.flatnonzero(large):
            self.at(copies.target[i], copies.size[i]).copy_(source.at(copies.source[i], copies.size[i]))

        # Small pieces are copied together, as rows of one `_Table`, if they have the same regions and grain. The
        # grain is the largest power of two that divides the size. Grouping by it keeps a few pieces of odd sizes from
        # forcing narrow, slow rows on all the others.
        small = copies[~large]
        grains = np.minimum(small.size & -small.size, _WIDE_ROW_BYTES)
        kinds = region_pairs[~large] * (_WIDE_ROW_BYTES + 1) + grains  # one number for each pair of regions and grain
        tables = [table for kind in np.unique(kinds) for table in _as_tables(source, self, small[kinds == kind])]
        indexes = _uploaded([table.chosen for table in tables], self.device)
        for i in range(0, len(tables), 2):  # each source table is followed by its target
            _move_rows(tables[i].rows, indexes[i], tables[i + 1].rows, indexes[i + 1])

    def _locate(self, addresses: Ints, sizes: Ints) -> Ints:
        """Returns the index of the region that each piece lies in."""
        regions = np.searchsorted(self._starts, addresses, "right") - 1
        if (regions < 0).any() or (addresses + sizes > (self._starts + self._sizes)[regions]).any():
            raise ValueError("a copy reaches outside the cache")
        return regions


def _span(views: list[torch.Tensor]) -> torch.Tensor:
    """Returns a byte view of one storage, from the first byte that these views cover to the last."""

    def end(view: torch.Tensor) -> int:
        last = sum((size - 1) * stride for size, stride in zip(view.shape, view.stride(), strict=True))
        return view.data_ptr() + (last + 1) * view.element_size()

    storage = max((view.untyped_storage() for view in views), key=lambda storage: storage.nbytes())
    low, high = min(view.data_ptr() for view in views), max(map(end, views))
    # vLLM calls us in inference mode, and other threads could not write to a tensor that was made in that mode.
    with torch.inference_mode(False):
        whole = torch.empty(0, dtype=torch.uint8, device=views[0].device).set_(storage)
        return whole.narrow(0, low - storage.data_ptr(), high - low)


@dataclass(frozen=True)
class _Table:
    """One side of some copies, viewed as rows of equal width.

    `rows` also covers the bytes between the pieces. It must be contiguous, or Ascend would first copy all of it.
    """

    rows: torch.Tensor
    chosen: Ints | None  # the rows that take part; None for all of them, in order


def _as_tables(source: Memory, target: Memory, copies: Copies) -> tuple[_Table, _Table]:
    """Returns the source's table and the target's, with the widest rows that fit all pieces.

    The pieces must lie in one region on each side.
    """
    width = int(np.gcd.reduce(np.concatenate((copies.size, np.diff(copies.source), np.diff(copies.target)))))
    alignment = width | int(copies.source[0]) | int(copies.target[0])
    word = torch.int32 if alignment % 4 == 0 else torch.uint8
    counts = copies.size // width  # the rows in each piece; with counts of 2 and 3, `within_piece` is 0 1 0 1 2
    within_piece = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)

    def table(memory: Memory, addresses: Ints) -> _Table:
        first, end = int(addresses.min()), int((addresses + copies.size).max())
        rows = memory.at(first, end - first).view(word).view(-1, width // word.itemsize)
        if (np.diff(addresses) == copies.size[:-1]).all():
            return _Table(rows, None)
        return _Table(rows, np.repeat((addresses - first) // width, counts) + within_piece)

    return table(source, copies.source), table(target, copies.target)


def _uploaded(indexes: list[Ints | None], device: torch.device) -> list[torch.Tensor | None]:
    """Returns the indexes as tensors on the device. They all go in one copy, which is queued and not waited for."""
    given = [index for index in indexes if index is not None]
    if not given:
        return [None] * len(indexes)
    lengths = [0 if index is None else len(index) for index in indexes]
    on_host = pinned_bytes(sum(lengths) * torch.int64.itemsize, device).view(torch.int64)
    np.concatenate(given, out=on_host.numpy())
    on_device = on_host.to(device, non_blocking=True)
    return [on_device[end - n : end] if n else None for n, end in zip(lengths, accumulate(lengths), strict=True)]


def _move_rows(
    source: torch.Tensor, from_rows: torch.Tensor | None, target: torch.Tensor, to_rows: torch.Tensor | None
) -> None:
    """Does `target[to_rows] = source[from_rows]`, where None stands for all rows."""
    if to_rows is None:
        if from_rows is None:
            target.copy_(source)
        else:
            torch.index_select(source, 0, from_rows, out=target)
        return
    rows = source if from_rows is None else source.index_select(0, from_rows)
    if target.device.type == "cpu":  # NumPy moves a row at a time, and torch a word
        target.numpy()[to_rows.numpy()] = rows.numpy()
    else:
        target.index_copy_(0, to_rows, rows)
