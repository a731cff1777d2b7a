"""A worker's side of saves and of its reports, against a real pool. The test plays the engine's plugins."""

import asyncio
from contextlib import asynccontextmanager

import pytest
import torch

from ray_epd.actors.worker.jobs import Jobs
from ray_epd.app.proxy.routing.membership import Membership
from ray_epd.connectors import messages as m
from ray_epd.connectors.layout.layout import Layout, Paging
from ray_epd.connectors.layout.planes import Attention, attention_planes
from ray_epd.connectors.layout.prefix_keys import CacheSpec, Group, Hashing, Page
from ray_epd.connectors.pool.server import PoolServer
from ray_epd.connectors.rpc.wire import Inbox, Peers, dial, listen

HOST = "127.0.0.1"


async def until(condition):
    async with asyncio.timeout(5):
        while not condition():
            await asyncio.sleep(0.005)


@pytest.mark.parametrize(
    ("intact", "error", "stored"), [(True, None, 256), (False, None, 0), (True, "a rank failed", 0)]
)
def test_a_save_is_seen_only_if_every_rank_wrote_and_no_block_was_reused(intact, error, stored):
    async def plugin(message, _):
        if isinstance(message, m.WritePages):
            return m.Copied(error=error)
        return m.Confirmed() if intact else None

    async def main():
        jobs, planes = Jobs(), attention_planes("a", torch.empty(9, 2, 4, 8), Attention(Paging(0, 4), 9, 2, 0))
        jobs.prefixes.pool = await listen(HOST, PoolServer(4096, None).handle)
        engine = await dial(await listen(HOST, jobs.handle), plugin)
        await engine.call(m.JoinPrefixRanks(m.Rank(Layout(0, tuple(planes)), ""), 1))
        await engine.call(m.CacheShape(CacheSpec(Hashing(4, ""), (Group(0, 4, None),), pooled=True)))
        await engine.call(m.Save(id="0", attempt="attempt", pages=[Page("0/abc", None, 0, 4)], supersedes=[]))
        await asyncio.sleep(0.01)
        return await Peers().call(jobs.prefixes.pool, m.GetStatus())

    status = asyncio.run(main())
    assert (status.bytes_used, status.leases) == (stored, 0)


class Stalled:
    cache_used = float

    @asynccontextmanager
    async def run(self, *_):
        yield Inbox()


def test_every_proxy_sees_a_workers_cache_and_counts_each_job_once():
    async def main():
        jobs, ours, theirs = Jobs(), Membership(), Membership()
        jobs.engine, address = Stalled(), await listen(HOST, jobs.handle)
        jobs.prefixes.feed.update(["n/0/early", "n/0/early", "n/0/evicted"])
        for proxy in (ours, theirs):
            proxy.update(m.Members(workers=(m.Member(id="w", role="decode", state="ready", address=address),)))
        await until(lambda: theirs.view.index.holders("n/0/evicted"))
        jobs.prefixes.feed.update(["n/0/late"], ["n/0/early", "n/0/evicted"])

        def load():
            return [(proxy.view.workers["w"].tokens, proxy.view.workers["w"].jobs) for proxy in (ours, theirs)]

        with (
            ours.view.booked(ours.view.workers["w"], tokens=70, jobs=1),
            await ours.peers.open(address, m.Job(id="j", stage="decode", request=[], tokens=70)),
        ):
            await until(lambda: load() == [(70, 1)] * 2 and ours.view.index.holders("n/0/late"))
        await until(lambda: load() == [(0, 0)] * 2)
        assert [theirs.view.index.holders(f"n/0/{key}") for key in ("early", "late", "evicted")] == [1, 1, 0]

    asyncio.run(main())
