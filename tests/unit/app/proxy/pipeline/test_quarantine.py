"""The real pipeline, quarantine and suspect tracker on a virtual clock, with engines that a request can crash."""

import asyncio
import itertools
import json
import random
import signal
import time
from contextlib import suppress
from functools import partial

import pytest

from ray_epd.actors.engine.failure_diagnosis import cause_of_death
from ray_epd.actors.fleet import crash_records
from ray_epd.actors.fleet.crash_records import CrashRecords, FleetCrashRecords, conviction
from ray_epd.actors.worker.suspect_tracker import SuspectTracker
from ray_epd.app.proxy.admission.request_budget import RefusedError
from ray_epd.app.proxy.observe.trace import Trace
from ray_epd.app.proxy.pipeline.errors import UnservableError
from ray_epd.app.proxy.pipeline.quarantine import Content
from ray_epd.app.proxy.pipeline.retry import Pipeline
from ray_epd.app.proxy.routing.membership import Membership
from ray_epd.app.proxy.routing.route import Demand
from ray_epd.connectors import messages as m
from ray_epd.connectors.messages.engine_limits import Item
from ray_epd.connectors.rpc.wire import Caller, dial, listen, until_closed
from tests.simulation.world import Process, World

STEP_S = 0.03


class Request:
    """`bad` names the part that crashes an engine: "item", "prompt", "options", or the number of a token."""

    preamble, replayed = 0, 0

    def __init__(self, name, bad=None, length=20, items=(), options=""):
        self.name, self.bad, self.length, self.sent = name, bad, length, 0
        self.media, self.demand = {key: Item(key, 0, 1, 1) for key in items}, Demand(9, dict.fromkeys(items, 1))
        self.content = Content(f"{name}+{options}", name, tuple(items), self._bare)

    def _bare(self):
        return Request(self.name, self.bad if self.bad in ("item", "prompt") else None, 1, self.media)

    def _frames(self, crashes_at, length):
        return [bytearray(json.dumps([crashes_at, length]).encode())]

    def files(self, pixels):
        return ()

    def for_encoder(self, key, name):
        return self._frames(0 if self.bad == "item" else None, 1)

    def for_prefill(self, pixels):
        return self._frames(0 if self.bad == "prompt" or (self.bad == "item" and pixels) else None, 1)

    def for_decode(self, pixels):
        late = self.bad - self.sent if isinstance(self.bad, int) else None
        early = self.bad in ("prompt", "options") or (self.bad == "item" and pixels)
        return self._frames(0 if early else late, self.length - self.sent)

    def deliver(self, *_):
        self.sent += 1


class Engine:
    """Each step takes all running jobs and two new ones, so that others wait."""

    def __init__(self, fleet, process):
        self.fleet, self.process, self.jobs = fleet, process, {}
        self.suspect_tracker = SuspectTracker(self.handle, lambda: asyncio.sleep(STEP_S))

    async def handle(self, job, caller):
        if isinstance(job, m.Job):
            await self.suspect_tracker.admit(job)
            self.jobs[job.id] = [job, caller, 0]
        try:
            await until_closed()
        finally:
            self.jobs.pop(getattr(job, "id", None), None)

    async def run(self, address):
        while True:
            entries = list(self.jobs.values())
            step = [entry for entry in entries if entry[2]] + [entry for entry in entries if not entry[2]][:2]
            await asyncio.sleep(STEP_S)
            if any(json.loads(job.request[0])[0] == outputs for job, _, outputs in step):
                self.fleet.crashes += 1
                await self.suspect_tracker.report_crash("ValueError")
                return self.process.kill()
            for entry in step:
                job, caller, entry[2] = entry[0], entry[1], entry[2] + 1
                if job.stage == "encoder":
                    caller.reply(m.Published({}))
                finished = entry[2] == json.loads(job.request[0])[1]
                held = m.HeldKV(worker=address, job=job.id, tokens=8, tables=())
                caller.reply(held if job.stage == "prefill" else m.Output([], 0, finished))
                if finished:
                    self.jobs.pop(job.id, None)


