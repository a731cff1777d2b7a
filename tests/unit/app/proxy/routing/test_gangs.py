"""Routing to the ranks of a gang, and what a request makes of a gang's failure."""

import asyncio
from dataclasses import replace

import pytest
from msgspec import structs

from ray_epd.app.proxy.pipeline.errors import WorkerError
from ray_epd.app.proxy.pipeline.failures import Failures
from ray_epd.app.proxy.routing.cost import gang_gap
from ray_epd.app.proxy.routing.load import FleetView
from ray_epd.app.proxy.routing.membership import Membership
from ray_epd.app.proxy.routing.policy import choose
from ray_epd.app.proxy.routing.route import Demand, Targets
from ray_epd.connectors.messages import Burden, Member, Members, Speeds
from ray_epd.connectors.rpc.wire import CallError, LinkError
from tests.unit.app.proxy.routing.test_routing import DENSE, LONG, address

TARGETS = Targets(first_token=10.0, token_gap=0.1)
PROMPT = replace(LONG, targets=TARGETS)


def member(name):
    """`p0` is a prefill worker by itself. `a1` is rank 1 of the decode gang `a`."""
    role, gang = ("prefill", "") if name[0] == "p" else ("decode", f"{name[0]}0")
    return Member(id=name, role=role, state="ready", address=address(name), cache=DENSE, rank=int(name[1]), gang=gang)


def fleet(names, **loads):
    view = FleetView()
    view.update(Members(workers=tuple(map(member, names.split()))))
    for name, load in loads.items():
        view.workers[name].add(Burden(**load))
    return view


def route(demand, view, split="auto"):
    found = choose(demand, split, view.snapshot())
    return found.prefill and found.prefill.member.id, found.decode.member.id


def test_a_rank_with_few_long_streams_counts_as_fuller_than_one_with_more_short_ones():
    view = fleet("p0 a0 a1", a0={"jobs": 4, "context": 400_000}, a1={"jobs": 6, "context": 6000})
    assert route(PROMPT, view, "always") == ("p0", "a1")


def test_an_idle_rank_takes_no_long_prompt_while_its_gang_decodes():
    assert route(PROMPT, fleet("p0 a0 a1", a0={"jobs": 1})) == ("p0", "a1")
    assert route(PROMPT, fleet("p0 a0 a1"))[0] is None


def test_but_it_does_while_another_rank_has_a_longer_one_and_prefill_is_slower():
    loads = {"a0": {"jobs": 2, "tokens": 9000}, "p0": {"tokens": 2000}}
    assert route(PROMPT, fleet("p0 a0 a1", **loads)) == (None, "a1")
    assert route(PROMPT, fleet("p0 a0 a1", **loads | {"a0": {"jobs": 2, "tokens": 500}})) == ("p0", "a1")


def test_a_gang_whose_busiest_rank_misses_the_itl_target_gets_no_stream_on_its_idle_rank():
    view = fleet("p0 a0 a1 b0 b1", a0={"jobs": 500}, b0={"jobs": 9}, b1={"jobs": 8})
    assert route(PROMPT, view, "always") == ("p0", "b1")


def test_a_conversation_stays_on_its_rank_until_that_costs_more_than_its_prompt():
    def rank(**load):
        view = fleet("a0 a1", a0=load)
        view.index.update(view.holders[address("a0")], [f"n/0/{n}" for n in range(1, 10)], ())
        return route(PROMPT, view)[1]

    assert (rank(jobs=20), rank(tokens=20_000)) == ("a0", "a1")


def test_an_idle_rank_gets_its_conversation_back_however_much_it_has_worked_before():
    view = fleet("p0 a0 a1")
    view.index.update(view.holders[address("a0")], [f"n/0/{n}" for n in range(1, 10)], ())
    view.workers["a0"].recent = 1e9
    assert route(PROMPT, view, "always") == ("p0", "a0")


@pytest.mark.parametrize(("asked", "chosen"), [(0, "a0"), (None, "a1"), (5, "a1")])
def test_a_client_gets_the_rank_that_it_asks_for_if_that_is_ready(asked, chosen):
    assert route(Demand(8, rank=asked), fleet("a0 a1", a0={"jobs": 3}))[1] == chosen


def test_prompts_on_a_gang_keep_the_itl_target_unless_it_only_prefills():
    view = fleet("p0 a0 a1")
    lone, first, second = (view.workers[name] for name in ("p0", "a0", "a1"))
    assert (gang_gap(lone, TARGETS), gang_gap(second, TARGETS)) == (0, 0.1)
    second.member = structs.replace(second.member, role="prefill")
    assert gang_gap(second, TARGETS) == 25 * Speeds().step
    with view.booked(first, jobs=1):
        view.update(Members(workers=(first.member, second.member)))
        assert gang_gap(second, TARGETS) == 0.1
    assert second.streams_beside == 0


def test_all_ranks_have_the_speeds_of_rank_0():
    view = fleet("a0 a1")
    view._learn(view.workers["a0"], Speeds(step=0.01))
    view._learn(view.workers["a1"], Speeds(step=0.09))
    assert {rank.speeds.step for rank in view.workers.values()} == {0.01}


def test_a_lost_rank_takes_its_gang_out_of_a_requests_routes_and_counts_once():
    async def check():
        membership = Membership()
        membership.members = Members(workers=tuple(map(member, ["a0", "a1", "b0", "b1"])))
        failures = Failures(membership)

        def counts(name, cause):
            return failures.add(WorkerError(member(name), cause), (), progressed=False)

        assert counts("b0", CallError("a job failed")) and failures.workers == {"b0"}
        assert counts("a1", LinkError("gone")) and failures.workers == {"a0", "a1", "b0"}
        assert not counts("a0", LinkError("gone"))
        assert counts("a0", LinkError("reset")) and counts("a1", LinkError("reset"))  # so the gang is alive

    asyncio.run(check())
