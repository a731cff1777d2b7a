"""Moves embeddings between a worker's engine and its node's pool. Every lease ends with the job's exit stack."""

import asyncio
import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import AsyncExitStack, ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from uuid import uuid4

from msgspec.structs import replace

from ray_epd.actors.worker.pool_access import PoolAccess
from ray_epd.actors.worker.ranks import Ranks
from ray_epd.connectors import messages as m
from ray_epd.connectors.layout.prefix_keys import embedding_key
from ray_epd.connectors.rpc.rank_link import machine
from ray_epd.connectors.rpc.wire import CallError, Link, expect

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Borrowed:
    """The embeddings that are leased for one job."""

    extents: dict[str, m.Extent]
    imports: ExitStack  # the open `Import` calls; a rank keeps an embedding until its call closes


@dataclass(frozen=True)
class Encoded:
    """An embedding that the engine has computed, and that is still on the device."""

    exporter: Link  # to the rank that has it
    shape: m.Shape


class Embeddings:
    def __init__(self, ranks: Ranks, pools: PoolAccess) -> None:
        self._ranks, self._pools, self._machine = ranks, pools, machine()
        self._borrowed: dict[str, _Borrowed] = {}  # by job
        # Identifies the engine's weights, so that it finds only embeddings that the same weights computed.
        self.weights = ""

    async def borrow(self, held: AsyncExitStack, job: m.Job) -> dict[str, m.Extent]:
        """Leases the job's embeddings in this node's pool, and offers them to the ranks, until `held` closes.

        Returns the embeddings that were found. The pool first fetches the ones that are on other nodes.
        """
        if job.pool is None or not job.borrow:
            return {}
        items = {embedding_key(item, self.weights): item for item in job.borrow}
        keys = {pool: [key for key in items if job.borrow[items[key]] == pool] for pool in job.borrow.values()}
        leased = await self._pools.borrow(held, job.pool, keys, job.attempt)
        extents = {items[key]: extent for key, extent in leased.found.items()}
        held.enter_context(self.offered(job, extents))
        return extents

    @contextmanager
    def offered(self, job: m.Job, extents: dict[str, m.Extent]) -> Iterator[None]:
        """Lets the engine's ranks fetch these embeddings for the job. When the block ends, the ranks drop them."""
        with ExitStack() as imports:
            self._borrowed[job.id] = _Borrowed(extents, imports)
            imports.callback(self._borrowed.pop, job.id)
            yield

    async def fetch(self, order: m.FetchEmbeddings) -> m.Imported | None:
        """Has each rank that feeds the model import these embeddings, and waits for all. None if the job has ended."""
        if (borrowed := self._borrowed.get(order.job)) is None:
            return None
        extents, calls = {name: borrowed.extents[name] for name in order.names}, []
        for link, rank in self._ranks.importers.items():
            message = m.Import(order.id, order.job, extents, opens_pool=rank.machine == self._machine)
            calls.append(borrowed.imports.enter_context(link.open(message)))
        for call in calls:
            expect(m.Imported, await call.next(timeout=None))
        return m.Imported()

    def read(self, order: m.ReadEmbedding) -> m.Blob | None:
        """Reads a piece of a borrowed embedding for a rank on another node, which cannot open the pool."""
        if (borrowed := self._borrowed.get(order.job)) is None:
            return None
        extent = borrowed.extents[order.name]
        with Path(extent.path).open("rb") as pool:
            return m.Blob(os.pread(pool.fileno(), order.nbytes, extent.offset + order.start))

    async def computed(self, job: m.Job) -> dict[str, Encoded]:
        """Waits until the device has finished the job's embeddings, and returns them by name."""
        found = {}
        for name in job.publish:
            for exporter in self._ranks.exporters:
                if isinstance(shape := await exporter.call(m.Inspect(name), timeout=None), m.Shape):
                    found[name] = Encoded(exporter, shape)
                    break
        return found

    async def publish(
        self, held: AsyncExitStack, job: m.Job, computed: Mapping[str, Encoded], seconds: float
    ) -> m.Published:
        """Stores as many of the embeddings in the pool as fit, and keeps them leased until `held` closes.

        `seconds` is how long the job took to compute them. The pool needs that because it first evicts the entries that
        save the least compute time per byte.
        """
        sizes = {}
        for name, item in computed.items():
            key, nbytes = job.publish[name], item.shape.nbytes
            shape = replace(item.shape, worth=max(seconds, 1e-3) / len(job.publish) / nbytes)
            try:
                if job.pool:
                    reserve = m.Reserve(uuid4().hex, {embedding_key(key, self.weights): shape}, job.attempt)
                    await self._store(held, job.pool, item.exporter, name, reserve)
                    sizes[key] = nbytes
            except (CallError, OSError) as error:
                logger.warning("An embedding was not stored, and will be computed again: %s", error)
        await self.forget(job)
        return m.Published(sizes)

    async def forget(self, job: m.Job) -> None:
        """Lets the ranks drop the embeddings that they kept on the device for `publish`. It may be called twice."""
        forget = m.Forget(tuple(job.publish))
        await asyncio.gather(*(exporter.call(forget, timeout=None) for exporter in self._ranks.exporters))

    async def _store(self, held: AsyncExitStack, address: m.Address, rank: Link, name: str, reserve: m.Reserve) -> None:
        """Reserves room, has the rank write into it, and only then lets others see the entry."""
        pool, room = await self._pools.reserve(held, address, reserve)
        if not room:
            raise CallError("the pool has no room for it; raise `transfer.pool_size`")
        (extent,) = room.values()
        with rank.open(m.Export(name, extent)) as export:
            try:
                expect(m.Exported, await export.next(timeout=None))
            except asyncio.CancelledError:
                await export.next(timeout=None)  # the room must stay ours until the rank has stopped writing
                raise
        await pool.call(m.Commit(reserve.ticket))
