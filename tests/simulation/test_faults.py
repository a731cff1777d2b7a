"""The real pipeline, wire, jobs, KV reader, planner and pools under seeded faults. Engines and fleet are doubles."""

import asyncio
import itertools
import logging
import random
from collections import Counter
from contextlib import suppress

import pytest
from msgspec.structs import astuple

from ray_epd.actors.worker import jobs
from ray_epd.app.observe.trace import Trace
from ray_epd.app.pipeline.dispatch import Dispatcher
from ray_epd.app.pipeline.errors import UnservableError
from ray_epd.app.pipeline.failures import MAX_STRIKES
from ray_epd.app.pipeline.retry import Pipeline
from ray_epd.app.routing.membership import Membership
from ray_epd.connectors import messages as m
from ray_epd.connectors.pool.server import PoolServer
from ray_epd.connectors.ranks import kv_reader
from ray_epd.connectors.rpc import wire
from tests.simulation import doubles
from tests.simulation.world import Process, World

SLOTS = [("encoder", "a"), ("encoder", "b"), ("prefill", "a"), ("prefill", "b"), ("decode", "a"), ("decode", "b")]


class Schedule:
    def __init__(self, seed):
        random.seed(seed)
        self.rng = rng = random.Random(seed)
        self.world = world = World(rng)
        world.memories, world.poisoned, world.failure_rate = {}, 0, rng.choice([0, 0, 0.2])
        self.hold_limit = rng.choice([600, 600, 0.08])  # the short one expires in the middle of copies
        self.pool_bytes = rng.choice([600, 4096])
        self.serials, self.processes, self.pools, self.servers = itertools.count(), [], [], []
        self.members, self.alive, self.proxies, self.seen = {}, {}, [], Counter()

    def process(self, kind, node):
        self.processes.append(Process(self.world, f"{kind}-{next(self.serials)}", node))
        return self.processes[-1]

    async def start_worker(self, process, role):
        handler = jobs.Jobs()
        handler.engine = doubles.Engine(self.world, process, role, self.rng.choice([1, 2]))
        await handler.engine.start(address := await wire.listen(process.node, handler.handle))
        return handler, m.Member(
            id=process.name, role=role, state="ready", actor="", node=process.node, address=address, kv_tokens=80
        )

    async def start_pool(self, process):
        transport = doubles.Transport(self.world, None, process.name) if self.rng.random() < 0.7 else None
        self.pools.append(server := PoolServer(self.pool_bytes, transport))
        if transport:
            transport.memory, transport.base, transport.process = server._memory, server._base, process
        return server, m.ConnectorInfo(process.name, process.node, 0, await wire.listen(process.node, server.handle))

    async def keep(self, role, node):
        """The fleet: it replaces what has died or stays frozen, and the proxies hear of it late."""
        while True:
            process = self.process(role, node)
            starting = process.start(self.start_pool(process) if role == "pool" else self.start_worker(process, role))
            self.alive[process], self.members[process] = await starting
            self.announce()
            while not process.dead and process.frozen_until < self.world.now + 12:
                await asyncio.sleep(1)
            await asyncio.sleep(0 if process.dead else 10)
            process.kill()
            del self.alive[process], self.members[process]
            self.announce()
            await asyncio.sleep(self.rng.random() * 8)

    def announce(self):
        def tell(membership):
            members = list(self.members.values())
            workers, connectors = (
                tuple(x for x in members if isinstance(x, kind)) for kind in (m.Member, m.ConnectorInfo)
            )
            membership.update(m.Members(workers=workers, connectors=connectors, started=True))

        for process, membership, _ in self.proxies:
            self.world.call_later(self.world.latency(), tell, membership, context=process.context)

    async def client(self, pipeline, request):
        await asyncio.sleep(self.rng.random() * 1.5)
        trace = Trace()
        try:
            async with asyncio.timeout(self.rng.random() if self.rng.random() < 0.2 else None):
                await pipeline.run(request, trace)
        except TimeoutError:
            outcome = "cancelled"
        except UnservableError:
            outcome = "given up"
        else:
            outcome = "answered"
        self.seen.update({outcome: 1, "transferred": trace.kv_bytes > 0, "recomputed": trace.recomputes > 0})
        self.seen.update({"retried": trace.attempts > 1, "reused": trace.media_reused > 0})
        return outcome

    def fault(self, kind):
        victim = self.rng.choice([*self.alive, *(process for process, *_ in self.proxies)])
        if kind == "kill":
            victim.kill()
        elif kind == "freeze":
            self.world.freeze(victim, self.rng.choice([0.3, 3, 11, 30]))
        elif kind == "power cut":
            for process in [process for process in self.alive if process.node == victim.node]:
                process.kill(silently=True)
        elif remote := [end for end in victim.ends if end.peer.process.node != victim.node]:
            self.rng.choice(remote).abort()

    async def run(self):
        rng = self.rng
        for _ in range(2):
            membership = Membership()
            self.proxies.append(
                (self.process("proxy", "head"), membership, Pipeline(Dispatcher(membership, 2), "always"))
            )
        slots = [("pool", "a"), ("pool", "b"), SLOTS[-1], *(slot for slot in SLOTS[:-1] if rng.random() < 0.75)]
        self.world.started += [asyncio.create_task(self.keep(*slot)) for slot in slots]
        while len(self.alive) < len(slots):
            await asyncio.sleep(0.1)

        poisoned = rng.random() < 0.05
        faults = (
            []
            if poisoned
            else [rng.choice(["kill", "kill", "freeze", "reset", "power cut"]) for _ in range(rng.randrange(5))]
        )
        for kind in faults:
            self.world.call_later(rng.random() * 2.5, self.fault, kind)
        clients = []
        for index in range(6):
            process, _, pipeline = rng.choice(self.proxies[: 1 if poisoned else 2])
            prompt, media = list(rng.randbytes(rng.randint(2, 12))), tuple(rng.sample("wxyz", rng.randrange(3)))
            request = doubles.Request(prompt, media, rng.randint(1, 6), poison=poisoned and index == 0)
            clients.append((process, request, process.start(self.client(pipeline, request))))

        while not all(task.done() or process.dead for process, _, task in clients):
            assert self.world.now < 200, "a request hangs"
            await asyncio.sleep(0.5)
        for process, request, task in clients:
            expected = doubles.answer(request.prompt, request.media, request.length)
            assert request.tokens == expected[: len(request.tokens)], "a wrong token"
            if not process.dead and task.result() == "answered":
                assert request.tokens == expected
            elif not process.dead and task.result() == "given up":
                assert request.poison or len(faults) >= MAX_STRIKES, "a request was lost"
        assert self.world.poisoned <= MAX_STRIKES * 2  # its two items may go to two encoders at once

        deadline = self.world.now + 75  # a freeze, then the rest of a reservation whose writer died
        while held := await self.holdings():
            assert self.world.now < deadline, f"leaked: {held}"
            await asyncio.sleep(1)
        for task in self.world.started:
            if task.done():
                task.result()
        assert not self.world.errors

    async def holdings(self):
        held = {}
        for process, server in list(self.alive.items()):
            if isinstance(server, PoolServer):
                held[process.name] = server._pool.leases + sum(lock.locked() for lock in server._claims.values())
            else:
                held[process.name] = any(astuple(server.engine.status())[:3]) or len(server._open)
        for process, membership, _ in self.proxies:
            held[process.name] = not process.dead and sum(w.jobs or w.tokens for w in membership.view.workers.values())
        return {name: count for name, count in held.items() if count}


