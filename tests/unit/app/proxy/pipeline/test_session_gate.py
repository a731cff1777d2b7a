"""The order in which held turns go on."""

import asyncio

from ray_epd.app.planner.simulator.clock import VirtualLoop
from ray_epd.app.proxy.observe.trace import Trace
from ray_epd.app.proxy.pipeline.deadline import Deadline, Origin
from ray_epd.app.proxy.pipeline.session_gate import LONGEST_HOLD_S, SessionGate
from ray_epd.app.proxy.routing.route import Demand, Targets
from tests.unit.app.proxy.routing.test_routing import fleet
from tests.unit.app.proxy.routing.test_sessions import turn


def let_in(requests, room_after_s):
    """Each request is a name, its tokens, its origin and its TTFT target. Returns when each went on, in order."""

    async def run():
        gate, order = SessionGate(view := fleet("d0", d0={"cache_used": 1.0})), {}
        for length in range(20, 30):
            turn(view.sessions, "a" * length)

        async def ask(name, tokens, origin, ttft_s):
            trace = Trace()
            async with gate.admitted(Demand(tokens), origin, Deadline(origin, Targets(ttft_s), trace), trace):
                order[name] = trace.held_ms / 1000

        loop.call_later(room_after_s, setattr, view.workers["d0"], "cache_used", 0.0)
        await asyncio.gather(*(ask(*request) for request in requests))
        return order

    return (loop := VirtualLoop()).run_until_complete(run())


def test_tenants_take_turns_and_within_one_the_urgent_and_then_the_small_go_first():
    ours, theirs = Origin("a"), Origin("b")
    requests = [("late", 10, ours, 1), ("large", 200, ours, 9), ("small", 100, ours, 9), ("theirs", 300, theirs, 1)]
    order = let_in([*requests, ("urgent", 300, Origin("a", -1), 1)], room_after_s=2)
    assert list(order) == ["urgent", "theirs", "small", "large", "late"]


def test_no_turn_is_held_for_ever():
    assert LONGEST_HOLD_S <= let_in([("turn", 10, Origin(), 1)], room_after_s=1000)["turn"] < LONGEST_HOLD_S + 1


def test_the_sequences_of_one_request_are_one_turn():
    async def run():
        gate, trace, origin = SessionGate(view := fleet("d0")), Trace(), Origin()
        for tokens in range(300, 310):  # as the steps of a beam search
            demand = Demand(tokens, hashes=lambda _: ["1", "2", "3"])
            async with gate.admitted(demand, origin, Deadline(origin, Targets(), trace), trace) as opened:
                view.sessions.place(opened.session, "d0")
        return opened.session.turns, view.sessions.active_tokens

    assert VirtualLoop().run_until_complete(run()) == (1, {"d0": 300})
