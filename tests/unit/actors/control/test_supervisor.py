"""The real `Fleet` on the simulation's clock, in cases that its seeded schedules do not have."""

import asyncio
import pickle
from types import SimpleNamespace
from unittest import mock

import pytest
from msgspec.structs import replace

from ray_epd.actors.control import supervisor
from ray_epd.actors.control.actions import GiveUp, Remove
from ray_epd.actors.control.reconciler import reconcile
from ray_epd.actors.control.startup import StartTimeoutError, Startup
from ray_epd.actors.worker.spec import Configured
from ray_epd.configs.errors import DeploymentError
from ray_epd.connectors import messages as m
from tests.simulation.cluster import simulate
from tests.simulation.operations import Operations
from tests.simulation.ray_double import Launcher
from tests.unit.actors.control import rosters


@pytest.fixture
def on_a_running_fleet(monkeypatch):
    def run(check):
        async def schedule(operations):
            await operations.run(schedules=0)
            await check(operations, operations.serve.fleets.running()[0].fleet)

        simulate([0], lambda cluster: schedule(Operations(cluster, monkeypatch)))

    return run


def kill_a_decode_worker(operations):
    victim = next(actor for actor in operations.ray.actors.values() if actor.role == "decode")
    victim.harmed = True
    victim.process.kill()
    return victim


def test_a_crashed_supervisor_fails_every_health_check(on_a_running_fleet, monkeypatch):
    async def check(operations, fleet):
        monkeypatch.setattr(operations.serve.fleets, "keep", lambda _: asyncio.sleep(0))
        monkeypatch.setattr(supervisor, "reconcile", lambda _: 1 / 0)
        await asyncio.sleep(2)
        for _ in range(5):
            with pytest.raises(ZeroDivisionError):
                await fleet.check_health()

    on_a_running_fleet(check)


def test_a_proxy_is_admitted_only_once_a_successor_would_know_of_it(on_a_running_fleet):
    async def check(operations, fleet):
        new = replace(fleet._roster.serving_proxies[0], id="new", phase="built")
        assert isinstance(await fleet._handle(new, None), m.Admitted)
        assert "new" in [proxy.id for proxy in pickle.loads(operations.ray.notes["roster"]).serving_proxies]
        operations.ray.term += 1  # another fleet has taken over
        assert await fleet._handle(replace(new, id="too late"), None) is None

    on_a_running_fleet(check)


def test_a_replacement_never_has_the_id_of_the_worker_that_died(on_a_running_fleet, monkeypatch):
    async def check(operations, fleet):
        victim = kill_a_decode_worker(operations)
        tags = iter([victim.id.rpartition("-")[2], *map(str, range(1000, 1100))])
        monkeypatch.setattr(supervisor, "_tag", tags.__next__)
        await asyncio.sleep(30)
        assert fleet._registry.members.state == "ready" and victim.id not in fleet._roster.workers

    on_a_running_fleet(check)


def test_a_peer_whose_start_fails_during_the_test_of_a_hand_off_is_passed_over():
    roster = rosters.roster(version := rosters.version())
    new, peer = rosters.worker("prefill-0", version), rosters.worker("decode-0", version)
    roster.workers = {"prefill-0": new, "decode-0": peer}

    async def probe_kv(*_):
        peer.member = replace(peer.member, state="failed", address=None)
        raise DeploymentError("its process was killed")

    asyncio.run(Startup(roster, SimpleNamespace(probe_kv=probe_kv))._probe_kv(new, version))
    assert peer.member.state == "failed" and not new.member.unfit


def test_a_replacement_with_another_dtype_is_refused(on_a_running_fleet, monkeypatch):
    async def check(operations, fleet):
        monkeypatch.setattr(Launcher, "configure", lambda *_: asyncio.sleep(0, Configured("float16", b"")))
        kill_a_decode_worker(operations)
        await asyncio.sleep(20)
        members = fleet._registry.members
        assert "has float16, and others have bfloat16" in members.error
        assert sum(w.role == "decode" and w.state == "ready" for w in members.workers) < members.wanted["decode"]

    on_a_running_fleet(check)


def test_a_proxy_never_sees_a_worker_of_another_vllm_as_usable(on_a_running_fleet):
    async def check(operations, fleet):
        serve, old_workers, ever_usable = operations.serve, set(fleet._roster.workers), set()
        (old,) = serve.proxies.running()
        old.membership.subscribe(lambda _: ever_usable.update(worker.id for worker in old.membership.usable))
        operations.ray.on_remove = lambda _: None  # the judge does not know why these workers must go
        serve.deploy(serve.entry["args"] | {"allow_untested_vllm": True})
        serve.config = serve.config.model_copy()
        serve.config._vllm_version = "0.99.0"  # as if Serve had built it in another `runtime_env`
        await asyncio.sleep(300)
        (new,) = serve.proxies.running()
        assert new is not old and new.membership.members.state == "ready" and ever_usable == old_workers
        assert new.membership.usable and not old_workers & {worker.id for worker in new.membership.usable}

    on_a_running_fleet(check)


