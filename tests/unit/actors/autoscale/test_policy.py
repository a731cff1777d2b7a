"""The autoscaler in the simulator, and the reconciler that it drives, against the ways in which others have failed."""

import random
from dataclasses import replace
from itertools import accumulate, pairwise

import pytest
from msgspec import structs

from ray_epd.actors.autoscale import capacity, policy
from ray_epd.actors.control import events as e
from ray_epd.actors.control.spec import Version
from ray_epd.actors.control.transitions.rollouts import successor
from ray_epd.app.planner.simulator.simulation_config import Elasticity, SimulationConfig, Workers
from ray_epd.app.planner.simulator.simulator import simulate
from ray_epd.app.planner.simulator.workload import Arrival
from ray_epd.configs.errors import DeploymentError
from ray_epd.configs.schema import ROLES, TargetsConfig, parse
from ray_epd.connectors.messages import Speeds
from ray_epd.connectors.messages.traffic import Traffic
from tests.unit.actors.control.states import after, decided, version, worker
from tests.unit.actors.control.states import fleet as state_of

SPEEDS = Speeds(token=1e-3, step=0.02, stream=5e-3, embedding=1e-2, copy=0.0, link=0.0)
PROMPT, ANSWER, IMAGE = Arrival(0, 1000, 2), Arrival(0, 10, 300), Arrival(0, 10, 2, (100,))  # 1 to 2 s of work each
START_S = 20


def fleet(encoder=0, prefill=0, decode=1, max_devices=8, split="auto"):
    roles = {role: Workers(count, SPEEDS) for role, count in zip(ROLES, (encoder, prefill, decode), strict=True)}
    bounds = {"encoder": (0, 99), "prefill": (0, 99), "decode": (1, 99)}
    targets = TargetsConfig(first_token=10, token_gap=0.1)
    return SimulationConfig(roles, targets, split, elasticity=Elasticity(max_devices, bounds, START_S))


def traffic(*phases):
    """Each phase is a request, its rate, and the seconds that it lasts."""
    chance, starts = random.Random(1), accumulate((seconds for *_, seconds in phases), initial=0)
    return sorted(
        request._replace(at=start + chance.uniform(0, seconds))
        for start, (request, rate, seconds) in zip(starts, phases, strict=False)
        for _ in range(round(rate * seconds))
    )


def decisions(simulation_config, each_second, seconds, **situation):
    """The policy alone. Its wishes come true at once."""
    wanted, memory, made, series = {r: simulation_config.count(r) for r in ROLES}, policy.PolicyState(), [], []
    for now in range(1, seconds):
        series.append(each_second(now))
        if now % policy.PERIOD_S == 0:
            seen = policy.Situation(
                now, series, simulation_config.supply, wanted, simulation_config.elasticity.max_devices, START_S, True
            )
            decision, memory = policy.decide(replace(seen, **situation), memory)
            if decision:
                made.append((now, tuple((wanted := decision.replicas).values())))
    return made


def prompts(rate, **more):
    return Traffic(requests=rate, first_token=10 * rate, tokens=1000 * rate, ended=rate, **more)


def test_a_load_on_the_edge_between_two_sizes_does_not_flap():
    chance = random.Random(2)
    made = decisions(fleet(0, 2, 1), lambda _: prompts(sum(chance.random() < 0.12 for _ in range(20))), 3600)
    assert len([at for at, _ in made if at > 1000]) <= 4  # it has learnt to wait by then


def test_no_traffic_at_all_shrinks_the_fleet_within_minutes_and_in_one_step():
    assert decisions(fleet(2, 3, 3), lambda _: Traffic(), 1800) == [(3 * START_S, (0, 0, 1))]


def test_a_queue_counts_though_the_arrivals_would_fit():
    assert not decisions(fleet(0, 2, 1), lambda _: prompts(2.4), 50)
    assert decisions(fleet(0, 2, 1), lambda _: prompts(2.4, waiting=100), 50)


def test_misses_that_the_model_did_not_foresee_add_workers():
    assert decisions(fleet(0, 2, 1), lambda _: prompts(2, judged=2, missed=1), 200)[-1][1][1] > 2


