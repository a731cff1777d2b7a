"""Brings one request's KV pages to one decode rank.

Prefill may free its pages at any moment, for instance when the proxy stops responding, and a transport would then copy
another request's bytes without an error. So a load reads first, and then asks prefill whether it still holds the pages.
"""

import asyncio
import logging
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Container
from dataclasses import dataclass
from typing import Protocol
from zlib import crc32

import numpy as np
from msgspec.structs import asdict, replace

from ray_epd.connectors import messages as m
from ray_epd.connectors.layout.copies import Copies, Ints, TransferError, UnsettledError
from ray_epd.connectors.layout.layout import Layout, Tables
from ray_epd.connectors.layout.planner import Planner
from ray_epd.connectors.rpc.wire import Call, Peers, expect

logger = logging.getLogger(__name__)

_SOURCES_KEPT = 256  # the number of prefill engines whose planners are cached
_CHUNK_WAIT_S = 600.0  # how long to wait for prefill to compute its next chunk
_CHECKSUM_WAIT_S = 120.0

# Returns the checksum of the pieces with these addresses and sizes in our own memory. It blocks.
Checksum = Callable[[Ints, Ints], int]


class Readable(Protocol):
    """A transport, or a `Spool` of prefetched KV. When `read` returns, the targets are written.

    See TransferError for the state of the targets after a failure.
    """

    async def read(self, endpoint: str, copies: Copies) -> None: ...


class Transport(Readable, Protocol):
    """Carries KV from other ranks. It also has an `endpoint`, at which other ranks can read from this rank."""

    name: str  # as in `transfer.backend`

    async def settled(self, copies: Copies) -> None:
        """Returns when no read that was started before this call can write to the targets of these copies any more."""


@dataclass(frozen=True)
class Load:
    """The scheduler's order to fill a request's pages from prefill."""

    job: str
    kv: m.ReadableKV
    tables: Tables  # decode's own pages, which are to be filled
    start: int  # the tokens before this one are cached here already


@dataclass(frozen=True)
class Source:
    """One prefill engine, as this rank reads from it. The methods return copies by the endpoint to read from."""

    planner: Planner
    endpoints: dict[int, str]  # by rank

    def copies(self, load: Load, kv: m.HeldKV) -> dict[str, Copies]:
        """The copies of all the KV that decode has not cached."""
        return self.part(load, kv, load.start, range(len(kv.tables)))

    def part(self, load: Load, kv: m.HeldKV | m.Computed, start: int, groups: Container[int]) -> dict[str, Copies]:
        """The copies from token `start` on, for some of prefill's cache groups."""
        plan = self.planner.plan(kv.tables, load.tables, start, kv.tokens, _turn(load.kv), groups)
        return {self.endpoints[rank]: copies for rank, copies in plan.items()}

    def everything(self, kv: m.HeldKV) -> dict[str, Copies]:
        """Every byte that `copies` could read, whichever pages decode later allocates or finds cached."""
        plan = self.planner.outline(kv.tables, kv.tokens, _turn(kv))
        return {self.endpoints[rank]: copies for rank, copies in plan.items()}


def _turn(kv: m.ReadableKV) -> int:
    """Returns a number that picks among prefill ranks with the same bytes. It is the same for all reads of a job."""
    return crc32(kv.job.encode())


def _still_stands(read: m.Computed, now: m.Computed | m.HeldKV) -> bool:
    """Whether the chunks that were read are still valid: prefill has not been preempted, and has the same pages."""
    same_pages = all(later[: len(earlier)] == earlier for earlier, later in zip(read.tables, now.tables, strict=True))
    return same_pages and read.preemptions == now.preemptions


