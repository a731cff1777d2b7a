"""A rollout is judged by real traffic: first the rules, and then whole rollouts on the simulation's clock."""

import asyncio
from collections import Counter
from contextlib import asynccontextmanager

import pytest

from ray_epd.actors.control import events as e
from ray_epd.actors.control import rollout
from ray_epd.connectors import messages as m
from tests.simulation import model
from tests.simulation.engine import Engine
from tests.unit.actors.control.running import THREE_ROLES, apply, outcome, status, until, workers
from tests.unit.actors.control.states import after, at_rest, decided, fleet, report, version, worker

OLD, NEW = version(decode=2), version(decode=2, engine={"max_num_seqs": 8}, api={"response_role": "other"})
OLD_WORKERS = worker("decode-0", OLD), worker("decode-1", OLD)
FLAWLESS = m.Tally(requests=1000)


def tried(new, old=FLAWLESS):
    state = fleet(OLD, *OLD_WORKERS, worker("decode-2", NEW), to=NEW, proxies=[report(OLD)])
    return at_rest(after(at_rest(after(state, e.TrafficHeard({"decode-0": old}))), e.TrafficHeard({"decode-2": new})))


def is_held(state):
    return state.update.phase == "canary" and [w.member.state for w in state.workers.values()] == ["ready"] * 3


def test_without_traffic_nothing_waits():
    state = fleet(OLD, *OLD_WORKERS, worker("decode-2", NEW), to=NEW, proxies=[report(OLD)])
    assert decided(state) == [e.Dismiss("decode-1", "it has been replaced")]


def test_with_traffic_nothing_else_is_replaced_until_the_first_worker_has_had_enough():
    assert is_held(tried(m.Tally(requests=99)))
    passed = tried(m.Tally(requests=100))
    assert passed.workers["decode-1"].member.state == "draining" and len(passed.workers) == 4


def test_new_proxies_wait_for_the_canary():
    state = fleet(one := version(), worker("decode-0", one), worker("decode-1", NEW), worker("decode-2", NEW), to=NEW)
    state = after(state, e.ProxyHeard(report(one)))
    assert rollout.verdict(state, report(NEW, "built")) == m.Admitted()
    assert rollout.verdict(after(state, e.TrafficHeard({})), report(NEW, "built")) is None


@pytest.mark.parametrize(
    ("has_traffic", "seconds", "reason"), [(False, 10, "no more came"), (True, 120, "canary_timeout")]
)
def test_a_canary_test_also_ends_when_the_traffic_does_or_its_time_is_up(has_traffic, seconds, reason):
    state, beat = tried(m.Tally(requests=5)), [e.TrafficHeard({"decode-2": m.Tally()})] * has_traffic
    for _ in range(seconds):
        assert is_held(state)
        state = at_rest(after(state, e.Ticked(1), e.ProxyHeard(report(OLD)), *beat))
    assert any(reason in event.message for event in state.log.events) and state.update.passed == ("decode",)


def test_a_canary_that_has_finished_none_of_its_requests_does_not_pass():
    state, beats = tried(m.Tally()), (e.ProxyHeard(report(OLD)), e.TrafficHeard({"decode-2": m.Tally()}))
    assert is_held(state := at_rest(after(state, e.Ticked(500), *beats)))
    assert not is_held(at_rest(after(state, e.TrafficHeard({"decode-2": m.Tally(requests=1)}))))


@pytest.mark.parametrize("kind", ["errors", "recomputes"])
@pytest.mark.parametrize(("new", "old", "fails"), [(3, 0, False), (8, 0, True), (12, 100, False), (40, 100, True)])
def test_more_errors_or_recomputes_than_chance_explains_fail_the_update(kind, new, old, fails):
    state = tried(m.Tally(requests=90, **{kind: new}), m.Tally(requests=1000, **{kind: old}))
    said = f"{kind} of the new decode workers: {new} in 90 requests, where the old ones had {old} in 1000"
    assert (state.log.outcome and state.log.outcome.error) == (said if fails else None)


@pytest.mark.parametrize(("old_crashes", "fails"), [(0, True), (5, True), (100, False)])
def test_one_crash_fails_the_update_unless_the_old_workers_crash_as_often(old_crashes, fails):
    state = tried(m.Tally(requests=50), m.Tally(requests=1000, crashes=old_crashes))
    assert (after(state, e.WorkerDied("decode-2", "it crashed")).update is None) == fails


@asynccontextmanager
async def steady(operations):
    """Five requests a second with a shared prefix. Yields how many each worker has answered."""
    answered, over = Counter(), False

    async def client():
        while not over:
            proxy, request = operations.serve.proxies.running()[0], model.Request([7] * 12 + [len(answered)], [], 2)
            assert await proxy.process.start(operations.ask(proxy, request)) is None
            assert request.tokens == model.answer(request.prompt, [], [proxy.config.model] * 2)
            answered[request.workers[-1]] += 1
            await asyncio.sleep(0.2)

    sending = asyncio.create_task(client())
    await asyncio.sleep(5)
    yield answered
    over = True
    await sending


def test_a_canary_gets_its_share_though_the_old_workers_have_the_prefix(on_a_running_fleet):
    async def check(operations, _):
        old = workers(operations)
        operations.ray.add_node(1)
        async with steady(operations) as answered:
            await apply(operations, decode={"replicas": 3, "engine": {"max_num_seqs": 8}}, canary_timeout_s=600)
            await until(lambda: status(operations).canary_roles)
            answered.clear()
            await until(lambda: not status(operations).canary_roles)
            (canary,) = answered.keys() - old
            assert answered[canary] >= 90 and answered[canary] >= answered.total() / 5
            assert (await outcome(operations, 2)).state == "done"

    on_a_running_fleet(check, **THREE_ROLES | {"decode": {"replicas": 3}})


@pytest.mark.parametrize("spare", [0, 1, 3])
@pytest.mark.parametrize("everywhere", [False, True])
def test_a_version_that_crashes_on_one_request_in_ten_goes_back_and_fails_none(
    on_a_running_fleet, monkeypatch, spare, everywhere
):
    async def check(operations, _):
        jobs, run = Counter(), Engine.run

        def crashing(engine, *args):
            actor = operations.ray.all_actors[engine.process.name]
            jobs[actor.id] += actor.version.config.engine_of(actor.role).get("max_num_seqs") == 8
            if jobs[actor.id] == 10:
                engine.process.kill()
            return run(engine, *args)

        monkeypatch.setattr(Engine, "run", crashing)
        operations.ray.add_node(spare)
        async with steady(operations):
            flaky = {"engine": {"max_num_seqs": 8}}
            await apply(operations, **flaky if everywhere else {"decode": flaky}, canary_timeout_s=600)
            assert "crashes of the new" in (await outcome(operations, 2)).error
            await until(lambda: status(operations).state == "ready")
        assert sum(count >= 10 for count in jobs.values()) == 1

    on_a_running_fleet(check, **THREE_ROLES)