class Fleet:
    def __init__(self, seed):
        random.seed(seed)
        self.rng = random.Random(seed)
        self.world, self.crashes, self.serials = World(self.rng), 0, itertools.count()
        self.world.latency = lambda: 0.002  # the same for all, so that a link keeps its order, as TCP does
        self.processes, self.members, self.proxies = [], {}, []
        self.is_unproven = False  # whether its workers are those of a rollout

    def process(self, kind):
        self.processes.append(Process(self.world, f"{kind}-{next(self.serials)}", "node"))
        return self.processes[-1]

    async def start(self, *roles):
        self.proxies = [(self.process("proxy"), Membership()) for _ in range(2)]
        self.pipelines = [Pipeline(membership, "always") for _, membership in self.proxies]
        await self.restart_fleet()
        self.world.started += [asyncio.create_task(self.keep(role)) for role in roles]
        await asyncio.sleep(1)

    async def restart_fleet(self):
        self.head = self.process("fleet")
        address = await self.head.start(listen("node", FleetCrashRecords().handle))
        for process, membership in self.proxies:
            membership.fleet = await process.start(dial(address))
            process.start(membership._follow_crash_records(membership.fleet))

    async def keep(self, role):
        while True:
            engine = Engine(self, process := self.process(role))
            address = await process.start(listen("node", engine.suspect_tracker.handle))
            process.start(engine.run(address))
            self.members[process] = m.Member(
                id=process.name, role=role, state="ready", node="node", address=address, kv_tokens=999
            )
            self.announce()
            while not process.dead:
                await asyncio.sleep(0.1)
            del self.members[process]
            self.announce()
            await asyncio.sleep(4 + self.rng.random())

    def announce(self):
        def tell(membership):
            workers = tuple(self.members.values())
            unproven = tuple(worker.id for worker in workers if self.is_unproven)
            membership.update(m.Members(workers=workers, started=True, unproven=unproven))

        for process, membership in self.proxies:
            self.world.call_later(0.01, tell, membership, context=process.context)

    def send(self, request, after=0.0, proxy=None):
        """A task that gives the refusal, or None after a whole answer."""

        async def client():
            await asyncio.sleep(after)
            try:
                await self.pipelines[proxy].run(request, Trace(), request.content)
            except RefusedError as refusal:
                return str(refusal)
            assert request.sent == request.length
            return None

        proxy = self.rng.randrange(2) if proxy is None else proxy
        return self.proxies[proxy][0].start(client())

    def innocents(self, count, within):
        rng = self.rng
        return [self.send(Request(f"ok {n}", None, rng.randint(1, 60)), rng.random() * within) for n in range(count)]


def simulate(scenario, seeds=range(4)):
    for seed in seeds:
        fleet = Fleet(seed)
        try:
            fleet.world.run_until_complete(asyncio.wait_for(scenario(fleet), 600))
            assert not fleet.world.errors
        except BaseException as error:
            error.add_note(f"seed {seed}")
            raise
        finally:
            with suppress(Exception):
                fleet.world.end(fleet.processes)


@pytest.mark.parametrize("roles", [("decode",), ("encoder", "encoder", "prefill", "decode", "decode")], ids=len)
@pytest.mark.parametrize("bad", ["item", "prompt", "options"])
def test_a_bad_request_costs_two_engines_its_repeats_none_and_bystanders_nothing(roles, bad):
    def poison(options=""):
        return Request("poison", bad, items=["image"] * (bad == "item"), options=options)

    async def scenario(fleet):
        await fleet.start(*roles)
        others = fleet.innocents(20, within=2)
        repeats = [fleet.send(poison(), 1 + after) for after in (0, 0.5, 0.5, 0.5, 3, 20)]
        assert all("has crashed the engines" in refusal for refusal in await asyncio.gather(*repeats))
        assert not any(await asyncio.gather(*others))
        fleet.head.kill()
        fleet.proxies[1][1].crash_records = CrashRecords()  # as if that replica had restarted as well
        await fleet.restart_fleet()
        assert await fleet.send(poison(), 1, proxy=1)
        if bad == "options":
            assert not await fleet.send(Request("poison", options="sound"))
        else:
            assert await fleet.send(poison("other"))
        assert fleet.crashes == 2

    simulate(scenario)


def test_a_request_that_crashes_an_engine_in_the_middle_of_its_answer_is_found_among_streams():
    async def scenario(fleet):
        await fleet.start("decode", "decode")
        others = [fleet.send(Request(f"ok {n}", length=80)) for n in range(5)]
        assert await fleet.send(Request("poison", fleet.rng.randint(1, 15)), 0.5)
        assert not any(await asyncio.gather(*others)) and fleet.crashes == 2

    simulate(scenario)


def test_no_bystander_is_refused_among_several_bad_requests():
    async def scenario(fleet):
        await fleet.start("prefill", *["decode"] * fleet.rng.randint(1, 2))
        others = fleet.innocents(20, within=8)
        kinds = [fleet.rng.choice(["prompt", "options"]) for _ in range(3)]
        bad = [fleet.send(Request(f"poison {n}", kind), fleet.rng.random() * 8) for n, kind in enumerate(kinds)]
        assert all(await asyncio.gather(*bad)) and not any(await asyncio.gather(*others))
        assert fleet.crashes <= 2 * len(bad)

    simulate(scenario, range(8))


def test_one_crash_or_a_kill_convicts_nobody():
    async def scenario(fleet):
        await fleet.start("decode")
        answer = fleet.send(request := Request("unlucky", "prompt"))
        while not fleet.crashes:
            await asyncio.sleep(0.01)
        request.bad = None
        while not any(member.id != "decode-3" for member in fleet.members.values()):
            await asyncio.sleep(0.01)
        await asyncio.sleep(2 * STEP_S)
        next(iter(fleet.members)).kill()  # during its trial
        assert not await answer
        await asyncio.sleep(1)
        assert not any(membership.crash_records.copy().crash_records for _, membership in fleet.proxies)

    simulate(scenario, [0])


