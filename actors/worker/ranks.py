"""The ranks of a worker's engine, which register here through their plugins."""

import asyncio
from collections import defaultdict
from contextlib import ExitStack
from typing import Any, TypeVar

from msgspec.structs import replace

from ray_epd.connectors import messages as m
from ray_epd.connectors.rpc.wire import Link, expect

C = TypeVar("C", bound=m.Copied)
L = TypeVar("L", m.Loaded, m.PrefixLoaded)


class Ranks:
    def __init__(self) -> None:
        self.exporters: list[Link] = []  # to the ranks that hand out the embeddings that they compute
        self.importers: dict[Link, m.Importer] = {}  # the ranks that feed embeddings to the model
        self.with_kv: tuple[m.Rank, ...] = ()  # in order
        self._kv_links: list[Link] = []
        self._reports: dict[str, list[Any]] = defaultdict(list)  # by job, until every rank has reported its load
        self.by_endpoint: dict[str, Link] = {}

    def add(self, rank: m.Rank | m.Exporter | m.Importer, link: Link) -> None:
        if isinstance(rank, m.Rank):
            self.with_kv = tuple(sorted((*self.with_kv, rank), key=lambda known: known.layout.rank))
            self._kv_links.append(link)
            self.by_endpoint[rank.endpoint] = link
        elif isinstance(rank, m.Importer):
            self.importers[link] = rank
        else:
            self.exporters.append(link)

    def gather(self, report: L) -> L | None:
        """Collects the ranks' reports of one load. Returns the merged report once every rank has reported."""
        self._reports[report.job].append(report)
        if len(self._reports[report.job]) < len(self.with_kv):
            return None
        total: L = _total(self._reports.pop(report.job))
        return total

    async def ask(self, held: ExitStack, message: m.Message, reply: type[C]) -> C:
        """Has every rank make a copy, and sums their replies. The calls stay open until `held` closes."""
        calls = [held.enter_context(link.open(message)) for link in self._kv_links]
        return _total([expect(reply, await call.next(timeout=None)) for call in calls])

    async def prefetch(self, held: ExitStack, prefetch: m.Prefetch) -> m.Loaded:
        """Has all ranks fetch the KV and keep it until `held` closes. If one rank fails, all drop it at once."""
        loaded = await self.ask(held, prefetch, m.Loaded)
        if loaded.error:
            held.close()
        return loaded

    async def settled(self, job: str) -> None:
        """Returns when the job's failed load can no longer write to the engine's pages, on any rank."""
        await asyncio.gather(*(link.call(m.AwaitJobs((job,)), timeout=None) for link in self._kv_links))


def _total(reports: list[C]) -> C:
    """Merges the reports of parallel copies: bytes add up, the slowest sets the time, and any error fails the whole."""
    total = replace(
        reports[0],
        nbytes=sum(report.nbytes for report in reports),
        seconds=max(report.seconds for report in reports),
        waited=max(report.waited for report in reports),
        error=next((report.error for report in reports if report.error), None),
        unsettled=any(report.unsettled for report in reports),
    )
    # A spool holds a rank's prefetched KV. After a prefetch has failed on one rank, the others may still load from
    # theirs, so the load counts as prefetched only if it was on every rank.
    if isinstance(total, m.Loaded):
        return replace(total, from_spool=all(isinstance(part, m.Loaded) and part.from_spool for part in reports))
    return total
