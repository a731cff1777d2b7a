"""The processes of one simulated application, what can happen to them, and what they hold."""

import asyncio
import gc
import itertools
import logging
import random
from collections import Counter
from contextlib import contextmanager, suppress
from functools import partial
from typing import NamedTuple

import numpy as np
import pytest

from ray_epd.actors.worker import jobs
from ray_epd.app.proxy.pipeline.retry import Pipeline
from ray_epd.app.proxy.routing import policy
from ray_epd.app.proxy.routing.membership import Membership
from ray_epd.connectors import messages as m
from ray_epd.connectors.pool.server import PoolServer
from ray_epd.connectors.rpc import wire
from ray_epd.connectors.step_time import Work
from tests.simulation.engine import Engine
from tests.simulation.model import BLOCK
from tests.simulation.ranks import Mooncake
from tests.simulation.world import Process, World

FAULTS = ("kill", "kill", "freeze", "reset", "power cut")


class Proxy(NamedTuple):
    process: Process
    membership: Membership
    pipeline: Pipeline


class Cluster:
    """The seed picks its settings, which a schedule may change before it returns its coroutine."""

    def __init__(self, seed):
        random.seed(seed)
        self.rng = rng = random.Random(seed)
        self.world = World(rng)
        self.failure_rate = rng.choice([0, 0, 0.2])  # of reads
        self.hold_limit = rng.choice([600, 600, 0.08])  # the short one expires in the middle of copies
        self.pool_bytes = rng.choice([600, 4096])
        self.transfer = rng.choice(["mooncake", "mooncake", "mooncake", "get", "put_async", "put"])  # or p2p's mode
        self.split = rng.choice(["always", "auto"])
        self.share_prefixes = rng.random() < 0.6
        self.disks = {}  # by node
        self.kept_pages = [0, 0, 3, 16]  # each engine's own cache keeps one of these numbers of idle pages
        self.processes, self.proxies, self.serials = [], [], itertools.count()
        self.servers = {}  # the `Jobs` or `PoolServer` of each process that has started, dead or alive
        self.weights = {}  # by worker's id
        self.transports = {}  # by endpoint
        self.seen, self.poisoned = Counter(), 0
        self.story = []  # shown if the schedule fails

    prefetch = property(lambda self: self.transfer in ("put", "put_async"))

    def note(self, what):
        self.story.append(f"{self.world.now:7.2f} {what}")

    def process(self, name, node, *, numbered=True):
        self.processes.append(Process(self.world, f"{name}-{next(self.serials)}" if numbered else name, node))
        return self.processes[-1]

    async def start_worker(self, process, role, weights=0, kv_values=""):
        """Run it in `process`. Returns the worker as the fleet would list it, with the process's name for its id."""
        server = jobs.Jobs(prefetch=self.prefetch)
        server.prefixes.values = kv_values
        # Quick steps, so that a prompt of a few blocks is worth a hop
        server.meter.stepped([(Work(streams=1), server.meter.speeds.token)])
        server.engine = Engine(self, process, role, self.rng.choice([1, 2]), weights)

        async def handle(message, caller):
            """An engine here dies without last words."""
            return await (wire.until_closed() if isinstance(message, m.AwaitDeath) else server.handle(message, caller))

        await server.engine.start(address := await wire.listen(process.node, handle))
        self.servers[process], self.weights[process.name] = server, weights
        return m.Member(
            id=process.name,
            role=role,
            state="ready",
            node=process.node,
            address=address,
            kv_tokens=120,
            cache=server.prefixes.spec,
        )

    async def start_pool(self, process):
        """Run it in `process`. Returns the connector as the fleet would list it."""
        transport = Mooncake(self, process, process.name) if self.rng.random() < 0.7 else None
        server = self.servers[process] = PoolServer(self.pool_bytes, transport)
        if transport:
            transport.memory = np.frombuffer(server._memory, np.uint8)
        if disk := self.disks.get(process.node):
            server.add_disk(partial(disk.mount, process), disk.size)
        address = await wire.listen(process.node, server.handle)
        return m.ConnectorInfo(process.name, process.node, 0, address, self.pool_bytes, disk.size if disk else 0)

    def start_proxies(self, count=2):
        """Whoever plays the fleet must update each one's `membership`, in the context of its process."""
        for _ in range(count):
            membership = Membership()
            pipeline = Pipeline(membership, self.split)
            self.proxies.append(Proxy(self.process("proxy", "head"), membership, pipeline))

    def fault(self, kind, victim=None):
        """One of FAULTS, to a living worker, pool or proxy."""
        victim = victim or self.rng.choice([*self._alive(), *(proxy.process for proxy in self.proxies)])
        if kind == "kill":
            victim.kill()
        elif kind == "freeze":
            self.world.freeze(victim, self.rng.choice([0.3, 3, 11, 30]))
        elif kind == "power cut":
            for process in [process for process in self._alive() if process.node == victim.node]:
                process.kill(silently=True)
        elif remote := [end for end in victim.ends if end.peer.process.node != victim.node]:
            self.rng.choice(remote).abort()

    def holdings(self):
        """How much each living process holds, if anything. Cached entries that nobody uses do not count."""
        held = {}
        for process, server in self._alive().items():
            if isinstance(server, PoolServer):
                claims = sum(lock.locked() for lock in server._claims.values())
                held[process.name] = server._pool.leases + claims + server._credit.total()
            else:
                reports = len(server.ranks._reports) + len(server.prefixes.ranks._reports)
                held[process.name] = server.engine.holdings() + len(server._open) + reports
        for proxy in self.proxies:
            booked = sum(w.jobs or w.tokens for w in proxy.membership.view.workers.values())
            held[proxy.process.name] = not proxy.process.dead and booked
        return {name: count for name, count in held.items() if count}

    async def check_nothing_is_left(self, within=75):
        """Waits until nothing is held, and checks that no task has failed.

        The default allows for a freeze, and then the rest of a reservation whose writer died.
        """
        deadline = self.world.now + within
        while held := self.holdings():
            assert self.world.now < deadline, f"leaked: {held}"
            await asyncio.sleep(1)
        for task in self.world.started:
            if task.done() and not task.cancelled():
                task.result()
        assert not self.world.errors
        pools = [server for server in self.servers.values() if isinstance(server, PoolServer)]
        self.seen["spilled"] += any(pool._spilled for pool in pools)

    def _alive(self):
        return {process: server for process, server in self.servers.items() if not process.dead}


