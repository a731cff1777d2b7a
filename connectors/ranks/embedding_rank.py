"""One rank's part in moving embeddings between its device and the node's pool. No step waits for any of it."""

import asyncio
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from ray_epd.connectors import messages as m
from ray_epd.connectors.device import crossing
from ray_epd.connectors.device.memory import Memory
from ray_epd.connectors.device.pool_map import PoolMap
from ray_epd.connectors.device.streams import SideStream, mark, pinned_bytes, wait
from ray_epd.connectors.layout.copies import Copies
from ray_epd.connectors.rpc.rank_link import RankLink, machine
from ray_epd.connectors.rpc.wire import Caller, UnknownMessageError, expect, until_closed

# Embeddings are held in pieces of this size. Torch caches pinned memory by size and never frees it, so using many
# different sizes would waste memory.
_PIECE_BYTES = 16 << 20
# The size of one read through the worker. It is small because the worker's event loop also streams tokens.
_REMOTE_BYTES = 1 << 20


@dataclass(frozen=True)
class _Fetched:
    shape: m.Shape
    pieces: list[torch.Tensor]  # pinned


class EmbeddingRank:
    """Exports the embeddings that this rank computes, and imports those that are leased for its requests.

        out   `offer`, then the worker's Inspect and Export, which writes to the pool, then its Forget
        in    the worker's Import, which reads the pool, then `load` in each step that needs one, then `drop`

    Imported embeddings wait in pinned memory, since vLLM has set device memory aside only for those in use.
    """

    def __init__(self, worker: m.Address, device: torch.device, *, exports: bool) -> None:
        self._device, self._exports, self._pool = device, exports, PoolMap()
        self._computed: dict[str, tuple[torch.Tensor, torch.Event | None]] = {}
        self._fetched: dict[str, dict[str, _Fetched]] = {}  # by the id of the fetch, and by name
        self._worker = RankLink(worker, self._handle, SideStream(device).enter)
        self._worker.introduce(m.Importer(machine()))
        if exports:
            self._worker.introduce(m.Exporter())

    # On the model's thread

    def offer(self, name: str, embedding: torch.Tensor) -> None:
        """Keeps the embedding until the worker sends Forget. Call it once the kernels that compute it are queued."""
        if self._exports:
            self._computed[name] = (embedding, mark(self._device))

    def load(self, fetch: str, name: str) -> torch.Tensor:
        """Returns an imported embedding on the device. Its copy is only queued, so use it on the model's stream."""
        fetched = self._fetched[fetch][name]
        raw = torch.empty(fetched.shape.nbytes, dtype=torch.uint8, device=self._device)
        for target, piece in zip(raw.split(_PIECE_BYTES), fetched.pieces, strict=True):
            target.copy_(piece, non_blocking=True)
        return raw.view(getattr(torch, fetched.shape.dtype)).view(fetched.shape.dims)

    def drop(self, fetch: str) -> None:
        """Frees a fetch's pinned memory. Torch reuses it only after the copies that `load` has queued have run."""
        self._fetched.pop(fetch, None)

    # On the link's thread

    async def _handle(self, message: m.Message, caller: Caller) -> m.Message | None:
        match message:
            case m.Import():
                self._fetched[message.id] = {name: await self._fetch(message, name) for name in message.extents}
                try:
                    caller.reply(m.Imported())
                    await until_closed()
                finally:
                    self.drop(message.id)
            case m.Inspect(name=name) | m.Export(name=name) if name not in self._computed:
                return None
            case m.Inspect(name=name):
                tensor, kernels = self._computed[name]
                await asyncio.to_thread(wait, kernels)
                return m.Shape(str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), tensor.nbytes)
            case m.Export(name=name, to=extent):
                await asyncio.to_thread(self._write, *self._computed[name], extent)
                return m.Exported()
            case m.Forget(names=names):
                for name in names:
                    self._computed.pop(name, None)
            case _:
                raise UnknownMessageError(message)
        return None

    async def _fetch(self, order: m.Import, name: str) -> _Fetched:
        """Reads one embedding into pinned memory: from the pool if this rank can open it, or else from the worker."""
        extent, pieces = order.extents[name], []
        for start in range(0, extent.shape.nbytes, _PIECE_BYTES):
            piece = pinned_bytes(min(_PIECE_BYTES, extent.shape.nbytes - start), self._device)
            if order.opens_pool:
                await asyncio.to_thread(_read, extent.path, extent.offset + start, piece)
            else:
                for index, part in enumerate(piece.split(_REMOTE_BYTES)):
                    read = m.ReadEmbedding(order.job, name, start + index * _REMOTE_BYTES, len(part))
                    part.numpy().data[:] = expect(m.Blob, await self._worker.link.call(read, timeout=None)).data
            pieces.append(piece)
        return _Fetched(extent.shape, pieces)

    def _write(self, embedding: torch.Tensor, kernels: torch.Event | None, extent: m.Extent) -> None:
        """Waits for the embedding's kernels, and returns once all of it is in the pool."""
        wait(kernels)
        embedding, pool = embedding.contiguous(), self._pool.open(extent.path)
        source, target = embedding.data_ptr(), pool.data_ptr() + extent.offset
        whole = Copies(np.array([source]), np.array([target]), np.array([embedding.nbytes]))
        crossing.copy(Memory([embedding]), Memory([pool]), [whole])


def _read(path: str, offset: int, into: torch.Tensor) -> None:
    with Path(path).open("rb", buffering=0) as pool:
        os.preadv(pool.fileno(), [into.numpy().data], offset)
