import asyncio
from contextlib import ExitStack, suppress

import pytest

from ray_epd.app.proxy.admission.request_budget import Capacity, Exchange, RefusedError
from ray_epd.configs.schema import LimitsConfig


@pytest.mark.parametrize(("keys", "expected"), [(1, [8, 0]), (2, [8, 2])])
def test_one_key_cannot_take_every_place_from_another(keys, expected):
    async def main():
        capacity = Capacity(LimitsConfig(requests=8), keys)
        with ExitStack() as running:
            for tenant in ["flood"] * 20 + ["other"] * 20:
                with suppress(RefusedError):
                    running.enter_context(Exchange(capacity, tenant=tenant))
            assert [capacity.of_tenant["flood"], capacity.of_tenant["other"]] == expected
        assert capacity.requests == capacity.of_tenant.total() == 0

    asyncio.run(main())
