import asyncio
import random
from collections import Counter
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from ray_epd.app.planner.simulator.clock import VirtualLoop
from ray_epd.app.proxy.admission.request_budget import Capacity, Exchange, RefusedError
from ray_epd.app.proxy.observe.trace import Trace
from ray_epd.app.proxy.pipeline import low_priority_gate
from ray_epd.app.proxy.pipeline.deadline import Origin
from ray_epd.app.proxy.pipeline.retry import Pipeline
from ray_epd.app.proxy.routing.load import FleetView
from ray_epd.app.proxy.routing.membership import Membership
from ray_epd.app.proxy.routing.route import Demand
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
    member = m.Member(id="d", role="decode", state="ready", kv_tokens=kv_tokens, limits=limits)
    (view := FleetView()).update(m.Members(workers=(member,)))
    view.workers["d"].speeds, view.workers["d"].jobs = m.Speeds(step=0.0195, stream=1e-3), others
    line, loop, starts = low_priority_gate.LowPriorityGate(view), VirtualLoop(), []

    async def request():
        async with line.admitted(SimpleNamespace(demand=Demand(100), sent=0), gap, Origin(priority=1)):
            starts.append(loop.now)
            await asyncio.sleep(1)

    async def flood():
        await asyncio.gather(*(request() for _ in range(60)))

    loop.run_until_complete(flood())
    loop.finish()
    assert (starts.count(0), len(starts)) == (admitted, 60)


@pytest.fixture
def seldom_rechecks(monkeypatch):
    """Only requests that end make room here, and long virtual times would be spent on polling."""
    monkeypatch.setattr(low_priority_gate, "_RECHECK_S", 10)


class Proxy:
    """The real pipeline up to a request's attempts, which only take time. Decode has room for so many `places`."""

    def __init__(self, places, step=0.01, seed=0, kv_tokens=10**7):
        limits, membership = EngineLimits(streams=int(places / 0.85) + 1), Membership()
        member = m.Member(id="d", role="decode", state="ready", kv_tokens=kv_tokens, limits=limits)
        membership.view.update(m.Members(workers=(member,)))
        membership.view.workers["d"].speeds = m.Speeds(step=step, stream=0)
        self.pipeline, self.loop, self.rng = Pipeline(membership, "auto"), VirtualLoop(), random.Random(seed)
        self.pipeline._attempts = self.attempts
        self.started, self.running, self.tasks = [], Counter(), []

    async def attempts(self, request, trace, content, origin, metered):
        self.started.append(origin)
        self.running[origin] += 1
        try:
            await asyncio.sleep(request.seconds)
        finally:
            self.running[origin] -= 1

    async def ask(self, origin, seconds, tokens=100):
        request = SimpleNamespace(demand=Demand(tokens), sent=0, seconds=seconds)
        await self.pipeline.run(request, Trace(), None, origin)

    def send(self, origin, seconds):
        self.tasks.append(self.loop.create_task(self.ask(origin, seconds)))

    def flood(self, origin, seconds, tokens=100, clients=30):
        async def client():
            while True:
                await self.ask(origin, seconds * self.rng.uniform(0.5, 1.5), tokens)

        self.tasks += [self.loop.create_task(client()) for _ in range(clients)]

    def run(self, seconds):
        """Returns how many requests of each origin were running, on average."""
        mean = Counter()
        for _ in range(500):
            self.loop.run_until_complete(asyncio.sleep(seconds / 500))
            mean.update({origin: count / 500 for origin, count in self.running.items()})
        return mean

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.loop.finish()


A, B = Origin("a", 10), Origin("b", 10)
SPEEDS = pytest.mark.parametrize(("seed", "step"), [(0, 0.005), (1, 0.1)], ids=["gpu", "cpu"])


def test_a_low_priority_request_passes_those_of_a_lower_one_and_another_tenant_s_backlog():
    with Proxy(places=1) as proxy:
        for origin in [*[A] * 20, B, Origin("a", 2), Origin("b", 1)]:
            proxy.send(origin, 1)
        proxy.run(30)
        assert proxy.started == [A, Origin("b", 1), Origin("a", 2), B, *[A] * 19]


