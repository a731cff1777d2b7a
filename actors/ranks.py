"""A worker's view of the processes of its engine, as their plugins introduce themselves."""

import asyncio
from collections import defaultdict

from ray_epd.connectors import messages as m
from ray_epd.connectors.wire import Link


class Ranks:
    def __init__(self) -> None:
        self.exporters: list[Link] = []
        self._engines: dict[int, list[m.Rank]] = defaultdict(list)
        self._links: list[Link] = []
        self._reports: dict[str, list[m.Loaded]] = defaultdict(list)
        self._engine_of: dict[Link, int] = {}

    def add(self, rank: m.Rank | m.Exporter, link: Link) -> None:
        self._links.append(link)
        if isinstance(rank, m.Rank):
            self._engines[rank.engine].append(rank)
            self._engines[rank.engine].sort(key=lambda known: known.layout.rank)
            self._engine_of[link] = rank.engine
        else:
            self.exporters.append(link)

    def of(self, engine: int) -> m.Ranks:
        return m.Ranks(tuple(self._engines[engine]))

    def gather(self, report: m.Loaded, link: Link) -> tuple[m.Loaded, int] | None:
        """With the last rank's report of a load, returns the sum of all, and the engine that they belong to."""
        engine = self._engine_of[link]
        self._reports[report.job].append(report)
        if len(self._reports[report.job]) < len(self._engines[engine]):
            return None
        reports = self._reports.pop(report.job)
        total = m.Loaded(
            report.job,
            report.transport,
            report.tokens,
            nbytes=sum(r.nbytes for r in reports),
            seconds=max(r.seconds for r in reports),
            error=next((r.error for r in reports if r.error), None),
            unsettled=any(r.unsettled for r in reports),
        )
        return total, engine

    async def ping(self) -> None:
        await asyncio.gather(*(link.call(m.GetStatus(), timeout=None) for link in self._links))
