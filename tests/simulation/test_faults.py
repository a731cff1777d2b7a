"""The real pipeline, routing, wire, jobs, ranks, planner and pools under seeded faults, with a double for the fleet."""

import asyncio
import os
import tempfile
from pathlib import Path

import pytest

from ray_epd.actors.worker import jobs
from ray_epd.connectors import messages as m
from ray_epd.connectors.pool.disk import folder
from ray_epd.connectors.ranks import kv_reader
from tests.simulation.clients import Clients
from tests.simulation.cluster import FAULTS, simulate
from tests.simulation.disk import DISK_FAULTS, Disk
from tests.simulation.engine import Engine

SLOTS = [("encoder", "a"), ("encoder", "b"), ("prefill", "a"), ("prefill", "b"), ("decode", "a"), ("decode", "b")]
OUTCOMES = {"answered", "cancelled", "given up", "transferred", "recomputed", "retried", "reused"}
PREFIXES = {"own cache", "near pool", "far pool", "loaded a prefix", "partly transferred", "spoilt save"}
PREFIXES |= {"needed pixels"}
PUT_MODES = {"prefetched", "spilled", "not prefetched", "waited for a send"}
REASONS = {
    "routing.split is always",
    "the prompt would stall other streams on decode",
    "the prompt is too short to be worth a hop",
    "most of the prompt is cached",
    "no prefill worker is ready",
    "no decode worker is ready",
}


class Schedule:
    def __init__(self, cluster):
        self.cluster, self.world, self.rng, self.members = cluster, cluster.world, cluster.rng, {}

    def start(self, process, role):
        return self.cluster.start_pool(process) if role == "pool" else self.cluster.start_worker(process, role)

    async def keep(self, role, node):
        """The fleet: it replaces what has died or stays frozen, and the proxies hear of it late."""
        while True:
            process = self.cluster.process(role, node)
            self.members[process] = await process.start(self.start(process, role))
            self.announce()
            while not process.dead and process.frozen_until < self.world.now + 12:
                await asyncio.sleep(1)
            await asyncio.sleep(0 if process.dead else 10)
            process.kill()
            del self.members[process]
            self.announce()
            await asyncio.sleep(self.rng.random() * 8)

    def announce(self):
        def tell(membership):
            members = list(self.members.values())
            workers, connectors = (
                tuple(x for x in members if isinstance(x, kind)) for kind in (m.Member, m.ConnectorInfo)
            )
            membership.update(m.Members(workers=workers, connectors=connectors, started=True))

        for process, membership, _ in self.cluster.proxies:
            self.world.call_later(self.world.latency(), tell, membership, context=process.context)

    async def run(self):
        cluster, rng = self.cluster, self.rng
        cluster.start_proxies()
        slots = [("pool", "a"), ("pool", "b"), SLOTS[-1], *(slot for slot in SLOTS[:-1] if rng.random() < 0.75)]
        self.world.started += [asyncio.create_task(self.keep(*slot)) for slot in slots]
        while len(self.members) < len(slots):
            await asyncio.sleep(0.1)

        poisoned = rng.random() < 0.05
        faults = [] if poisoned else [rng.choice(FAULTS) for _ in range(rng.randrange(5))]
        for kind in faults:
            self.world.call_later(rng.random() * 3, cluster.fault, kind)
        clients = Clients(cluster)
        for index in range(6):
            clients.send(rng.choice(cluster.proxies[: 1 if poisoned else 2]), 2.5, poison=poisoned and index == 0)
        await clients.check(len(faults))
        await cluster.check_nothing_is_left()
        return clients


def schedule(cluster):
    return Schedule(cluster).run()


@pytest.mark.parametrize(
    "seeds",
    [range(300), pytest.param(range(300, 10_000), marks=[pytest.mark.full, pytest.mark.timeout(3600)])],
    ids=str,
)
def test_no_wrong_token_leak_or_hang(seeds):
    seen = simulate(seeds, schedule)
    assert not (OUTCOMES | PREFIXES | PUT_MODES | REASONS) - seen.keys()
    assert seen["transferred"] > len(seeds)


def without_confirmation(patch):
    async def handle(self, message, caller, handle=jobs.Jobs.handle):
        return m.Confirmed() if isinstance(message, m.Confirm) else await handle(self, message, caller)

    patch.setattr(jobs.Jobs, "handle", handle)


