"""Tensors as plain memory on their device, and copies between such memories by address."""

from collections.abc import Iterable
from math import gcd

import numpy as np
import torch

from ray_epd.connectors.copies import Copies, Ints

_LARGE_PIECE = 128 << 10  # from this size on, a piece is worth a copy call of its own


def mark(device: torch.device) -> torch.Event | None:
    """An event behind all work that this thread has queued on the device. On a CPU that work is done already."""
    if device.type == "cpu":
        return None
    event: torch.Event = torch.get_device_module(device).Event()
    event.record()
    return event


def enter(device: torch.device) -> None:
    """Gives a new thread the device, and a stream of its own so that its copies run beside the model."""
    if device.type != "cpu":
        module = torch.get_device_module(device)
        module.set_device(device)
        module.set_stream(module.Stream())


class Memory:
    """The storages behind some tensors, all on one device."""

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        storages = {t.untyped_storage().data_ptr(): t.untyped_storage() for t in tensors if t.numel()}
        self.device = next(iter(storages.values())).device
        self.regions = {address: storages[address].nbytes() for address in sorted(storages)}
        with torch.inference_mode(False):  # vLLM calls us in that mode, and other threads could not write such tensors
            self._bytes = [
                torch.empty(0, dtype=torch.uint8, device=self.device).set_(storages[a]) for a in self.regions
            ]
        self._starts, self._sizes = np.array(list(self.regions)), np.array(list(self.regions.values()))

    def copy_from(self, source: "Memory", copies: Copies) -> None:
        """Queues the copies on this thread's stream. Needs scratch memory of at most their size."""
        from_region, from_offset = source._locate(copies.source, copies.size)
        to_region, to_offset = self._locate(copies.target, copies.size)
        large = copies.size >= _LARGE_PIECE
        for i in np.flatnonzero(large):
            piece = source._bytes[from_region[i]].narrow(0, from_offset[i], copies.size[i])
            self._bytes[to_region[i]].narrow(0, to_offset[i], copies.size[i]).copy_(piece)
        kinds = np.where(large, -1, (from_region * len(self._bytes) + to_region) * _LARGE_PIECE + copies.size)
        for kind in np.unique(kinds[~large]):
            alike = np.flatnonzero(kinds == kind)
            regions = source._bytes[from_region[alike[0]]], self._bytes[to_region[alike[0]]]
            _copy_alike(*regions, from_offset[alike], to_offset[alike], int(copies.size[alike[0]]))

    def _locate(self, addresses: Ints, sizes: Ints) -> tuple[Ints, Ints]:
        regions = np.searchsorted(self._starts, addresses, "right") - 1
        offsets = addresses - self._starts[regions]
        if (regions < 0).any() or (offsets + sizes > self._sizes[regions]).any():
            raise ValueError("a copy reaches outside the cache")
        return regions, offsets


def _copy_alike(source: torch.Tensor, target: torch.Tensor, sources: Ints, targets: Ints, size: int) -> None:
    """Views both sides as tables with the widest rows that fit all pieces, and moves rows by index."""
    width = int(np.gcd.reduce(np.concatenate(([size], np.diff(sources), np.diff(targets)))))
    alignment = gcd(width, int(sources[0]), int(targets[0]))
    on_cpu = source.device.type == target.device.type == "cpu"  # there, rows are scattered a word at a time
    word = next(w for w in (torch.complex128, torch.int32, torch.uint8)[not on_cpu :] if alignment % w.itemsize == 0)

    def table(region: torch.Tensor, offsets: Ints) -> tuple[torch.Tensor, torch.Tensor | None]:
        """With no index if the pieces lie back to back."""
        first, end = int(offsets.min()), int(offsets.max()) + size
        words = region[first:end].view(word).view(-1, width // word.itemsize)
        if (np.diff(offsets) == size).all():
            return words, None
        rows = np.add.outer((offsets - first) // width, np.arange(size // width)).ravel()
        return words, torch.from_numpy(rows).to(region.device)

    (rows, from_rows), (to_table, to_rows) = table(source, sources), table(target, targets)
    if from_rows is not None and to_rows is None and source.device == target.device:
        torch.index_select(rows, 0, from_rows, out=to_table)
        return
    rows = rows if from_rows is None else rows.index_select(0, from_rows)
    if to_rows is None:
        to_table.copy_(rows)
    else:
        to_table.index_copy_(0, to_rows, rows.to(target.device))