def test_a_long_calm_earns_a_smaller_fleet_and_a_spell_of_misses_takes_it_back():
    def each_second(now):
        return prompts(10, judged=10, missed=5 * (1500 < now < 1800))

    sizes = {now: sum(replicas) for now, replicas in decisions(fleet(0, 12, 1, max_devices=32), each_second, 1900)}
    assert min(size for now, size in sizes.items() if now < 1500) < 12 < list(sizes.values())[-1]


def test_a_busy_hour_without_misses_does_not_excuse_those_of_a_quiet_one():
    def each_second(now):
        return prompts(20, judged=20) if now < 3600 else prompts(2, judged=2, missed=0.6)

    made = [(now, sum(replicas)) for now, replicas in decisions(fleet(0, 20, 1, max_devices=32), each_second, 4200)]
    assert made[-1][0] > 3700 and made[-1][1] > made[-2][1]


def test_a_rising_load_gets_more_workers_than_a_steady_one_at_its_rate():
    def largest(each_second):
        return max(sum(replicas) for _, replicas in decisions(fleet(max_devices=32), each_second, 101))

    assert largest(lambda now: prompts(10 if now > 80 else 5)) > largest(lambda _: prompts(10))


def test_a_worker_that_cannot_be_placed_holds_up_no_later_decision():
    made = decisions(fleet(), lambda now: prompts(3 if now < 60 else 0), 400)
    assert sum(made[0][1]) > 1 and made[-1][1] == (0, 0, 1)
    wanted = version(decode=1, autoscale={"max_devices": 4})
    stuck = state_of(wanted, worker("decode-0", wanted), worker("decode-1", wanted, "placing", age=5))
    assert [action.worker for action in decided(stuck)] == ["decode-1"]


@pytest.mark.parametrize(("request_", "role"), [(IMAGE, "encoder"), (PROMPT, "prefill"), (ANSWER, "decode")])
def test_each_role_grows_for_its_own_work(request_, role):
    found = simulate(fleet(1, 1, 1), traffic((request_, 2.5, 50)))
    first = found.resizes[0]
    assert max(ROLES, key=first.replicas.get) == role and f"and {role} has 1" in first.reason


def test_a_spare_worker_is_relabelled_before_one_is_started():
    found = simulate(fleet(0, 4, 1), traffic((ANSWER, 1, 50)))
    assert found.resizes[0].replicas["decode"] > 1 and found.most_devices == 5


def test_shifting_traffic_stays_within_the_budget_and_loses_no_request():
    load = traffic((IMAGE, 2.5, 60), (ANSWER, 1.5, 60), (PROMPT, 0.05, 300))
    found = simulate(fleet(1, 1, 1, max_devices=4), load)
    assert (found.answered, found.most_devices) == (len(load), 4)
    sizes = [resize.replicas for resize in found.resizes]
    assert any(b["encoder"] < a["encoder"] and b["decode"] > a["decode"] for a, b in pairwise(sizes))
    assert sum(sizes[-1].values()) <= 2


def test_a_new_worker_waits_for_the_devices_of_one_that_still_drains():
    wanted = version(encoder=1, decode=1, autoscale={"max_devices": 2})
    new = worker("encoder-0", wanted, "placing", held_back=True)
    staying = worker("decode-0", wanted), new
    assert decided(state_of(wanted, *staying, worker("decode-1", wanted, "draining"))) == []
    assert decided(state_of(wanted, *staying)) == [e.LetIn("encoder-0")]


@pytest.mark.parametrize("why", ["its node goes", "the budget shrinks"])
def test_at_the_budget_an_outgoing_worker_makes_room_for_its_replacement(why):
    old, new = (version(decode=2, autoscale={"max_devices": n}, engine={"max_num_seqs": n}) for n in (4, 2))
    held = worker("decode-9", new, "placing", age=5, held_back=True, freed_for_it=(("a", 1),) * ("budget" in why))
    if why == "its node goes":
        fleet = state_of(new, worker("decode-0", new), worker("decode-1", new, node="b"), held, draining="a")
    else:
        fleet = state_of(old, *(worker(f"decode-{n}", old) for n in range(2)), held, to=new)
    assert decided(fleet) == [e.Dismiss("decode-0", "decode-9 needs its devices", "decode-9")]


