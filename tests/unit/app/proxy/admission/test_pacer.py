"""A burst starts over many turns of the event loop."""

import asyncio
from collections import Counter
from types import SimpleNamespace

import pytest

from ray_epd.app import serve_proxy
from ray_epd.app.proxy.admission.guard import Guard
from ray_epd.app.proxy.admission.paced_streams import PacedStreams
from ray_epd.app.proxy.admission.pacer import Pacer
from ray_epd.app.proxy.admission.request_budget import Capacity, Exchange, current_exchange
from ray_epd.configs.schema import LimitsConfig


def turns_of(make_waits):
    """The turn of the loop in which each wait ends."""
    turn = 0

    def count():
        nonlocal turn
        turn += 1
        asyncio.get_running_loop().call_soon(count)

    async def note(wait):
        await wait
        return turn

    async def main():
        count()
        return await asyncio.gather(*map(note, make_waits()))

    turns = asyncio.run(main())
    return [at - min(turns) for at in turns]


def test_each_turn_starts_its_budget_in_order_of_arrival():
    pacer = Pacer(10)
    turns = turns_of(lambda: [pacer.wait(owner, 2) for owner in range(100)])
    assert turns == sorted(turns) and set(Counter(turns).values()) == {5} and max(turns) <= 20


def test_work_over_the_budget_gets_a_turn_to_itself():
    pacer = Pacer(10)
    turns = turns_of(lambda: [pacer.wait(owner, cost) for owner, cost in enumerate((1, 99, 1, 1))])
    assert turns[0] < turns[1] < turns[2] == turns[3]


def test_a_request_with_many_sequences_does_not_hold_up_the_next():
    def waits():
        capacity = Capacity(LimitsConfig())
        wide, plain = Exchange(capacity), Exchange(capacity)
        return [*(wide.sequence_turn(10) for _ in range(1000)), plain.sequence_turn(10)]

    *wide, plain = turns_of(waits)
    assert plain <= 2 and max(Counter(wide).values()) <= 32


def test_sequences_with_large_options_get_a_turn_each():
    def waits():
        exchange = Exchange(Capacity(LimitsConfig()))
        exchange.option_bytes = 1 << 20
        return [exchange.sequence_turn(10) for _ in range(20)]

    assert len(set(turns_of(waits))) == 20


def test_those_who_leave_cost_nothing_and_block_nobody():
    async def main():
        pacer = Pacer(1)
        first, *leaving, last = (asyncio.create_task(pacer.wait(n % 3, 1)) for n in range(100))
        await asyncio.sleep(0)
        for task in leaving:
            task.cancel()
        for _ in range(4):
            await asyncio.sleep(0)
        assert first.done() and last.done() and not pacer._waiting

    asyncio.run(main())


def test_1000_requests_at_once_reach_vllm_a_few_in_each_turn():
    async def nothing(*_):
        pass

    async def receive():
        return {"type": "http.request", "body": b"{}"}

    guard, scope = Guard(nothing, LimitsConfig()), {"type": "http", "method": "POST", "path": "/", "headers": []}
    assert max(Counter(turns_of(lambda: [guard(scope, receive, nothing) for _ in range(1000)])).values()) <= 4


def test_serves_own_proxy_starts_a_burst_a_few_in_each_turn_and_a_health_check_at_once():
    async def app(*_):
        pass

    for middleware in reversed(serve_proxy.middleware()):
        app = middleware.cls(app)
    scopes = [{"type": "http", "method": method, "headers": []} for method in ["POST"] * 1000 + ["GET"]]
    *burst, health = turns_of(lambda: [app(scope, None, None) for scope in scopes])
    assert max(Counter(burst).values()) <= 4 and health == 0


@pytest.mark.parametrize("sequences", [1, 4])
def test_the_loop_turns_for_every_sixteen_chunks_and_no_first_token_waits(sequences):
    async def main():
        turn, turns_of_chunks = 0, []

        async def stream(scope, receive, send):
            for _ in range(5 * sequences):
                await send({"type": "http.response.body", "more_body": True})

        async def client():
            async def send(_):
                turns_of_chunks.append(turn)

            current_exchange.set(SimpleNamespace(tasks=sequences))
            await paced({}, None, send)

        paced = PacedStreams(stream)
        streams = asyncio.gather(*(client() for _ in range(100)))
        while not streams.done():
            turn += 1
            await asyncio.sleep(0)
        return turns_of_chunks

    turns = asyncio.run(main())
    assert len(turns) == 500 * sequences and turns.count(turns[0]) >= 200 * sequences
    assert max(map(turns.count, set(turns) - {turns[0]})) <= 16
