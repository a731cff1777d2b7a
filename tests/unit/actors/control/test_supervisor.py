"""The real `Fleet` on the simulation's clock, in cases that its seeded schedules do not have."""

import asyncio
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from ray_epd.actors.control import events as e
from ray_epd.actors.control.supervisor import loop
from ray_epd.actors.control.supervisor.startup import Startup
from ray_epd.actors.control.supervisor.writer import Writer
from ray_epd.actors.worker.spec import Configured
from ray_epd.configs.errors import DeploymentError
from ray_epd.connectors import messages as m
from ray_epd.connectors.rpc.wire import CallError
from tests.simulation import wishes
from tests.simulation.cluster import simulate
from tests.simulation.operations import Operations
from tests.simulation.ray_double import Launcher
from tests.unit.actors.control import states
from tests.unit.actors.control.running import THREE_ROLES, apply, kill_decode, outcome, status, until, workers


def test_a_crashed_supervisor_fails_every_health_check(on_a_running_fleet, monkeypatch):
    async def check(operations, fleet):
        monkeypatch.setattr(operations.serve.fleets, "keep", lambda _: asyncio.sleep(0))
        monkeypatch.setattr(loop, "reconcile", lambda _: 1 / 0)
        await asyncio.sleep(2)
        for _ in range(5):
            with pytest.raises(ExceptionGroup, match="TaskGroup"):
                await fleet.check_health()

    on_a_running_fleet(check)


def test_a_proxy_is_admitted_only_once_a_successor_would_know_of_it(on_a_running_fleet):
    async def check(operations, fleet):
        new, revisions = (
            replace(fleet._writer.state.serving_proxies[0], id="new", phase="built"),
            operations.ray.revisions,
        )
        assert isinstance(await fleet._handle(new, None), m.Admitted)
        assert "new" in [proxy.id for proxy in operations.ray.saved.serving_proxies]
        revisions[max(revisions) + 1] = revisions[max(revisions)]  # another fleet has taken over
        with pytest.raises(CallError):
            await fleet._handle(replace(new, id="too late"), SimpleNamespace(link=SimpleNamespace(close=list)))

    on_a_running_fleet(check)


def test_a_peer_whose_start_fails_during_the_test_of_a_hand_off_is_passed_over():
    version = states.version(prefill=1)
    new, peer = (states.worker(name, version, "probing") for name in ("prefill-0", "decode-0"))
    writer = Writer(states.fleet(version, new, peer))

    async def probe_kv(*_):
        writer.send(e.StartFailed("decode-0", "its process was killed"))
        raise DeploymentError("its process was killed")

    asyncio.run(Startup(writer, None, SimpleNamespace(probe_kv=probe_kv))._probe_kv(new.member, version))
    assert writer.state.workers["decode-0"].member.state == "failed" and writer.state.workers["prefill-0"] == new


def test_a_replacement_with_another_dtype_is_refused(on_a_running_fleet, monkeypatch):
    async def check(operations, _):
        monkeypatch.setattr(Launcher, "configure", lambda *_: asyncio.sleep(0, Configured("float16", b"")))
        kill_decode(operations)
        await asyncio.sleep(20)
        members = status(operations)
        assert "has float16, and others have bfloat16" in members.error
        assert sum(w.role == "decode" and w.state == "ready" for w in members.workers) < members.wanted["decode"]

    on_a_running_fleet(check)


@pytest.mark.parametrize("software", ["_vllm_version", "_release"])
def test_a_proxy_never_sees_a_worker_of_another_vllm_or_ray_epd_as_usable(on_a_running_fleet, software):
    async def check(operations, _):
        serve, old_workers, ever_usable = operations.serve, workers(operations), set()
        (old,) = serve.proxies.running()
        old.membership.subscribe(lambda _: ever_usable.update(worker.id for worker in old.membership.usable))
        operations.ray.add_node(3)
        serve.deploy(serve.entry["args"] | {"allow_untested_vllm": True})
        serve.config = serve.config.model_copy()
        setattr(serve.config, software, "0.99.0")  # as if Serve had built it in another `runtime_env`
        assert (await outcome(operations, 2)).state == "done"
        (new,) = serve.proxies.running()
        assert new is not old and ever_usable == old_workers
        assert new.membership.usable and not old_workers & {worker.id for worker in new.membership.usable}

    on_a_running_fleet(check)


