"""Real Mooncake and real gloo."""

import asyncio
import os
import signal

import numpy as np
import pytest

from ray_epd.connectors.layout.copies import Copies, TransferError
from ray_epd.connectors.layout.planner import Planner
from tests.support import layouts
from tests.support.peer import open_transport, peer

BUFFER = 4096  # chunks of 1 KiB, so that most transfers take several
pytestmark = pytest.mark.parametrize("backend", ["mooncake", "p2p"])


def whole(source, arena, pieces=1, size=4096):
    offsets = np.arange(pieces) * 2 * size
    return Copies(source.address + offsets, arena.data_ptr() + offsets, np.full(pieces, size))


def test_planned_copies_match_the_oracle(backend):
    arena, scratch = layouts.new_arena(), layouts.new_arena()

    async def main(source):
        transport = await open_transport(backend, arena, BUFFER)
        for seed in range(252):
            case, sources = layouts.Case(seed), source.build(seed)
            for rank in layouts.targets(case):
                (target,), _ = case.build(case.target, [rank], arena, None)
                plan = Planner(sources, target).plan(
                    case.source.tables, case.target.tables, case.start, case.end, case.turn
                )
                await asyncio.gather(*(transport.read(source.endpoint, copies) for copies in plan.values()))
                layouts.assert_transferred(case, rank, arena, scratch)

    with peer(backend, BUFFER) as source:
        asyncio.run(main(source))


def test_many_pieces_arrive_and_a_dead_peer_harms_no_other(backend):
    arena = layouts.new_arena().zero_()

    async def main():
        transport = await open_transport(backend, arena, 1 << 20)
        with peer(backend, 1 << 20) as first:
            await asyncio.gather(*(transport.read(first.endpoint, whole(first, arena, 10_000, 64)) for _ in range(2)))
            assert int(arena.sum()) == 7 * 10_000 * 64
        with pytest.raises(TransferError):
            await transport.read(first.endpoint, whole(first, arena))
        await asyncio.wait_for(transport.settled(whole(first, arena)), 60)
        with peer(backend, 1 << 20) as joined_later:
            arena.zero_()
            await transport.read(joined_later.endpoint, whole(joined_later, arena))
            assert int(arena.sum()) == 7 * 4096

    asyncio.run(main())


@pytest.mark.full
def test_a_read_from_a_frozen_peer_fails_and_writes_nothing_once_settled(backend):
    arena = layouts.new_arena()

    async def main(source):
        transport = await open_transport(backend, arena, 1 << 20)
        await transport.read(source.endpoint, whole(source, arena))
        os.kill(source.process.pid, signal.SIGSTOP)
        with pytest.raises(TransferError):
            await transport.read(source.endpoint, whole(source, arena, 1000))
        asyncio.get_running_loop().call_later(25, os.kill, source.process.pid, signal.SIGCONT)
        await transport.settled(whole(source, arena, 1000))
        arena.zero_()
        os.kill(source.process.pid, signal.SIGCONT)
        await asyncio.sleep(3)
        assert not arena.any()
        await transport.read(source.endpoint, whole(source, arena))
        assert int(arena.sum()) == 7 * 4096

    with peer(backend, 1 << 20) as source:
        asyncio.run(main(source))
