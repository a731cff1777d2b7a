"""Brings one request's KV pages to one decode rank."""

import asyncio
import logging
from collections import OrderedDict
from collections.abc import Awaitable
from dataclasses import dataclass
from typing import Protocol
from zlib import crc32

from ray_epd.connectors import messages as m
from ray_epd.connectors.layout import Layout, Tables
from ray_epd.connectors.planner import Copies, Planner
from ray_epd.connectors.wire import Peers, expect

logger = logging.getLogger(__name__)

_SOURCES_KEPT = 256


class Transport(Protocol):
    name: str
    endpoint: str

    def read(self, endpoint: str, copies: Copies) -> Awaitable[None]: ...


@dataclass(frozen=True)
class Load:
    job: str
    kv: m.HeldKV
    tables: Tables
    start: int  # the tokens before this one are cached here already


class KVReader:
    def __init__(self, layout: Layout, transport: Transport) -> None:
        self._layout = layout
        self._transport = transport
        self._peers = Peers()
        self._sources: OrderedDict[tuple[m.Address, int], tuple[Planner, dict[int, str]]] = OrderedDict()

    async def read(self, load: Load) -> m.Loaded:
        """Never raises. The pages may be used only if the result has no error."""
        kv, clock = load.kv, asyncio.get_running_loop().time
        began, nbytes, unsettled, failure = clock(), 0, False, None
        try:
            planner, endpoints = await self._source(kv)
            plan = planner.plan(kv.tables, load.tables, load.start, kv.tokens, turn=crc32(kv.job.encode()))
            reads = (self._transport.read(endpoints[rank], copies) for rank, copies in plan.items())
            if errors := [error for error in await asyncio.gather(*reads, return_exceptions=True) if error]:
                unsettled = True
                raise errors[0]
            expect(m.Confirm, await self._peers.call(kv.worker, m.Confirm(kv.job)))
            nbytes = sum(copies.nbytes for copies in plan.values())
        except Exception as error:
            failure = f"{type(error).__name__}: {error}"
            logger.warning("KV for job %s did not arrive: %s", load.job, failure)
        tokens = kv.tokens - load.start
        return m.Loaded(load.job, self._transport.name, tokens, nbytes, clock() - began, failure, unsettled)

    async def _source(self, kv: m.HeldKV) -> tuple[Planner, dict[int, str]]:
        key = (kv.worker, kv.engine)
        if key not in self._sources:
            ranks = expect(m.Ranks, await self._peers.call(kv.worker, m.GetRanks(kv.engine))).ranks
            planner = Planner([rank.layout for rank in ranks], self._layout)
            self._sources[key] = (planner, {rank.layout.rank: rank.endpoint for rank in ranks})
            if len(self._sources) > _SOURCES_KEPT:
                self._sources.popitem(last=False)
        self._sources.move_to_end(key)
        return self._sources[key]