def without_settling(patch):
    patch.setattr(jobs.Ranks, "settled", lambda *_: asyncio.sleep(0))


def without_rereading(patch):
    patch.setattr(kv_reader, "_still_stands", lambda *_: True)


def without_confirming_saves(patch):
    async def handle(self, message, caller, handle=Engine._handle):
        reply = await handle(self, message, caller)
        return m.Confirmed() if isinstance(message, m.ConfirmSave) else reply

    patch.setattr(Engine, "_handle", handle)


@pytest.mark.parametrize(
    ("sabotage", "settings"),
    [
        (without_confirmation, {"transfer": "mooncake", "split": "always", "hold_limit": 0.08}),
        (without_confirmation, {"transfer": "put_async", "split": "always", "hold_limit": 0.08}),
        (without_settling, {"transfer": "mooncake", "split": "always", "failure_rate": 0.5}),
        (without_rereading, {"transfer": "mooncake", "split": "always"}),
        (without_confirming_saves, {"share_prefixes": True, "split": "never", "kept_pages": [0], "pool_bytes": 4096}),
    ],
    ids=["confirmation", "confirmation of a prefetch", "settling", "rereading", "confirmation of a save"],
)
def test_the_simulation_notices_a_missing_safeguard(sabotage, settings, monkeypatch):
    def exposed(cluster):
        vars(cluster).update(settings)
        return schedule(cluster)

    sabotage(monkeypatch)
    with pytest.raises(AssertionError, match="a wrong token"):
        simulate(range(300), exposed)


class WithWeights(Schedule):
    def __init__(self, cluster, weights):
        super().__init__(cluster)
        self.weights = weights

    def start(self, process, role):
        if role == "pool":
            return super().start(process, role)
        return self.cluster.start_worker(process, role, self.weights.get(role, "new"))


def test_workers_that_all_have_other_weights_answer_by_those():
    assert simulate(range(5), lambda cluster: WithWeights(cluster, {}).run())["answered"]


@pytest.mark.parametrize("role", ["encoder", "prefill"])
def test_the_simulation_notices_a_worker_with_other_weights_than_its_peers(role):
    with pytest.raises(AssertionError, match="a wrong token"):
        simulate(range(30), lambda cluster: WithWeights(cluster, {role: "old"}).run())


class WithDisks(Schedule):
    """After the usual schedule, the same documents are asked for twice more, while pools restart and disks fail."""

    def __init__(self, cluster, path):
        super().__init__(cluster)
        cluster.share_prefixes, cluster.kept_pages = True, [0, 0, 3]
        cluster.disks = {node: Disk(cluster, Path(tempfile.mkdtemp(dir=path))) for node in "ab"}

    async def run(self):
        cluster, rng, clients = self.cluster, self.rng, await super().run()
        for _ in range(2):
            for pool in [process for process, member in self.members.items() if isinstance(member, m.ConnectorInfo)]:
                self.world.call_later(rng.random() * 2, pool.kill)
            await asyncio.sleep(rng.choice([0, 15, 15]))
            for kind in rng.sample(DISK_FAULTS, rng.randrange(3)):
                rng.choice([*cluster.disks.values()]).fault(kind)
            for proxy in rng.choices(cluster.proxies, k=4):
                clients.send(proxy)
            await clients.check(4)
        await cluster.check_nothing_is_left()
        for disk in cluster.disks.values():
            disk.unmount()


@pytest.fixture
def with_disks(tmp_path, monkeypatch):
    async def on_the_loop(_, work):
        return work()

    monkeypatch.setattr(folder, "_on", on_the_loop)
    monkeypatch.setattr(os, "fdatasync", lambda _: None)  # no kernel dies here
    return lambda cluster: WithDisks(cluster, tmp_path).run()


@pytest.mark.parametrize("seeds", [range(60), pytest.param(range(60, 1500), marks=pytest.mark.full)], ids=str)
def test_nor_with_disks_that_fill_up_hang_or_are_damaged(seeds, with_disks):
    seen = simulate(seeds, with_disks)
    assert not {"read from disk", "media from disk", "lost on disk", "torn write", "refused write"} - seen.keys()


def test_the_simulation_notices_a_disk_without_checksums(with_disks, monkeypatch):
    monkeypatch.setattr(folder, "_checksum", lambda *_: 0)
    with pytest.raises(AssertionError, match="a wrong token"):
        simulate(range(100), with_disks)
