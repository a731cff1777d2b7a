"""The pipeline on a virtual clock with scripted workers, for an image of four tiles that one encoder takes in turn."""

import asyncio
import json
import random
import time
from dataclasses import dataclass, field

import pytest

from ray_epd.app.proxy.observe.trace import Trace
from ray_epd.app.proxy.pipeline.deadline import Origin
from ray_epd.app.proxy.pipeline.quarantine import Content
from ray_epd.app.proxy.pipeline.retry import Pipeline
from ray_epd.app.proxy.routing.membership import Membership
from ray_epd.app.proxy.routing.policy import Pin
from ray_epd.app.proxy.routing.route import Demand
from ray_epd.connectors import messages as m
from ray_epd.connectors.layout.prefix_keys import CacheSpec, Group, Hashing
from ray_epd.connectors.messages.engine_limits import Item
from ray_epd.connectors.rpc.wire import CallError, listen, until_closed
from tests.simulation.world import Process, World

DENSE = CacheSpec(Hashing(16, "sha256"), (Group(0, 16, None, 16),), "ns")
HYBRID = CacheSpec(Hashing(16, "sha256"), (Group(0, 16, None, 16), Group(1, 16, 1, 16)), "ns")
KEYS = "dcba"  # in the prompt's order, which is not that of the claims


class Request:
    preamble, replayed, sent = 0, 0, 0

    def __init__(self):
        self.media = {key: Item(key, 5 + 70 * n, 75 + 70 * n, 64, "image") for n, key in enumerate(KEYS)}
        self.demand, self.early = Demand(300, dict.fromkeys(KEYS, 1), items=[*self.media.values()]), []
        self.computed_early = self.early.append

    def for_head(self, length, pixels):
        return [bytearray(json.dumps([length, [*pixels]]).encode())]

    def files(self, pixels):
        return ()

    def for_encoder(self, *_):
        return []

    for_decode = deliver = for_encoder

    def hashes(self, _):
        return ["a block"]


@dataclass
class Fleet:
    cache: CacheSpec | None = DENSE
    split: str = "auto"
    on_head: m.Message | Exception | None = None  # in place of a head's result
    claims: list = field(default_factory=list)
    pooled: set = field(default_factory=set)
    unstorable: str = ""  # the encoder finds no room for these

    async def handle(self, message, caller):
        match message:
            case m.Claim(key=key):
                self.claims.append(key)
                caller.reply(m.Claimed(self.pool))
            case m.Lease(keys=keys):
                extent = m.Extent(path="", offset=0, shape=m.Shape("uint8", (), 1))
                caller.reply(m.Extents({key: extent for key in keys if key in self.pooled}))
            case m.Announce():
                return
            case m.Job():
                self.jobs.append(message)
                await getattr(self, message.stage)(message, caller)
        await until_closed()

    async def encoder(self, job, caller):
        async with self.turn:
            await asyncio.sleep(1)
        self.publish({*job.publish.values()} - {*self.unstorable}, caller)

    async def prefill(self, job, caller):
        if isinstance(self.on_head, Exception):
            raise self.on_head
        self.publish({*job.publish}, caller)
        kv = m.HeldKV(worker=self.pool, job=job.id, tokens=job.length, tables=(), cached_tokens=self.cached)
        self.cached = job.length // 16 * 16
        caller.reply(self.on_head or kv)

    async def decode(self, _, caller):
        caller.reply(m.Output([], 0, finished=True))

    def publish(self, keys, caller):
        self.pooled |= keys
        caller.reply(m.Published(dict.fromkeys(keys, 1)))

    def serve(self, run=Pipeline.run, before=lambda _: None):
        async def main():
            self.jobs, self.cached, self.turn, self.request = [], 0, asyncio.Lock(), Request()
            self.pool, self.membership = await listen("node", self.handle), Membership()
            common = {"state": "ready", "node": "node", "cache": self.cache}
            roles = ("encoder", "decode")
            workers = [m.Member(id=r, role=r, address=await listen("node", self.handle), **common) for r in roles]
            pool = m.ConnectorInfo("pool", "node", 0, self.pool)
            self.membership.update(m.Members(workers=tuple(workers), connectors=(pool,)))
            before(self.membership)
            self.trace = Trace()
            await run(Pipeline(self.membership, self.split), self.request, self.trace)

        world = World(random.Random(0))
        world.latency, process = lambda: 0.001, Process(world, "all", "node")
        try:
            world.run_until_complete(asyncio.wait_for(process.start(main()), 60))
            assert not world.errors
        finally:
            world.end([process])
        return self

    def of(self, stage):
        return [job for job in self.jobs if job.stage == stage]


