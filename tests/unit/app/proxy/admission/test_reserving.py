import asyncio
from contextlib import ExitStack

import pytest

from ray_epd.app.proxy.admission.request_budget import Capacity, Exchange, RefusedError
from ray_epd.configs.schema import LimitsConfig


def status(action, *args, **options):
    with pytest.raises(RefusedError) as refusal:
        action(*args, **options)
    return refusal.value.status


def test_requests_share_the_room_for_processing_since_they_take_turns():
    async def main():
        capacity = Capacity(LimitsConfig(memory=100))
        with Exchange(capacity) as first, Exchange(capacity) as second:
            first.reserve(10, for_processing=70)
            second.reserve(10, for_processing=60)
            assert status(second.reserve, 11) == 429
            assert status(second.reserve, 0, for_processing=31) == 413
        assert (capacity.memory, capacity.processing) == (0, {})

    asyncio.run(main())


def test_a_decoder_keeps_its_memory_until_it_ends_although_its_client_has_left():
    async def main():
        capacity = Capacity(LimitsConfig(memory=100))
        with ExitStack() as decoder:
            with Exchange(capacity) as gone:
                gone.reserve(10, for_processing=80)
                decoder.enter_context(gone.borrow(90))  # decoding and processing never overlap
            with Exchange(capacity) as other:
                assert status(other.reserve, 11) == 429
        assert capacity.memory == 0

    asyncio.run(main())


def test_a_request_that_has_been_processed_gives_that_room_back():
    async def main():
        capacity = Capacity(LimitsConfig(memory=100))
        with Exchange(capacity) as streaming, Exchange(capacity) as other:
            streaming.reserve(10, for_processing=70)
            assert status(other.reserve, 90) == 429
            streaming.processed()
            other.reserve(90)

    asyncio.run(main())