def test_while_ray_is_silent_proxies_hear_of_that_and_of_a_death_and_no_time_passes(on_a_running_fleet):
    async def check(operations, fleet):
        operations.ray.down_until, now = operations.world.now + 100, fleet._writer.state.now
        victim = kill_decode(operations)
        await asyncio.sleep(90)
        assert victim.id not in [worker.id for worker in status(operations).workers]
        assert "head node does not answer" in status(operations).error and fleet._writer.state.now < now + 5
        await until(lambda: status(operations).state == "ready")
        assert [event.kind for event in status(operations).events if event.failure] == ["death"]

    on_a_running_fleet(check)


def test_an_actor_that_the_state_does_not_list_is_killed(on_a_running_fleet):
    async def check(operations, fleet):
        before = workers(operations)
        operations.ray.create("decode-9-0000", "decode", fleet._writer.state.current)
        await asyncio.sleep(35)
        assert workers(operations) == before

    on_a_running_fleet(check)


@pytest.mark.parametrize("kills", [0, 1, 2])
def test_an_apply_that_needs_new_proxies_starts_each_worker_once(on_a_running_fleet, kills):
    async def check(operations, _):
        operations.ray.add_node(3)
        before, fleets = set(operations.ray.all_actors), operations.serve.fleets
        update = (await apply(operations, model="other")).update
        for _ in range(kills):  # the new fleet, which Serve tries three times
            await until(lambda: len(fleets.replicas) == 2 and not fleets.replicas[1].process.dead)
            await asyncio.sleep(0.3)
            fleets.replicas[-1].process.kill()
        assert (await outcome(operations, update)).state == "done"
        started = [actor.role for name, actor in operations.ray.all_actors.items() if name not in before]
        assert sorted(role for role in started if role != "connector") == sorted(THREE_ROLES)

    assert on_a_running_fleet(check, range(5), **THREE_ROLES)["adopted"]


def test_an_apply_that_is_sent_again_after_a_change_of_fleet_gets_its_first_answer(on_a_running_fleet):
    async def check(operations, _):
        message = m.Apply(b'{"args": {"model": "other", "device": "cuda", "limits": {"requests": 2}}}', False, "id")
        first = await operations.tell_fleet(message)
        operations.serve.fleets.replicas[0].process.kill()
        assert await operations.tell_fleet(message) == first and first.update == 2 == operations.ray.saved.log.updates

    on_a_running_fleet(check)


def test_a_first_start_that_fails_is_tried_once_though_serve_starts_three_fleets(monkeypatch):
    async def schedule(operations):
        serve, args = operations.serve, wishes.first_args(operations.rng, "auto") | THREE_ROLES
        operations.ray.add_node(3)
        operations.ray.failing_starts, serve.on_members = 1, lambda _: None
        serve.deploy(args)
        operations.world.started.append(asyncio.create_task(serve.run()))
        assert "did not start" in await until(lambda: serve.fleets.error)
        assert serve.fleets.failures == 3 and operations.ray.saved.log.updates == 1 and not operations.ray.actors

    monkeypatch.setattr(Launcher, "_start_pool", lambda *_: asyncio.Event().wait())
    simulate([0], lambda cluster: schedule(Operations(cluster, monkeypatch)))


@pytest.mark.parametrize("step", ["load", "probe_kv"])
def test_a_first_start_that_mooncake_fails_begins_again_with_p2p(on_a_running_fleet, monkeypatch, step):
    backends, configure, works = [], Launcher.configure, getattr(Launcher, step)

    async def noting(launcher, worker, choice, rendezvous):
        backends.append(choice.backend)
        return await configure(launcher, worker, choice, rendezvous)

    async def failing(*args):
        if backends[-1] == "mooncake":
            raise DeploymentError("Mooncake could not read from the peer")
        return await works(*args)

    async def check(operations, fleet):
        state = fleet._writer.state
        assert status(operations).state == "ready" and state.current.choice.backend == "p2p"
        assert backends.count("mooncake") == backends.count("p2p") == len(state.workers)
        assert all(pool.settings == state.current.pool for pool in state.status.pools.values())

    monkeypatch.setattr(Launcher, "configure", noting)
    monkeypatch.setattr(Launcher, step, failing)
    on_a_running_fleet(check, **THREE_ROLES)