class Crashes(logging.Handler):
    def emit(self, record):
        if record.exc_info:
            self.found.append(record.exc_info[1])


def simulate(seeds, monkeypatch):
    seen, crashes = Counter(), Crashes()
    monkeypatch.setattr(logging.getLogger("ray_epd"), "handlers", [crashes])
    monkeypatch.setattr(logging.getLogger("ray_epd"), "propagate", False)
    for seed in seeds:
        schedule, crashes.found = Schedule(seed), []
        monkeypatch.setattr(jobs, "HOLD_LIMIT_S", schedule.hold_limit)
        try:
            schedule.world.run_until_complete(schedule.run())
            assert not crashes.found
        except BaseException as error:
            error.add_note(f"seed {seed}")
            raise
        finally:
            with suppress(Exception):
                schedule.world.end(schedule.processes)
        seen += schedule.seen
    return seen


@pytest.mark.parametrize(
    "seeds",
    [range(300), pytest.param(range(300, 10_000), marks=[pytest.mark.full, pytest.mark.timeout(3600)])],
    ids=str,
)
def test_no_wrong_token_leak_or_hang(seeds, monkeypatch):
    seen = simulate(seeds, monkeypatch)
    assert seen.keys() == {"answered", "cancelled", "given up", "transferred", "recomputed", "retried", "reused"}
    assert seen["transferred"] > len(seeds)


@pytest.mark.parametrize("safeguard", ["confirmation", "settling", "rereading"])
def test_the_simulation_notices_a_missing_safeguard(safeguard, monkeypatch):
    handle = jobs.Jobs.handle

    async def always_confirm(self, message, caller):
        return m.Confirmed() if isinstance(message, m.Confirm) else await handle(self, message, caller)

    if safeguard == "confirmation":
        monkeypatch.setattr(jobs.Jobs, "handle", always_confirm)
    elif safeguard == "rereading":
        monkeypatch.setattr(kv_reader, "_still_stands", lambda *_: True)
    else:
        monkeypatch.setattr(jobs.Ranks, "settled", lambda *_: asyncio.sleep(0))
    with pytest.raises(AssertionError, match="a wrong token"):
        simulate(range(300), monkeypatch)