class _Crashes(logging.Handler):
    def emit(self, record):
        if record.exc_info:
            self.found.append(record.exc_info[1])


@contextmanager
def _rare_collections():
    """A schedule makes many short-lived objects, and Python's usual pace of collections would slow it down."""
    usual = gc.get_threshold()
    gc.set_threshold(50_000)
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
        gc.set_threshold(*usual)


def simulate(seeds, schedule):
    """Runs the coroutine `schedule(cluster)` on a new cluster for each seed. Returns the sum of what they have seen."""
    seen, crashes = Counter(), _Crashes()
    with pytest.MonkeyPatch.context() as patch, _rare_collections():
        patch.setattr(logging.getLogger("ray_epd"), "handlers", [crashes])
        patch.setattr(logging.getLogger("ray_epd"), "propagate", False)
        patch.setattr(policy, "SHORT_PROMPT", BLOCK)
        for seed in seeds:
            cluster, crashes.found = Cluster(seed), []
            running = schedule(cluster)
            patch.setattr(jobs, "HOLD_LIMIT_S", cluster.hold_limit)
            try:
                cluster.world.run_until_complete(running)
                assert not crashes.found
            except BaseException as error:
                error.add_note("\n".join([f"seed {seed}", *cluster.story[-400:]]))
                raise
            finally:
                with suppress(Exception):
                    cluster.world.end(cluster.processes)
            seen += cluster.seen
            gc.collect()
    return seen