def test_proxies_hear_of_a_death_even_while_the_roster_cannot_be_saved(on_a_running_fleet, monkeypatch):
    async def check(operations, _):
        monkeypatch.setattr(Launcher, "save", lambda *_: asyncio.Event().wait())
        victim = kill_a_decode_worker(operations)
        await asyncio.sleep(10)
        (proxy,) = operations.serve.proxies.running()
        assert victim.id not in [worker.id for worker in proxy.membership.members.workers]

    on_a_running_fleet(check)


@pytest.mark.parametrize("step", ["load", "probe_kv"])
def test_a_first_start_that_mooncake_fails_begins_again_with_p2p(on_a_running_fleet, monkeypatch, step):
    backends, configure, works = [], Launcher.configure, getattr(Launcher, step)

    async def noting(launcher, worker, choice):
        backends.append(choice.backend)
        return await configure(launcher, worker, choice)

    async def failing(*args):
        if backends[-1] == "mooncake":
            raise DeploymentError("Mooncake could not read from the peer")
        return await works(*args)

    async def check(_, fleet):
        roster = fleet._roster
        assert fleet._registry.members.state == "ready" and roster.current.choice.backend == "p2p"
        assert backends.count("mooncake") == backends.count("p2p") == len(roster.workers)
        assert all(pool.settings == roster.current.pool for pool in roster.pools.values())

    monkeypatch.setattr(Launcher, "configure", noting)
    monkeypatch.setattr(Launcher, step, failing)
    on_a_running_fleet(check)


@pytest.mark.parametrize("sharing", ["mps", "turns"])
def test_a_death_under_mps_takes_the_other_workers_of_that_gpu_with_it(on_a_running_fleet, sharing):
    async def check(operations, fleet):
        workers, victim = fleet._roster.workers, kill_a_decode_worker(operations)
        neighbour, *others = (name for name in workers if name != victim.id)
        operations.ray.actors[neighbour].harmed = True
        for name, worker in workers.items():
            device = "cuda:0" if name in (victim.id, neighbour) else "cuda:1"
            worker.member = replace(worker.member, node=victim.process.node, devices=(device,), sharing=sharing)
        await asyncio.sleep(30)
        assert (neighbour in workers) == (sharing == "turns") and set(others) <= set(workers)
        assert fleet._registry.members.state == "ready"

    on_a_running_fleet(check)


def beside_one_another_under_mps(fleet):
    """Returns two workers, which now share a GPU, and the others."""
    first, second, *others = workers = list(fleet._roster.workers.values())
    for number, worker in enumerate(workers):
        device = "cuda:0" if number < 2 else "cuda:1"
        worker.member = replace(worker.member, node=first.member.node, devices=(device,), sharing="mps")
    return first, second, others


def test_a_worker_that_outlasts_its_drain_takes_its_mps_neighbours_too(on_a_running_fleet, monkeypatch):
    async def check(_, fleet):
        victim, neighbour, others = beside_one_another_under_mps(fleet)
        monkeypatch.setattr(supervisor, "DRAIN_LIMIT_S", 1.0)
        monkeypatch.setattr(fleet._supervisor._audience, "ask_proxies", lambda *_: asyncio.sleep(60))
        await fleet._supervisor._drain(victim)
        assert neighbour.gone and not any(other.gone for other in others)

    on_a_running_fleet(check)


@pytest.mark.parametrize(
    ("error", "cause", "harms"),
    [
        (DeploymentError("bad weights"), None, False),
        (DeploymentError("its engine has died (CUDA out of memory)"), None, False),
        (DeploymentError("its engine has died (an illegal memory access)"), None, True),
        (DeploymentError("See root cause above. Failed core proc(s): {'EngineCore': -11}"), None, True),
        (DeploymentError("no reply in 300 s"), None, True),
        (DeploymentError("it was killed"), "it was killed", True),
        (StartTimeoutError("still starting"), None, True),
    ],
)
def test_a_failed_start_costs_mps_neighbours_only_if_it_ends_amid_kernels(on_a_running_fleet, error, cause, harms):
    async def check(_, fleet):
        (victim, neighbour, _), boss = beside_one_another_under_mps(fleet), fleet._supervisor
        victim.member, victim.step_done = replace(victim.member, state="probing"), False
        with mock.patch.object(boss._launcher, "cause_of_death", mock.AsyncMock(return_value=cause)):
            await boss._replace_harmed_neighbours(victim, error)
        assert neighbour.gone == harms

    on_a_running_fleet(check)


def test_an_unwanted_start_beside_an_mps_neighbour_first_ends_its_step(on_a_running_fleet):
    async def check(_, fleet):
        (starter, _, _), roster = beside_one_another_under_mps(fleet), fleet._roster
        starter.member, starter.step_done = replace(starter.member, state="probing", settings="outdated"), False
        assert Remove(starter.member.id) not in reconcile(roster)
        waiting = fleet._supervisor._enlist(starter.member.role, roster.goal)
        waiting.since = roster.room_freed = -1000.0
        assert not any(isinstance(action, GiveUp) for action in reconcile(roster))
        starter.step_done = True
        assert Remove(starter.member.id) in reconcile(roster)

    on_a_running_fleet(check)