def verdicts(*jobs):
    """What a suspect tracker says of jobs that have given so many outputs when their engine crashes."""
    said, outputs = {}, {job.id: count for job, count in jobs}

    async def engine(job, caller):
        await suspect_tracker.admit(job)
        for _ in range(outputs[job.id]):
            caller.reply(m.Output([], 0, False))
        await asyncio.sleep(0.001)

    async def crash():
        callers = {name: Caller(None, partial(said.__setitem__, name)) for name in outputs}
        await asyncio.gather(
            *(suspect_tracker.handle(job, callers[job.id]) for job, _ in jobs),
            suspect_tracker.report_crash("ValueError"),
        )

    suspect_tracker = SuspectTracker(engine, None)
    asyncio.run(crash())
    return {name: crashed.alone for name, crashed in said.items() if crashed.suspect is not None}


def job(name, **fields):
    return m.Job(id=name, stage="decode", request=[], fingerprint=name, **fields)


def test_a_crash_does_not_put_a_whole_queue_on_trial():
    assert verdicts(*((job(str(n)), 0) for n in range(300))) == {str(n): False for n in range(32)}


def test_a_trial_proves_nothing_while_a_replayed_stream_passes_the_place_where_it_broke_off():
    tried, replayed = (job("tried"), 0), job("replayed", replayed=6)
    assert verdicts(tried, (replayed, 6)) == {"tried": False, "replayed": False}
    assert verdicts(tried, (replayed, 20)) == verdicts(tried, (job("stream"), 6)) == {"tried": True}


def crash_record(worker, alone=True, place=0, age=0.0):
    return m.CrashRecord(
        worker=worker, at=time.time() - age, cause="ValueError", alone=alone, sent=place, outputs=place
    )


@pytest.mark.parametrize(
    ("record", "guilty"),
    [
        ([crash_record("a")], False),
        ([crash_record("a", alone=False), crash_record("b")], True),
        ([crash_record("a"), crash_record("b", alone=False)], False),
        ([crash_record("a", place=40), crash_record("b", place=41)], True),
        ([crash_record("a"), crash_record("b", place=40)], False),
        ([crash_record("a"), crash_record("b", place=40), crash_record("c", place=90)], True),
    ],
)
def test_what_convicts(record, guilty):
    assert bool(conviction(record)) == guilty


def test_charges_are_bounded_and_expire_and_only_a_suspect_can_be_acquitted(monkeypatch):
    monkeypatch.setattr(crash_records, "CONTENTS_KEPT", 5)
    known, old = CrashRecords(), crash_records.EXPIRY_S + 1
    known.update(
        m.CrashesRecorded(
            {
                "guilty": (crash_record("a"), crash_record("b")),
                "old": (crash_record("a", age=old), crash_record("b", age=old)),
            }
        )
    )
    assert not known.of("old")
    known.update(m.CrashesRecorded({str(n): (crash_record("a"), crash_record("a")) for n in range(20)}))
    known.update(m.CrashesRecorded(acquitted=("guilty", "19")))
    assert {key: len(record) for key, record in known.copy().crash_records.items()} == {
        "guilty": 2,
        "16": 1,
        "17": 1,
        "18": 1,
    }


RAISED = "an earlier KeyError: 1\nEngineCore encountered a fatal error.\n  raise error\nValueError: a secret\n"


@pytest.mark.parametrize(
    ("codes", "lost_rank", "log", "cause"),
    [
        ([None], False, RAISED, "ValueError"),
        ([None], False, "", "an exception"),
        ([1], False, "", "exit code 1"),
        ([-signal.SIGSEGV], False, "", "SIGSEGV"),
        ([None], True, "Worker proc 1 died unexpectedly (exit code: -11), " + RAISED, "SIGSEGV"),
        ([-signal.SIGKILL], False, "", None),
        ([0], False, "", None),
        ([None, -signal.SIGKILL], False, RAISED, None),
        ([None], True, RAISED, None),
        ([None], True, "Worker proc 1 died unexpectedly (exit code: -9), " + RAISED, None),
        ([1], False, "RayWorkerProc rank=[1] died unexpectedly, " + RAISED, None),
    ],
)
def test_an_engine_that_was_killed_has_no_cause_of_death(codes, lost_rank, log, cause):
    assert cause_of_death(codes, lost_rank, log) == cause


def test_crashes_of_a_version_that_is_being_rolled_out_are_not_held_against_a_request():
    async def scenario(fleet):
        fleet.is_unproven = True
        await fleet.start("decode", "decode")
        with pytest.raises(UnservableError):
            await fleet.send(Request("text", "prompt"))
        assert not any(membership.crash_records.copy().crash_records for _, membership in fleet.proxies)

    simulate(scenario)
