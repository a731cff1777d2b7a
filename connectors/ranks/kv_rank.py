"""One rank's part in KV transfers: it offers its cache to readers, and loads pages while the engine keeps stepping."""

import asyncio
from collections.abc import Iterable
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from functools import partial

import numpy as np
import torch
from msgspec.structs import asdict, replace

from ray_epd.connectors import messages as m
from ray_epd.connectors.device import crossing
from ray_epd.connectors.device.memory import Memory
from ray_epd.connectors.device.streams import SideStream, mark
from ray_epd.connectors.layout.layout import Layout
from ray_epd.connectors.layout.planes import Cache
from ray_epd.connectors.messages.plugin_params import Settings
from ray_epd.connectors.ranks.kv_reader import KVReader, Load, Source, outcome, read_all
from ray_epd.connectors.ranks.spool import Spool, SpoolRoom
from ray_epd.connectors.rpc.rank_link import RankLink
from ray_epd.connectors.rpc.wire import Caller, CallError, UnknownMessageError, until_closed
from ray_epd.connectors.transports.mooncake import Mooncake
from ray_epd.connectors.transports.p2p import P2P

_PUT_WAIT_S = 30.0  # the longest that `put` mode holds up a step
_STAGING_ALIGNMENT = 256


class KVRank:
    """Serves and loads the KV of one rank.

    Call the public methods on the model's thread. The coroutines run on the thread of the link to the worker.
    """

    def __init__(self, settings: Settings, host: str, layout: Layout, caches: Iterable[Cache]) -> None:
        self._cache = Memory(caches)
        self._side = SideStream(self._cache.device)
        self._loads: dict[str, Future[bool]] = {}
        self._spools: dict[str, tuple[m.HeldKV, Source, Spool]] = {}  # prefetched KV, by job
        self._worker = RankLink(settings.worker, self._handle, self._side.enter)
        transport = (
            self._start_p2p(settings, host) if settings.backend == "p2p" else self._start_mooncake(settings, host)
        )
        self._reader = KVReader(layout, transport)
        self._worker.introduce(m.Rank(layout, transport.endpoint))

    def _start_mooncake(self, settings: Settings, host: str) -> Mooncake:
        mooncake = Mooncake(host, settings.protocol, self._side.enter)
        mooncake.register(self._cache.regions)
        return mooncake

    def _start_p2p(self, settings: Settings, host: str) -> P2P:
        """Starts p2p. In the put modes, a quarter of its buffer stages chunks and the rest holds prefetched KV."""
        buffer = torch.empty(settings.buffer_size, dtype=torch.uint8, device=self._cache.device)
        staging = len(buffer) if settings.mode == "get" else len(buffer) // 4
        staging -= staging % _STAGING_ALIGNMENT
        self._p2p, self._room = P2P(host, self._cache, buffer[:staging]), SpoolRoom(buffer[staging:])
        self._worker.start(self._p2p.listen()).result()
        return self._p2p

    def start(self, load: Load) -> None:
        """Starts to fill the load's pages. They may not be read or reused until `take_ended` has reported the job.

        The copy begins after the kernels that are queued by now, which may still use those pages.
        """
        self._loads[load.job] = self._worker.start(self._load(load, mark(self._cache.device)))

    def offer(self, chunks: list[m.Computed]) -> None:
        """Tells the worker that decode may read these chunks, once the kernels that are queued by now have run."""
        self._worker.start(self._offer(chunks, mark(self._cache.device)))

    def take_ended(self) -> dict[str, bool]:
        """Returns whether the pages arrived, for each load that has ended since the last call.

        Pages that arrived are safe to read. A failed load may still write to its pages, so they must stay allocated
        until the worker releases them, which it does once the transport has settled.
        """
        return {job: self._loads.pop(job).result() for job, load in list(self._loads.items()) if load.done()}

    def wait_until_sent(self, jobs: list[str]) -> None:
        """For p2p's `put` mode: blocks the engine until these prefill jobs have ended, or `_PUT_WAIT_S` has passed."""
        with suppress(CallError):
            self._worker.start(self._worker.link.call(m.AwaitJobs(tuple(jobs)), _PUT_WAIT_S)).result()

    async def _offer(self, chunks: list[m.Computed], their_kernels: torch.Event | None) -> None:
        if their_kernels is not None:
            await asyncio.to_thread(their_kernels.synchronize)
        await asyncio.gather(*(self._worker.link.call(chunk, timeout=None) for chunk in chunks))

    async def _load(self, load: Load, earlier_kernels: torch.Event | None) -> bool:
        """Fills the pages from the job's spool, or else from prefill. Tells the worker, and returns True on success."""
        if earlier_kernels is not None:
            await asyncio.to_thread(earlier_kernels.synchronize)
        if load.job in self._spools:
            copied = await outcome(f"Prefetched KV for job {load.job}", self._unspool(load))
            loaded = m.Loaded(
                job=load.job, transport=self._p2p.name, tokens=load.kv.tokens, from_spool=True, **asdict(copied)
            )
        else:
            checksum = partial(crossing.checksum, self._cache) if load.kv.compare_bytes else None
            loaded = await self._reader.load(load, checksum)
        await self._worker.link.call(loaded, timeout=None)
        return loaded.error is None

    async def _unspool(self, load: Load) -> int:
        kv, source, spool = self._spools[load.job]
        await read_all(spool, source.copies(load, kv))
        return 0  # the bytes were counted when they arrived

    async def _handle(self, message: m.Message, caller: Caller) -> m.Message | None:
        if isinstance(message, m.Checksum):
            pieces = (np.frombuffer(numbers, np.int64) for numbers in (message.addresses, message.sizes))
            return m.Checksummed(await asyncio.to_thread(crossing.checksum, self._cache, *pieces))
        if isinstance(message, m.Prefetch):
            await self._prefetch(message, caller)
        elif isinstance(message, m.AwaitJobs):
            await asyncio.gather(*map(self._reader.settled, message.jobs))
        else:
            raise UnknownMessageError(message)
        return None

    async def _prefetch(self, prefetch: m.Prefetch, caller: Caller) -> None:
        """Reads a prompt's KV into a `Spool`, replies with the outcome, and keeps the spool while the call is open.

        The spool's room is given back only when no copy out of it is running any more.
        """
        job, kv = prefetch.job, prefetch.kv
        filled: list[tuple[Source, Spool]] = []
        waits: list[float] = []

        async def pull(source: Source) -> int:
            parts = source.everything(kv)
            nbytes = sum(part.nbytes for part in parts.values())
            if (room := await self._room.take(held, prefetch.pool, max(1, nbytes))) is None:
                raise CallError("neither the transfer buffer nor the pool has room")
            spool = Spool(room, parts, self._cache, compare_bytes=kv.compare_bytes)
            await spool.fill(self._p2p)
            if kv.compare_bytes:
                waits.append(await self._reader.compare(kv, spool.parts, partial(crossing.checksum, spool.memory)))
            filled.append((source, spool))
            return nbytes

        with ExitStack() as held:
            loaded = await self._reader.read_and_confirm(job, kv, kv.tokens, pull)
            caller.reply(replace(loaded, waited=sum(waits)))
            if loaded.error is None:
                source, spool = filled[0]
                self._spools[job] = (kv, source, spool)
                try:
                    await until_closed()
                finally:
                    _, _, spool = self._spools.pop(job)
                    await spool.drain()
