"""A peer that vanishes without a reset keeps the targets of its own failed read out of use, and costs no more."""

import asyncio
import random
from contextlib import suppress
from types import SimpleNamespace

import numpy as np
import pytest

from ray_epd.actors.worker.jobs import Jobs
from ray_epd.connectors import messages as m
from ray_epd.connectors.layout.copies import Copies, TransferError, UnsettledError
from ray_epd.connectors.layout.layout import Layout, Paging, Plane
from ray_epd.connectors.pool.server import PoolServer
from ray_epd.connectors.ranks.kv_rank import KVRank
from ray_epd.connectors.ranks.kv_reader import KVReader, Load
from ray_epd.connectors.rpc.wire import dial, listen
from ray_epd.connectors.transports.mooncake import Mooncake
from tests.simulation.world import Process, World
from tests.support.fake_mooncake import Network

PAGE, HOUR = 64, 3600


class Links(World):
    """Mooncake over TCP on a virtual clock. A read from a silent peer holds its thread for 10 s, and stays queued."""

    def __init__(self):
        super().__init__(random.Random(0))
        self.network, self.silent, self.timeouts, self._threads = Network("cpu"), set(), 0, {}

    def latency(self):
        return 0.001

    def mooncake(self):
        with self.network.process():
            transport = Mooncake("127.0.0.1", "tcp")
        read = transport._engine.batch_transfer_sync_read

        def read_or_time_out(endpoint, *pieces):
            self.network.fail_next = endpoint in self.silent
            self.timeouts += self.network.fail_next
            return read(endpoint, *pieces)

        transport._engine.batch_transfer_sync_read = read_or_time_out
        return transport

    def run_in_executor(self, executor, function):
        async def run():
            async with self._threads.setdefault(executor, asyncio.Semaphore(executor._max_workers)):
                before, result = self.timeouts, function()
                await asyncio.sleep(10 * (self.timeouts - before))
                return result

        return self.create_task(run())


@pytest.fixture
def world():
    world = Links()
    process = Process(world, "all", "node")
    world.run = lambda main: world.run_until_complete(process.start(main))
    yield world
    world.end([process])


class Rank:
    def __init__(self, world):
        self.transport, self.memory = world.mooncake(), np.zeros(32 * PAGE, np.uint8)
        self.endpoint, self.address = self.transport.endpoint, self.memory.ctypes.data
        self.transport.register({self.address: len(self.memory)})
        self.layout = Layout(0, (Plane("kv", "u8", Paging(0, PAGE), self.address, PAGE, 0, 1, PAGE, PAGE),))

    def copies(self, source, page):
        return Copies(*np.array([[source.address], [self.address + page * PAGE], [PAGE]]))

    async def fail_to_read(self, source, page):
        with pytest.raises(UnsettledError):
            await self.transport.read(source.endpoint, self.copies(source, page))
        return asyncio.create_task(self.transport.settled(self.copies(source, page)))


def test_only_the_targets_of_the_vanished_peer_stay_unsettled(world):
    ours, vanished, frozen = Rank(world), Rank(world), Rank(world)
    world.silent = {vanished.endpoint, frozen.endpoint}

    async def main():
        first, second = await ours.fail_to_read(vanished, 1), await ours.fail_to_read(frozen, 2)
        await asyncio.sleep(30)
        assert not second.done()
        world.silent.remove(frozen.endpoint)
        await asyncio.wait_for(second, 60)
        with pytest.raises(TransferError, match="stopped answering"):
            await ours.transport.read(vanished.endpoint, ours.copies(vanished, 0))
        await asyncio.wait_for(ours.transport.settled(ours.copies(vanished, 0)), 1)
        await asyncio.sleep(HOUR)
        assert not first.done()
        del world.network.engines[vanished.endpoint]  # its machine is back, and refuses
        world.silent.clear()
        await asyncio.wait_for(first, HOUR)

    world.run(main())


def test_probes_of_a_vanished_node_delay_no_read_and_grow_rare(world):
    ours, healthy, vanished = Rank(world), Rank(world), [Rank(world) for _ in range(16)]
    world.silent = {rank.endpoint for rank in vanished}

    async def main():
        await asyncio.gather(*(ours.fail_to_read(rank, page) for page, rank in enumerate(vanished)))
        for _ in range(60):
            await asyncio.wait_for(ours.transport.read(healthy.endpoint, ours.copies(healthy, 20)), 0.1)
            await asyncio.sleep(1)
        await asyncio.sleep(HOUR)
        before = world.timeouts
        await asyncio.sleep(HOUR)
        assert 0 < world.timeouts - before <= 12 * len(vanished)

    world.run(main())


def test_a_worker_gets_back_the_pages_of_later_failed_loads(world):
    ours, vanished, frozen, released = Rank(world), Rank(world), Rank(world), []
    world.silent = {vanished.endpoint, frozen.endpoint}

    async def release(job):
        released.append(job)

    async def fail_to_load(job, source, page, reader, link):
        async def prefill(*_):
            return m.RankList((m.Rank(source.layout, source.endpoint),))

        kv = m.HeldKV(worker=await listen("node", prefill), job=job, tokens=PAGE, tables=((0,),))
        await link.call(await reader.load(Load(job, kv, ((page,),), 0)))

    async def main():
        jobs, rank = Jobs(), object.__new__(KVRank)
        jobs.engine, rank._reader = SimpleNamespace(release=release), KVReader(ours.layout, ours.transport)
        link = await dial(await listen("node", jobs.handle), rank._handle, watched=False)
        await link.call(m.Rank(ours.layout, ours.endpoint))
        await fail_to_load("first", vanished, 1, rank._reader, link)
        await fail_to_load("second", frozen, 2, rank._reader, link)
        await asyncio.sleep(30)
        assert not released
        world.silent.remove(frozen.endpoint)
        await asyncio.sleep(60)
        assert released == ["second"]

    world.run(main())


@pytest.mark.parametrize("patience", [1, 30], ids=["cancelled", "failed"])
def test_a_pool_gets_back_the_room_of_later_fetches(world, patience):
    async def start():
        server = PoolServer(4096, transport := world.mooncake())
        address = await listen("node", server.handle)
        link = await dial(address)
        return SimpleNamespace(pool=server._pool, endpoint=transport.endpoint, address=address, link=link)

    async def fail_to_fetch(ours, source, key):
        with source.link.open(m.Reserve(key, {key: m.Shape("uint8", (PAGE,), PAGE)}, "")) as room:
            await room.next()
            await source.link.call(m.Commit(key))
        with suppress(TimeoutError):
            await asyncio.wait_for(ours.link.call(m.Lease((key,), "", source.address), None), patience)

    async def main():
        ours, vanished, frozen = await start(), await start(), await start()
        world.silent = {vanished.endpoint, frozen.endpoint}
        for source, key in [(vanished, "first"), (vanished, "never started"), (frozen, "later")]:
            await fail_to_fetch(ours, source, key)
        await asyncio.sleep(30)
        assert ours.pool.leases == 2
        world.silent.remove(frozen.endpoint)
        await asyncio.sleep(60)
        assert (ours.pool.leases, ours.pool.memory.used) == (1, PAGE)

    world.run(main())