class KVReader:
    """Reads from any prefill engine over one transport.

    A failure is returned in the `Loaded` message, not raised. The pages may be read only if that message has no
    `error`. If it is marked `unsettled`, the transport may still write to the pages, so they may not be reused until
    `settled` has returned for that job.
    """

    def __init__(self, layout: Layout, transport: Transport) -> None:
        self._layout = layout
        self._transport = transport
        self._peers = Peers()
        self._sources: OrderedDict[m.Address, Source] = OrderedDict()
        self._settling: dict[str, asyncio.Task[None]] = {}  # by job, while its failed load may still write

    async def load(self, load: Load, checksum: Checksum | None = None) -> m.Loaded:
        """Fills the load's pages: at once if prefill has ended, or else chunk by chunk as it computes them.

        This is not used for prefetched KV, which `kv_rank.py` copies from its spool. With `checksum`, the load fails
        unless the loaded pages equal prefill's.
        """
        waits: list[float] = []

        async def pull(source: Source) -> int:
            if isinstance(whole := load.kv, m.HeldKV):
                nbytes = await self._read(load.job, source.copies(load, whole))
            else:
                with await self._peers.open(load.kv.worker, m.AwaitKV(load.kv.job)) as prefill:
                    nbytes, whole = await self._chunk_by_chunk(source, load, prefill, waits)
            if checksum:
                waits.append(await self.compare(whole, source.copies(load, whole), checksum))
            return nbytes

        loaded = await self.read_and_confirm(load.job, load.kv, load.kv.tokens - load.start, pull)
        return replace(loaded, waited=sum(waits))

    async def compare(self, kv: m.HeldKV, plan: dict[str, Copies], checksum: Checksum) -> float:
        """Raises TransferError unless the plan's targets equal its sources. Returns the seconds that this took."""
        clock = asyncio.get_running_loop().time
        began = clock()
        for endpoint, copies in plan.items():
            addresses, sizes = (numbers.astype(np.int64).tobytes() for numbers in (copies.source, copies.size))
            question = m.Checksum(endpoint=endpoint, addresses=addresses, sizes=sizes)
            theirs = expect(m.Checksummed, await self._peers.call(kv.worker, question, _CHECKSUM_WAIT_S)).crc
            if await asyncio.to_thread(checksum, copies.target, copies.size) != theirs:
                raise TransferError("the bytes that arrived differ from those that prefill holds")
        return clock() - began

    async def _chunk_by_chunk(
        self, source: Source, load: Load, prefill: Call, waits: list[float]
    ) -> tuple[int, m.HeldKV]:
        """Reads each chunk as prefill reports it. Returns the number of bytes read, and prefill's final HeldKV.

        The seconds spent waiting for each chunk are appended to `waits`.

        Only full-attention groups can be read early, since the pages of the others still change; those are read at the
        end. A page that a chunk has filled in part is read again with the next chunk. If prefill is preempted, the read
        starts over.
        """
        clock, nbytes = asyncio.get_running_loop().time, 0
        last_chunk: m.Computed | None = None  # the last chunk that has been read
        while True:
            began, reply = clock(), await prefill.next(_CHUNK_WAIT_S)
            waits.append(clock() - began)
            kv = reply if isinstance(reply, m.Computed) else expect(m.HeldKV, reply)
            # A Computed has tables only for the groups that can be read early, and a HeldKV has them for all. So if the
            # very first reply is a HeldKV, every group counts as early, and none is left for the end.
            early_groups = {group for group, table in enumerate((last_chunk or kv).tables) if table}
            start = max(load.start, last_chunk.tokens) if last_chunk and _still_stands(last_chunk, kv) else load.start
            nbytes += await self._read(load.job, source.part(load, kv, start, early_groups))
            if isinstance(kv, m.HeldKV):
                late_groups = set(range(len(kv.tables))) - early_groups
                rest = source.part(load, kv, load.start, late_groups)
                return nbytes + await self._read(load.job, rest), kv
            last_chunk = kv

    async def read_and_confirm(
        self, job: str, kv: m.ReadableKV, tokens: int, pull: Callable[[Source], Awaitable[int]]
    ) -> m.Loaded:
        """Runs `pull`, which returns its byte count, and then has prefill confirm that it held the pages throughout."""

        async def pull_and_confirm() -> int:
            nbytes = await pull(await self._source(kv))
            expect(m.Confirmed, await self._peers.call(kv.worker, m.Confirm(kv.job)))
            return nbytes

        copied = await outcome(f"KV for job {job}", pull_and_confirm())
        return m.Loaded(job=job, transport=self._transport.name, tokens=tokens, **asdict(copied))

    async def settled(self, job: str) -> None:
        """Waits until this job's failed load can no longer write to its pages. It does not wait for other jobs."""
        if settling := self._settling.get(job):
            await asyncio.shield(settling)

    async def _read(self, job: str, plan: dict[str, Copies]) -> int:
        async def settle() -> None:
            await self._transport.settled(Copies.join(list(plan.values())))
            del self._settling[job]

        try:
            return await read_all(self._transport, plan)
        except UnsettledError:
            self._settling[job] = asyncio.create_task(settle())
            raise

    async def _source(self, kv: m.ReadableKV) -> Source:
        """Returns the prefill worker's Source. The first call fetches its layouts, and may raise UnmappableError."""
        key = kv.worker
        if key not in self._sources:
            ranks = expect(m.RankList, await self._peers.call(kv.worker, m.GetRanks())).ranks
            gathering = self._transport.name != "mooncake"  # Mooncake sends each piece by itself, however small
            planner = Planner([rank.layout for rank in ranks], self._layout, gathering)
            self._sources[key] = Source(planner, {rank.layout.rank: rank.endpoint for rank in ranks})
            if len(self._sources) > _SOURCES_KEPT:
                self._sources.popitem(last=False)
        self._sources.move_to_end(key)
        return self._sources[key]


async def read_all(transport: Readable, plan: dict[str, Copies]) -> int:
    """Reads from all endpoints at once, and returns the number of bytes read.

    It waits for every read to end, even after one has failed. Of several errors it raises an UnsettledError if there is
    one, so that the caller learns that the pages may still be written.
    """
    reads = (transport.read(endpoint, copies) for endpoint, copies in plan.items())
    errors = [error for error in await asyncio.gather(*reads, return_exceptions=True) if error]
    if errors:
        unsettled = [error for error in errors if isinstance(error, UnsettledError)]
        raise (unsettled or errors)[0]
    return sum(copies.nbytes for copies in plan.values())


async def outcome(what: str, copy: Awaitable[int]) -> m.Copied:
    """Runs and times a copy that returns its byte count. A failure is logged and returned, never raised."""
    clock = asyncio.get_running_loop().time
    began = clock()
    try:
        nbytes = await copy
    except Exception as error:
        logger.warning("%s did not arrive: %r", what, error)
        return m.Copied(seconds=clock() - began, error=repr(error), unsettled=isinstance(error, UnsettledError))
    return m.Copied(nbytes=nbytes, seconds=clock() - began)
