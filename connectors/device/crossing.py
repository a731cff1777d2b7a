"""Copies bytes between two `Memory` objects, on the same device or between host and device.

Between host and device, scattered pieces are packed into large chunks, so that each chunk takes one transfer:

    device pages ──gather──▶ packed on the device ──one copy──▶ pinned memory ──scatter──▶ host pages

An upload takes the same path in reverse. The host works on one chunk while the device works on the next.
"""

from collections.abc import Iterable, Iterator
from zlib import crc32

import numpy as np
import torch

from ray_epd.connectors.device.memory import Memory
from ray_epd.connectors.device.streams import mark, pinned_bytes, wait
from ray_epd.connectors.layout.copies import Copies, Ints, TransferError

CHUNK_BYTES = 32 << 20  # a copy in progress takes about this much device memory, and twice as much pinned memory


def copy(source: Memory, target: Memory, batches: Iterable[Copies]) -> int:
    """Carries out the copies, blocks until they are done, and returns the number of bytes copied.

    When it returns, any stream may read the targets. When it returns or raises, neither memory is touched any more. It
    does not wait for the model's kernels, so the caller must first wait for those that use the same bytes.

    Call it from a thread that has entered a SideStream. A batch is quickest if it touches few regions of the device.
    """
    device = target.device if source.device.type == "cpu" else source.device
    nbytes = 0

    def chunks() -> Iterator[Copies]:
        nonlocal nbytes
        for batch in batches:
            nbytes += batch.nbytes
            yield from batch.chunks(CHUNK_BYTES)

    try:
        if source.device == target.device:
            for chunk in chunks():
                target.copy_from(source, chunk)
        elif source.device == device:
            _download(source, target, chunks())
        else:
            _upload(source, target, chunks())
    finally:
        wait(mark(device))
    return nbytes


def checksum(memory: Memory, addresses: Ints, sizes: Ints) -> int:
    """Returns the CRC-32 of these pieces, in this order. The rules for calling `copy` apply here too."""
    crc = 0
    for chunk in Copies(addresses, addresses, sizes).chunks(CHUNK_BYTES):
        packed = torch.empty(chunk.nbytes, dtype=torch.uint8)
        copy(memory, Memory([packed]), [Copies(chunk.source, chunk.packed(packed.data_ptr()), chunk.size)])
        crc = crc32(packed.numpy().data, crc)
    return crc


def compare(source: Memory, target: Memory, batches: Iterable[Copies]) -> None:
    """Raises TransferError unless the targets of these copies hold what their sources do."""
    for batch in batches:
        if checksum(source, batch.source, batch.size) != checksum(target, batch.target, batch.size):
            raise TransferError("the bytes that were copied differ from their source")


def _download(device: Memory, host: Memory, chunks: Iterable[Copies]) -> None:
    """Queues each chunk's copy to pinned memory, and meanwhile unpacks the chunk before it."""

    def unpack(chunk: Copies, pinned: torch.Tensor, arrived: torch.Event | None) -> None:
        wait(arrived)
        _scatter(pinned, host, chunk.target, chunk.size)

    previous = None
    for chunk in (_by_address(chunk, chunk.source) for chunk in chunks):
        pinned = pinned_bytes(chunk.nbytes, device.device)
        if (packed := _as_one_piece(device, chunk.source, chunk.size)) is None:
            packed = torch.empty(chunk.nbytes, dtype=torch.uint8, device=device.device)
            _gather(device, chunk.source, chunk.size, packed)
        pinned.copy_(packed, non_blocking=True)
        del packed  # so that torch gives the next chunk the same memory
        current = chunk, pinned, mark(device.device)
        if previous:
            unpack(*previous)
        previous = current
    if previous:
        unpack(*previous)


def _upload(host: Memory, device: Memory, chunks: Iterable[Copies]) -> None:
    """Packs each chunk into pinned memory while the device takes the chunk before it. The last is only queued."""
    previous = None
    for chunk in (_by_address(chunk, chunk.target) for chunk in chunks):
        pinned = pinned_bytes(chunk.nbytes, device.device)
        _gather(host, chunk.source, chunk.size, pinned)
        wait(previous)  # otherwise pinned chunks would pile up behind a slow device
        if (piece := _as_one_piece(device, chunk.target, chunk.size)) is not None:
            piece.copy_(pinned, non_blocking=True)
        else:
            _scatter(pinned.to(device.device, non_blocking=True), device, chunk.target, chunk.size)
        previous = mark(device.device)


def _by_address(chunk: Copies, on_device: Ints) -> Copies:
    """Sorts the pieces by their address on the device.

    Each region of the device then takes one kernel, and any reordering within pages is done in host memory.
    """
    return chunk[np.argsort(on_device)]


def _as_one_piece(memory: Memory, addresses: Ints, sizes: Ints) -> torch.Tensor | None:
    return memory.at(addresses[0], sizes[0]) if len(sizes) == 1 else None


def _gather(memory: Memory, addresses: Ints, sizes: Ints, packed: torch.Tensor) -> None:
    Memory([packed]).copy_from(memory, Copies(addresses, packed.data_ptr() + np.cumsum(sizes) - sizes, sizes))


def _scatter(packed: torch.Tensor, memory: Memory, addresses: Ints, sizes: Ints) -> None:
    memory.copy_from(Memory([packed]), Copies(packed.data_ptr() + np.cumsum(sizes) - sizes, addresses, sizes))
