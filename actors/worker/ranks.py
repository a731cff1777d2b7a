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
        self._engines: dict[int, list[m.Rank]] = defaultdict(list)  # the ranks that have KV, by engine
        self._reports: dict[str, list[Any]] = defaultdict(list)  # by job, until every rank has reported its load
        self._engine_of: dict[Link, int] = {}
        self.by_endpoint: dict[str, Link] = {}

    def add(self, rank: m.Rank | m.Exporter | m.Importer, link: Link) -> None:
        if isinstance(rank, m.Rank):
            self._engines[rank.engine].append(rank)
            self._engines[rank.engine].sort(key=lambda known: known.layout.rank)
            self._engine_of[link], self.by_endpoint[rank.endpoint] = rank.engine, link
        elif isinstance(rank, m.Importer):
            self.importers[link] = rank
        else:
            self.exporters.append(link)

    def of(self, engine: int) -> m.RankList:
        return m.RankList(tuple(self._engines[engine]))

    def gather(self, report: L, link: Link) -> tuple[L, int] | None:
        """Collects the ranks' reports of one load.

        Returns None until every rank has reported. Then returns the merged report and the ranks' engine.
        """
        engine = self._engine_of[link]
        self._reports[report.job].append(report)
        if len(self._reports[report.job]) < len(self._engines[engine]):
            return None
        return _total(self._reports.pop(report.job)), engine

    async def ask(self, held: ExitStack, engine: int, message: m.Message, reply: type[C]) -> C:
        """Has every rank of the engine make a copy, and sums their replies. The calls stay open until `held` closes."""
        calls = [held.enter_context(link.open(message)) for link in self._links_of(engine)]
        return _total([expect(reply, await call.next(timeout=None)) for call in calls])

    async def prefetch(self, held: ExitStack, engine: int, prefetch: m.Prefetch) -> m.Loaded:
        """Has all ranks fetch the KV and keep it until `held` closes. If one rank fails, all drop it at once."""
        loaded = await self.ask(held, engine, prefetch, m.Loaded)
        if loaded.error:
            held.close()
        return loaded

    async def settled(self, engine: int, job: str) -> None:
        """Returns when the job's failed load can no longer write to the engine's pages, on any rank."""
        await asyncio.gather(*(link.call(m.AwaitJobs((job,)), timeout=None) for link in self._links_of(engine)))

    def _links_of(self, engine: int) -> list[Link]:
        return [link for link, its_engine in self._engine_of.items() if its_engine == engine]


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