@SPEEDS
@pytest.mark.usefixtures("seldom_rechecks")
@pytest.mark.parametrize("places", [1, 8])
def test_tenants_share_decode_equally_however_long_their_answers(seed, step, places):
    with Proxy(places, step, seed) as proxy:
        long, short = 400 * step, 10 * step
        proxy.flood(A, long)
        proxy.flood(Origin("c", 11), short)
        proxy.run(2 * long)
        proxy.flood(B, short)
        proxy.run(1.5 * long)
        for _ in range(2):
            mean = proxy.run(long * (16 if places == 1 else 1))
            assert mean[A] == pytest.approx(mean[B], rel=0.25) and mean[A] + mean[B] >= 0.85 * places


def test_a_long_prompt_counts_as_the_streams_whose_kv_it_takes():
    with Proxy(places=34, kv_tokens=41_000) as proxy:
        proxy.flood(A, 1, tokens=8000)
        proxy.flood(B, 1, tokens=1000)
        proxy.run(2)
        mean = proxy.run(10)
        assert 8 * mean[A] == pytest.approx(mean[B], rel=0.4)


@pytest.mark.usefixtures("seldom_rechecks")
def test_a_prompt_that_needs_nearly_all_of_decode_does_not_keep_it_empty():
    with Proxy(places=34, kv_tokens=41_000) as proxy:
        proxy.flood(A, 5, tokens=200, clients=60)
        proxy.run(1)
        proxy.flood(B, 5, tokens=35_000, clients=1)
        proxy.run(300)
        assert proxy.started.count(A) > 650 and proxy.started.count(B) > 14  # alone they would start 2,040 and 60


@SPEEDS
@pytest.mark.usefixtures("seldom_rechecks")
@pytest.mark.parametrize("steps", [20, 1000])
def test_a_lower_priority_gets_a_small_share_of_decode(seed, step, steps):
    with Proxy(8, step, seed) as proxy:
        proxy.flood(Origin("b", 1), 200 * step)
        proxy.flood(A, steps * step)
        assert 0.02 < proxy.run(12_000 * step)[A] / 8 < 0.06


def test_room_that_others_have_left_is_noticed():
    with Proxy(places=4) as proxy:
        (worker,) = proxy.pipeline._membership.view.workers.values()
        worker.jobs = 4
        proxy.flood(A, 100)
        assert proxy.run(1)[A] == pytest.approx(1)
        worker.jobs = 0
        assert proxy.run(1)[A] > 3.9


def test_requests_that_leave_give_up_their_turn_and_their_place():
    with Proxy(places=1) as proxy:
        for origin in (A, A, A, B):
            proxy.send(origin, 100)
        proxy.run(1)
        for index in (0, 3, 1):  # the running one, and two that are about to get its place
            proxy.tasks[index].cancel()
        proxy.run(1)
        assert proxy.started == [A, A] and +proxy.running == {A: 1}


def test_one_tenant_s_low_priority_flood_does_not_get_another_s_refused():
    capacity = Capacity(LimitsConfig(requests=40), api_keys=2)
    with ExitStack() as held:
        for tenant in [*"a" * 36, *"b" * 2]:
            held.enter_context(Exchange(capacity, object(), tenant)).leave_room()
        with pytest.raises(RefusedError, match="more urgent"), Exchange(capacity, object(), "b") as last_twentieth:
            last_twentieth.leave_room()


def test_low_priority_leaves_a_tenth_of_the_proxy_s_places():
    capacity = Capacity(LimitsConfig(requests=20))
    with ExitStack() as held:
        for _ in range(18):
            held.enter_context(Exchange(capacity, object())).leave_room()
        with pytest.raises(RefusedError, match="more urgent"):
            held.enter_context(Exchange(capacity, object())).leave_room()
