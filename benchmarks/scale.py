"""CPU time of our own part of the proxy, and of the fleet, for each split request: with 8 workers, and with 80.

The workers are doubles in another process. vLLM's API layer, whose cost does not depend on them, is left out.
"""

import asyncio
import multiprocessing
import time
from contextlib import asynccontextmanager
from uuid import uuid4

from benchmarks.figures import spread
from ray_epd.actors.control.supervisor.liveness import until_dead
from ray_epd.actors.fleet.registry import Registry
from ray_epd.actors.worker.jobs import Jobs
from ray_epd.app.proxy.observe.trace import Trace
from ray_epd.app.proxy.observe.trace_store import Traces
from ray_epd.app.proxy.pipeline.retry import Pipeline
from ray_epd.app.proxy.routing.membership import Membership
from ray_epd.app.proxy.routing.route import Demand
from ray_epd.connectors import messages as m
from ray_epd.connectors.layout.prefix_keys import CacheSpec, Group, Hashing
from ray_epd.connectors.rpc.wire import Inbox, listen, until_closed

HOST, RATE, SECONDS, ROUNDS, PROMPT, ANSWER = "127.0.0.1", 100, 2, 5, 1024, 48
CACHE = CacheSpec(Hashing(16, ""), (Group(0, 16, None, 1 << 20),), "n", True)


class _Engine:
    cache_used = float

    @asynccontextmanager
    async def run(self, job, *_):
        steps = Inbox()
        if job.stage == "prefill":
            steps.put(
                m.HeldKV(
                    worker=self.address,
                    job=job.id,
                    tokens=PROMPT - 1,
                    cached_tokens=0,
                    cacheable_tokens=0,
                    tables=(tuple(range(PROMPT // 16)),),
                )
            )
        for n in range(ANSWER if job.stage == "decode" else 0):
            steps.put(m.Output([bytearray(64)], 0, n == ANSWER - 1))
        yield steps

    def status(self):
        return m.WorkerStatus(running=0, waiting=0, kv_blocks_held=0)


class _Request:
    preamble, sent, replayed = 0, 0, 0

    def __init__(self):
        self.media, hashes = {}, [uuid4().hex[:16]] * (PROMPT // 16)
        self.demand = Demand(PROMPT, hashes=lambda _: hashes)

    def for_prefill(self, _):
        return [bytearray(4 * PROMPT)]

    for_decode = for_prefill

    def deliver(self, *_):
        self.sent += 1


def _workers(count, pipe):
    async def start(n):
        jobs = Jobs()
        jobs.engine = _Engine()
        address = jobs.engine.address = await listen(HOST, jobs.handle)
        role = ("prefill", "decode")[n % 2]
        return m.Member(
            id=str(n),
            role=role,
            state="ready",
            node=str(n // 8),
            address=address,
            kv_tokens=1 << 24,
            cache=CACHE,
        )

    async def main():
        pipe.send([await start(n) for n in range(count)])
        await until_closed()

    asyncio.run(main())


async def _costs(workers):
    registry, membership = Registry(), Membership()
    registry.members, fleet = m.Members(workers=tuple(workers)), await listen(HOST, registry.handle)
    tasks = [asyncio.create_task(until_dead(worker.address)) for worker in workers]
    tasks.append(asyncio.create_task(membership.follow(lambda: asyncio.sleep(0, fleet))))
    await membership.changed()
    pipeline, traces = Pipeline(membership, "auto"), Traces(membership)

    async def request(at):
        await asyncio.sleep(at)
        await pipeline.run(_Request(), trace := Trace())
        assert trace.route.prefill and trace.attempts == 1
        traces.add(uuid4().hex, trace, 0)
        traces.share(trace)

    async def cost():
        began = time.process_time()
        await asyncio.gather(*(request(n / RATE) for n in range(RATE * SECONDS)))
        return 1000 * (time.process_time() - began) / (RATE * SECONDS)

    return spread([await cost() for _ in range(ROUNDS + 1)][1:])


def run():
    figures, context = {}, multiprocessing.get_context("spawn")
    for count in (8, 80):
        ours, theirs = context.Pipe()
        (process := context.Process(target=_workers, args=(count, theirs))).start()
        try:
            figures[f"{count} workers, ms"] = asyncio.run(_costs(ours.recv()))
        finally:
            process.kill()
    few, many = figures.values()
    return figures | {"ratio": round(many["median"] / few["median"], 2)}
