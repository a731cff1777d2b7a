"""What happens when a prefetch has worked on some ranks only, so that the worker closes it just before the load."""

import asyncio
import threading

import numpy as np
import pytest
import torch

from ray_epd.actors.worker.ranks import Ranks
from ray_epd.connectors import messages as m
from ray_epd.connectors.device.memory import Memory
from ray_epd.connectors.layout.copies import Copies, TransferError
from ray_epd.connectors.layout.layout import Layout
from ray_epd.connectors.ranks.spool import Spool


def test_a_spool_whose_room_is_given_back_starts_no_more_reads():
    room, cache = torch.ones(64, dtype=torch.uint8), torch.zeros(64, dtype=torch.uint8)
    copies = Copies(*np.array([[4096], [cache.data_ptr()], [64]]))

    async def main():
        spool = Spool(room, {"prefill": copies}, Memory([cache]))
        planned = asyncio.create_task(spool.read("prefill", copies))
        await spool.drain()
        room.fill_(9)  # its next owner
        await planned

    with pytest.raises(TransferError, match="given up"):
        asyncio.run(main())
    assert not cache.any()


def test_draining_waits_for_the_copy_of_a_read_that_was_cancelled():
    room, cache = torch.ones(64, dtype=torch.uint8), torch.zeros(64, dtype=torch.uint8)
    copies, may_end = Copies(*np.array([[4096], [cache.data_ptr()], [64]])), threading.Event()

    async def main():
        spool = Spool(room, {"prefill": copies}, Memory([cache]))
        spool._copy = lambda _: may_end.wait(10)
        reading = asyncio.create_task(spool.read("prefill", copies))
        await asyncio.sleep(0.01)
        reading.cancel()
        drained, _ = await asyncio.wait([draining := asyncio.create_task(spool.drain())], timeout=0.05)
        may_end.set()
        await draining
        return drained

    assert not asyncio.run(main())


@pytest.mark.parametrize("spooled", [(True, False), (False, True), (True, True)])
def test_a_load_is_from_the_spool_only_if_it_is_on_every_rank(spooled):
    ranks = Ranks()
    for rank in (0, 1):
        ranks.add(m.Rank(Layout(rank, ()), ""), rank)
    reports = [m.Loaded(job="j", transport="p2p", tokens=8, from_spool=its) for its in spooled]
    _, total = map(ranks.gather, reports)
    assert total.from_spool == all(spooled)
