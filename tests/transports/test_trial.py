"""The timed read by which `auto` chooses, with real Mooncake over TCP and real gloo."""

import asyncio

import pytest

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