@pytest.mark.parametrize(
    ("change", "numbers"),
    [
        ({}, (2, 6, 6)),  # without the one that could not be placed
        ({"autoscale": {"max_devices": 12}}, (1, 5, 6)),
        ({"decode": {"replicas": 2}, "autoscale": {"max_devices": 16, "min_replicas": {"decode": 2}}}, (2, 6, 6)),
        ({"prefill": {"replicas": 0}}, (2, 0, 6)),
    ],
)
def test_an_update_keeps_the_present_numbers_as_far_as_it_allows(change, numbers):
    old = version(1, 1, 1, autoscale={"max_devices": 16})
    old = structs.replace(old, replicas={"encoder": 2, "prefill": 6, "decode": 7})
    workers = [worker(f"{role}-{n}", old) for role, count in zip(ROLES, (2, 6, 6), strict=True) for n in range(count)]
    fleet = state_of(old, *workers, worker("decode-6", old, "failed"))
    config = parse({"model": "old", "device": "cuda", "autoscale": {"max_devices": 16}} | change)
    new = successor(fleet, Version.of(config, "", {}))
    assert tuple(new.replicas.values()) == numbers and bool(new.config.replica_bounds("prefill")[1]) == bool(numbers[1])


def test_a_slow_first_start_does_not_delay_a_shrink_for_as_long():
    made = decisions(fleet(), lambda now: prompts(3 if now < 60 else 0), 900, start_s=1800)
    assert made[-1][1] == (0, 0, 1)


def test_shrinking_drains_and_frees_the_emptiest_node():
    wanted = version(decode=2)
    workers = [worker(f"decode-{n}", wanted, node=node) for n, node in enumerate("baa")]
    assert decided(state_of(wanted, *workers)) == [e.Dismiss("decode-0", "fewer are wanted")]


def test_an_operator_pauses_the_autoscaler_and_is_held_to_its_limits():
    fleet = state_of(version(autoscale={"max_devices": 3}))
    with pytest.raises(DeploymentError, match=r"autoscale\.max_devices: it is 3, and the workers would take 4"):
        after(fleet, e.ScaleAsked({"decode": 4}))
    fleet = after(fleet, e.ScaleAsked({"decode": 3}))
    assert fleet.current.replicas["decode"] == 3
    assert fleet.spec.autoscale_resumes == fleet.now + 600 and "pauses for 10 minutes" in fleet.log.events[-1].message


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"autoscale": {"max_devices": 6}, "decode": {"replicas": 5, "device_fraction": 0.8}}, "would take 7"),
        ({"autoscale": {}}, "autoscale.max_devices: Field required"),
        ({"autoscale": {"max_devices": 2}}, "the workers would take 3 at the start"),
        ({"autoscale": {"max_devices": 8, "advice_only": True}}, "nearest valid one is 'advise_only'"),
        (
            {"autoscale": {"max_devices": 8, "min_replicas": {"decode": 3}, "max_replicas": {"decode": 2}}},
            "not be above",
        ),
    ],
)
def test_mistakes_in_its_config_are_named(args, message):
    with pytest.raises(DeploymentError, match=message):
        parse({"model": "m", **args})


def test_encoders_whose_preprocessors_are_slower_than_their_devices_are_sized_by_those():
    def encoders(preprocess):
        kinds = dict.fromkeys(ROLES, capacity.RoleCapacity(structs.replace(SPEEDS, preprocess=preprocess)))
        images = Traffic(requests=1, items=1, embeddings=100)
        return capacity.Workload(images, 1.0, capacity.FleetCapacity(kinds, "auto", 0.1), 1.0).encoders(1)

    assert encoders(0.5 * SPEEDS.embedding) == encoders(0) == pytest.approx(encoders(3 * SPEEDS.embedding) / 3)
