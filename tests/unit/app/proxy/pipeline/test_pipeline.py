"""The pipeline against workers whose engines fail a request when they cannot load its prefix."""

import asyncio
from types import SimpleNamespace

import pytest

from ray_epd.app.client.local_cluster import HOST
from ray_epd.app.proxy.observe.trace import Trace
from ray_epd.app.proxy.pipeline.errors import UnservableError
from ray_epd.app.proxy.pipeline.retry import Pipeline
from ray_epd.app.proxy.routing.membership import Membership
from ray_epd.app.proxy.routing.policy import Pin
from ray_epd.app.proxy.routing.route import Demand
from ray_epd.connectors import messages as m
from ray_epd.connectors.layout.prefix_keys import CacheSpec, Group, Hashing
from ray_epd.connectors.rpc.wire import CallError, listen, until_closed

SPEC = CacheSpec(Hashing(16, "sha256"), (Group(0, 16, None, 16),), "ns", pooled=True)
HASHES = ["a", "b"]


async def serve(jobs, run):
    async def handle(message, caller):
        if isinstance(message, m.Job):
            jobs.append(message)
            if message.pages:
                caller.reply(m.PrefixLoaded(job=message.id, tokens=32, error="unreadable"))
                raise CallError("the engine failed the job")
            caller.reply(m.Output([], 0, finished=True))
        await until_closed()

    membership, pool = Membership(), m.ConnectorInfo("pool", "node", 0, await listen(HOST, handle))
    workers = [
        m.Member(id=w, role="decode", state="ready", node="node", address=await listen(HOST, handle), cache=SPEC)
        for w in "xy"
    ]
    membership.update(m.Members(workers=tuple(workers), connectors=(pool,)))
    membership.view.index.update(membership.view.holders[pool.address], SPEC.keys(HASHES, 32), ())
    request = SimpleNamespace(preamble=0, media={}, sent=0, replayed=0, hashes=lambda _: HASHES)
    request.demand = Demand(40, hashes=request.hashes)
    request.files = lambda _: ()
    request.for_decode, request.deliver = lambda _: [], lambda *_: None
    await run(Pipeline(membership, "auto"), request, trace := Trace())
    return trace


def test_a_prefix_that_cannot_be_loaded_is_computed_at_the_second_attempt():
    trace = asyncio.run(serve(jobs := [], Pipeline.run))
    assert [bool(job.pages) for job in jobs] == [True, False]
    assert (trace.attempts, trace.recomputes) == (2, 1)
    trace.conclude()
    assert trace.outcome == "resumed" and {*trace.failed_on, trace.route.decode} == {"x", "y"}


def test_a_pinned_request_gets_no_second_attempt():
    with pytest.raises(UnservableError, match=r"y failed: .*the engine failed the job"):
        asyncio.run(serve(jobs := [], lambda *args: Pipeline.run_pinned(*args, Pin("y", prefix=32, pool="node"))))
    assert len(jobs) == 1


def test_a_pin_names_its_worker_that_has_gone():
    with pytest.raises(UnservableError, match=r"no longer ready: z$"):
        asyncio.run(serve([], lambda *args: Pipeline.run_pinned(*args, Pin("y", "z"))))
