"""A worker's part in the prefix cache: it leases pool pages for its engine to load, and pool space to save pages in."""

import asyncio
import logging
from contextlib import ExitStack, suppress
from uuid import uuid4

from msgspec.structs import replace

from ray_epd.actors.scheduling.meter import Meter
from ray_epd.actors.worker.pool_access import PoolAccess
from ray_epd.actors.worker.ranks import Ranks
from ray_epd.connectors import messages as m
from ray_epd.connectors.layout.page_format import PageFormat
from ray_epd.connectors.layout.prefix_keys import CacheSpec
from ray_epd.connectors.messages.pool import NO_ROOM
from ray_epd.connectors.pool.feed import Feed
from ray_epd.connectors.rpc.wire import CallError, Link

logger = logging.getLogger(__name__)


class Prefixes:
    def __init__(self, pools: PoolAccess, meter: Meter, *, near_pool: bool) -> None:
        """`near_pool` says that all ranks are on this node. If not, some could not open the pool, so it is not used."""
        self._pools, self._meter, self._near = pools, meter, near_pool
        self.ranks = Ranks()
        self.feed = Feed()
        # A digest of everything but the tokens that determines a page's KV values; set before the engine starts.
        self.values = ""
        self.spec: CacheSpec | None = None
        self.pool: m.Address | None = None  # this node's pool, as the last job named it
        self._joined = asyncio.Condition()
        self._format: PageFormat | None = None

    async def join(self, joining: m.JoinPrefixRanks, link: Link) -> m.RankList:
        """Registers a rank, and waits for the engine's other ranks. Together their layouts give a page's format."""

        def complete() -> bool:
            return len(self.ranks.with_kv) == joining.ranks

        self.ranks.add(joining.rank, link)
        async with self._joined:
            if complete():
                self._format = PageFormat([rank.layout for rank in self.ranks.with_kv])
                self._joined.notify_all()
            await self._joined.wait_for(complete)
        return m.RankList(self.ranks.with_kv)

    async def learn_spec(self, spec: CacheSpec) -> None:
        """Completes the scheduler's cache spec with what only the ranks know: the size and format of a page."""
        async with self._joined:
            form = await self._joined.wait_for(lambda: self._format)
        assert form is not None
        groups = tuple(replace(group, page_bytes=form.page_bytes[group.index]) for group in spec.groups)
        namespace = form.namespace + self.values
        self.spec = replace(spec, groups=groups, namespace=namespace, pooled=spec.pooled and self._near)

    def cache_changed(self, change: m.CacheChanged) -> None:
        """Tells the proxies which blocks the engine has cached or evicted."""
        if self.spec:
            self.feed.update(self._named(change.added), self._named(change.removed))

    async def read_ahead(self, job: m.Job) -> m.Gathered:
        """Has the job's pages read from disk into this node's pool. They are not leased, so they may be evicted.

        A lack of room is no error yet, since there may be room at the job's turn.
        """
        with ExitStack() as held:
            fetched = (await self.borrow(held, job)).fetched
        return fetched._replace(error=None) if fetched.error == NO_ROOM else fetched

    async def borrow(self, held: ExitStack, job: m.Job, *, reads_disk: bool = True) -> m.Extents:
        """Leases the job's cached pages until `held` closes. Returns those that were found, by the engine's keys."""
        if not (job.pages and job.pool and self.spec):
            return m.Extents({})
        keys, prefix = {job.pages_at or job.pool: job.pages}, f"{self.spec.namespace}/"
        leased = await self._pools.borrow(held, job.pool, keys, job.attempt, reads_disk=reads_disk)
        return replace(leased, found={key.removeprefix(prefix): extent for key, extent in leased.found.items()})

    async def save(self, save: m.Save, scheduler: Link) -> None:
        """Copies blocks into the pool: reserves room, has the ranks write, and commits if the copy can be trusted.

        The engine does not pin blocks for a save, so it may give one to another request during the copy. So the
        scheduler is asked afterwards whether the blocks stayed intact. The ranks are called even if there is no room,
        since the engine keeps stepping until they have answered.
        """
        assert self.spec is not None
        shapes, ticket = self.spec.shapes(save.pages, self._meter.speeds.token), uuid4().hex
        with ExitStack() as held:
            room: dict[str, m.Extent] = {}
            if self.pool and self.spec.pooled:
                with suppress(CallError, OSError):
                    pool, room = await self._pools.reserve(
                        held, self.pool, m.Reserve(ticket, shapes, save.attempt, optional=True)
                    )
            path = next((extent.path for extent in room.values()), "")
            offsets = [room[key].offset if key in room else None for key in shapes]
            write = m.WritePages(save.id, path, offsets, save.compare_bytes)
            written = await self.ranks.ask(held, write, m.Copied)
            self._meter.saved(written)
            intact = await scheduler.call(m.ConfirmSave(save.id), timeout=None)
            if intact and room and not written.error:
                with suppress(CallError):
                    # The superseded pages are dropped only if all the pages that replace them have found room.
                    supersedes = self._named(save.supersedes) if len(room) == len(shapes) else ()
                    await pool.call(m.Commit(ticket, tuple(supersedes)))

    def _named(self, keys: list[str]) -> list[str]:
        """The engine's keys as pools and proxies know them, with the namespace in front."""
        assert self.spec is not None
        return [f"{self.spec.namespace}/{key}" for key in keys]