def charged(pipeline, request, trace):
    return pipeline.run(request, trace, Content("whole", "prompt", ("image",)))


def test_the_prompt_is_computed_as_far_as_its_tiles_are_ready():
    fleet = Fleet().serve()
    assert [key for job in fleet.of("encoder") for key in job.publish.values()] == [*KEYS]
    assert [(job.length, "".join(job.borrow)) for job in fleet.of("prefill")] == [(75, "d"), (145, "dc"), (215, "dcb")]
    assert fleet.request.early == [range(64), range(64, 144), range(144, 208)]
    assert all(job.is_head for job in fleet.of("prefill"))
    (real,) = fleet.of("decode")
    assert (real.tokens, len(real.borrow)) == (300 - 208, 4)


@pytest.mark.parametrize(("pooled", "counts"), [("", (1, 0)), ("db", (1, 0)), (KEYS, (0, 1))])
def test_an_image_counts_once_and_as_reused_only_if_all_its_tiles_are(pooled, counts):
    fleet = Fleet(pooled={*pooled}).serve()
    assert (fleet.trace.media_encoded, fleet.trace.media_reused) == counts
    assert bool(fleet.of("prefill")) == (pooled != KEYS)


def test_a_head_encodes_the_tiles_that_are_in_no_pool():
    fleet = Fleet(unstorable="d").serve()
    assert [json.loads(job.request[0])[1] for job in fleet.of("prefill")] == [["d"], [], []]
    assert not fleet.of("decode")[0].publish


@pytest.mark.parametrize("reply", [CallError("it failed"), m.Queued(), m.Missing(("d",)), m.Crashed(cause="")])
def test_a_head_that_is_not_computed_is_the_last_and_costs_no_attempt(reply):
    fleet = Fleet(on_head=reply).serve()
    assert len(fleet.of("prefill")) == 1 and fleet.of("decode")[0].tokens == 300
    assert (fleet.trace.attempts, fleet.trace.recomputes) == (1, 0)


def test_a_head_that_crashes_an_engine_is_charged_and_the_trial_has_no_head():
    fleet = Fleet(on_head=m.Crashed(cause="ValueError", running=True, suspect="prompt", alone=True)).serve(charged)
    assert [job.fingerprint for job in fleet.of("prefill")] == ["prompt"]
    assert [bool(job.trial) for job in fleet.of("decode")] == [True]


def test_an_image_answers_for_a_crash_by_any_of_its_tiles():
    assert {job.fingerprint for job in Fleet().serve(charged).of("encoder")} == {"image"}


def busy(**load):
    return lambda membership: membership.view.workers["decode"].add(m.Burden(**load))


def suspected(membership):
    crash_record = m.CrashRecord(worker="gone", at=time.time(), cause="ValueError", alone=False, sent=0, outputs=0)
    membership.spread(m.CrashesRecorded({"whole": (crash_record,)}))


@pytest.mark.parametrize(
    ("fleet", "how"),
    [
        pytest.param(Fleet(split="always"), {}, id="fixed roles"),
        pytest.param(Fleet(cache=None), {}, id="no prefix cache"),
        pytest.param(Fleet(cache=HYBRID), {}, id="hybrid model"),
        pytest.param(Fleet(), {"before": busy(jobs=1)}, id="a stream"),
        pytest.param(Fleet(), {"before": busy(tokens=1)}, id="another prompt"),
        pytest.param(Fleet(), {"before": suspected, "run": charged}, id="trial"),
        pytest.param(Fleet(), {"run": lambda *a: Pipeline.run_pinned(*a, Pin("decode", None, "encoder"))}, id="pinned"),
    ],
)
def test_when_there_is_no_head_start(fleet, how):
    fleet.serve(**how)
    assert [job.stage for job in fleet.jobs] == ["encoder"] * 4 + ["decode"]


def test_a_request_waits_for_no_claim_of_another_priority():
    low = Fleet().serve(lambda pipeline, request, trace: pipeline.run(request, trace, None, Origin(priority=10)))
    usual = Fleet().serve()
    assert len(low.claims) == len(usual.claims) == 4 and set(low.claims).isdisjoint(usual.claims)
    assert low.pooled == usual.pooled
