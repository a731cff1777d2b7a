"""Requests while the fleet rolls from old weights to new ones, and the comparison of what pools have fetched."""

import asyncio
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest

from ray_epd.app.client.local_cluster import HOST
from ray_epd.app.proxy.observe.trace import Trace
from ray_epd.app.proxy.pipeline.byte_checks import compare_fetches
from ray_epd.app.proxy.pipeline.errors import UnservableError
from ray_epd.app.proxy.pipeline.retry import Pipeline
from ray_epd.app.proxy.routing import policy
from ray_epd.app.proxy.routing.load import FleetView
from ray_epd.app.proxy.routing.membership import Membership
from ray_epd.app.proxy.routing.route import Demand
from ray_epd.connectors import messages as m
from ray_epd.connectors.messages.engine_limits import Item
from ray_epd.connectors.pool.server import PoolServer
from ray_epd.connectors.rpc.wire import CallError, listen, until_closed


def member(name, address=None):
    role, weights = name.split("-")[:2]
    return m.Member(id=name, role=role, state="ready", weights=weights, address=address)


def view(*names):
    fleet = FleetView()
    fleet.update(m.Members(workers=tuple(map(member, names)), weights="new"))
    return fleet


def test_kv_and_embeddings_move_only_between_workers_with_the_same_weights():
    for _ in range(20):  # the view shuffles its workers
        fleet = view("encoder-old", "encoder-new", "prefill-old", "prefill-new", "decode-old", "decode-new")
        route = policy.choose(Demand(500), "always", fleet.snapshot())
        weights = route.prefill.member.weights
        assert policy.choose_receiver(Demand(500), route, fleet.snapshot()).member.weights == weights
        assert policy.choose_encoder(Item("a", 0, 9, 9), fleet.snapshot(weights=weights)).member.weights == weights
    assert policy.choose(Demand(500), "always", view("prefill-old", "decode-new").snapshot()).prefill is None


async def resume(survivors):
    """A stream breaks after one token of the old weights. Returns the workers that gave it tokens."""
    membership, gave = Membership(), []

    async def handle(message, caller):
        if isinstance(message, m.Job):
            caller.reply(m.Output([], 0, finished=bool(gave)))
            if not gave:
                await asyncio.sleep(0.01)
                workers = [member(name, await listen(HOST, handle)) for name in survivors]
                membership.update(m.Members(workers=(first, *workers), weights="new"))
                membership.update(m.Members(workers=tuple(workers), weights="new"))
                raise CallError("its engine has died")
        await until_closed()

    def deliver(output, kv, worker):
        gave.append(worker.id)
        request.sent += 1

    first = member("decode-old-0", await listen(HOST, handle))
    membership.update(m.Members(workers=(first,), weights="old"))
    request = SimpleNamespace(preamble=0, media={}, sent=0, replayed=0, demand=Demand(40))
    request.files = lambda _: ()
    request.for_decode, request.deliver = lambda _: [], deliver
    await Pipeline(membership, "never").run(request, Trace())
    return gave


def test_a_stream_resumes_only_with_the_weights_that_began_it():
    assert asyncio.run(resume(["decode-new", "prefill-old"])) == ["decode-old-0", "prefill-old"]
    with pytest.raises(UnservableError, match="The model has been replaced"):
        asyncio.run(resume(["decode-new", "prefill-new"]))


def test_one_wrong_bit_between_two_pools_fails_a_check():
    async def check():
        membership, shape = Membership(), m.Shape(dtype="uint8", dims=(4096,), nbytes=4096)
        there, here = [await listen(HOST, PoolServer(1 << 20, None).handle) for _ in range(2)]
        with ExitStack() as held:
            await held.enter_context(await membership.peers.open(there, m.Reserve("t", {"a": shape}, ""))).next()
            await membership.peers.call(there, m.Commit("t"))
            leased = await held.enter_context(await membership.peers.open(here, m.Lease(("a",), "", there))).next()
            job = m.Job(id="j", stage="decode", request=[], pool=here, pages=("a", "evicted"), pages_at=there)
            await compare_fetches(membership, [job], str)
            with Path(leased.found["a"].path).open("r+b") as pool:
                pool.seek(leased.found["a"].offset + 99)
                pool.write(b"\x01")
            for fetching in (job, m.Job(id="j", stage="decode", request=[], pool=here, borrow={"a": there})):
                with pytest.raises(UnservableError, match="differ"):
                    await compare_fetches(membership, [fetching], str)

    asyncio.run(check())
