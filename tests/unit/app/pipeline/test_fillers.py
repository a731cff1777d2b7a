import asyncio
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from ray_epd.app.admission.request_budget import Capacity, Exchange, RefusedError
from ray_epd.app.pipeline.fillers import Fillers
from ray_epd.app.planning.clock import VirtualLoop
from ray_epd.app.routing.load import FleetView
from ray_epd.app.routing.route import Demand
from ray_epd.configs.schema import LimitsConfig
from ray_epd.connectors import messages as m
from ray_epd.connectors.messages.engine_limits import EngineLimits


@pytest.mark.parametrize(
    ("streams", "kv_tokens", "gap", "others", "admitted"),
    [
        (20, 10**6, 9, 0, 17),
        (20, 10**6, 9, 10, 7),
        (999, 1000, 9, 0, 8),
        (999, 10**6, 0.1, 0, 48),
        (20, 10**6, 9, 20, 1),
    ],
    ids=["places", "others count", "cache", "gap", "none starves"],
)
def test_low_priority_leaves_room_on_decode(streams, kv_tokens, gap, others, admitted):
    limits = EngineLimits(streams=streams)
    member = m.Member(id="d", role="decode", state="ready", actor="", kv_tokens=kv_tokens, limits=limits)
    (view := FleetView()).update(m.Members(workers=(member,)))
    view.workers["d"].speeds, view.workers["d"].jobs = m.Speeds(step=0.0195, stream=1e-3), others
    fillers, loop, starts = Fillers(view), VirtualLoop(), []

    async def request():
        async with fillers.admitted(SimpleNamespace(demand=Demand(100), sent=0), gap):
            starts.append(loop.now)
            await asyncio.sleep(1)

    async def flood():
        await asyncio.gather(*(request() for _ in range(60)))

    loop.run_until_complete(flood())
    loop.finish()
    assert (starts.count(0), len(starts)) == (admitted, 60)


def test_low_priority_leaves_a_tenth_of_the_proxy_s_places():
    capacity = Capacity(LimitsConfig(requests=20))
    with ExitStack() as held:
        for _ in range(18):
            held.enter_context(Exchange(capacity, object())).leave_room()
        with pytest.raises(RefusedError, match="more urgent"):
            held.enter_context(Exchange(capacity, object())).leave_room()
