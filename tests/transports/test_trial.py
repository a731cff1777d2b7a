"""The timed read by which `auto` chooses, with real Mooncake over TCP and real gloo."""

import asyncio

import pytest
import torch

from ray_epd.connectors.transports import trial_process
from ray_epd.connectors.transports.trial import Trial

pytestmark = pytest.mark.ci


def test_both_transports_are_timed_and_a_dead_peer_is_an_error():
    async def main(source, reader):
        try:
            offered, _ = await asyncio.gather(*(end.open("127.0.0.1", "cpu", "tcp") for end in (source, reader)))
            for reading in await reader.read(offered):
                assert reading.error is None and reading.seconds > 0
            await source.close()
            assert all(reading.error for reading in await reader.read(offered))
        finally:
            await asyncio.gather(source.close(), reader.close())

    asyncio.run(main(Trial(), Trial()))


def test_a_read_that_brings_other_bytes_is_an_error_however_quick_it_is():
    source, target = torch.arange(8), torch.empty(8, dtype=torch.int64)

    async def read():
        target.copy_(source.flip(0))

    assert "differ from their source" in asyncio.run(trial_process._timed(read, target, source)).error
    assert asyncio.run(trial_process._timed(read, target, source.flip(0))).error is None
