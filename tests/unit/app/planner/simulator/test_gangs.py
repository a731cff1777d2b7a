"""Gangs in the simulator, which runs the production routing and the production fit of the step-time model."""

import random

import pytest

from ray_epd.app.planner.simulator.simulation_config import SimulationConfig, Workers
from ray_epd.app.planner.simulator.simulator import simulate
from ray_epd.app.planner.simulator.workload import Arrival
from ray_epd.configs.schema import TargetsConfig
from ray_epd.connectors.step_time import Speeds, chunk_in_order

SPEEDS = Speeds(token=2e-4, step=0.01, stream=2e-4, context=1e-8, pair=6e-9, link=2e-11, copy=2e-11)


def fleet(split="auto", ranks=4, **kind):
    workers = Workers(1, SPEEDS, devices=ranks, per_replica=ranks, **{"is_gang": True} | kind)
    return SimulationConfig({"decode": workers}, TargetsConfig(first_token=30.0, token_gap=0.1), split)


def test_a_prompt_on_one_rank_stalls_a_stream_on_another_only_in_a_gang():
    arrivals = [Arrival(0, 10, 500), Arrival(1, 5000, 1)]
    together, apart = (simulate(fleet("plain", is_gang=gang), arrivals).longest_gap.p99 for gang in (True, False))
    assert together == pytest.approx(0.01 + SPEEDS.prompt_seconds(5000), rel=0.02) and apart < 0.011


def test_idle_ranks_take_their_part_of_the_experts_work():
    def ttft(shared_token):
        return simulate(fleet("plain", shared_token=shared_token), [Arrival(0, 4000, 1)]).first_token.p50

    assert ttft(0) - ttft(1e-4) == pytest.approx(4000 * 1e-4 * 3 / 4)


def test_every_stream_keeps_its_itl_while_other_ranks_are_deep_in_long_prompts():
    """Most of a rank's steps wait for another rank here. A fit that believed them would size ever longer chunks."""
    rng = random.Random(0)
    arrivals = [Arrival(n * 0.7, rng.choice([500, 2000, 8000, 40_000]), 200) for n in range(120)]
    found = simulate(fleet(ranks=8), arrivals)
    assert found.long_gaps == 0 and found.gap.p90 > 0.07 and found.within_targets > 0.95


def test_streams_keep_their_itl_when_several_ranks_load_the_experts_at_once():
    streams = [Arrival(0.1 * rank, 10, 3000) for rank in range(4)]
    bursts = [Arrival(5 * prompts, 4000, 1) for prompts in (1, 2, 3, 4) for _ in range(prompts)]
    found = simulate(fleet(shared_token=1e-4), streams + bursts)
    assert found.long_gaps == 0 and found.longest_gap.p99 > 0.085


@pytest.mark.parametrize(
    ("prompts", "tokens"),
    [([(0, 5000), (9000, 5000)], 1000), ([(0, 600), (9000, 5000)], 600), ([(0, 40), (9000, 5000)], 100)],
)
def test_a_deep_prompt_shortens_only_a_step_that_reaches_it(prompts, tokens):
    assert chunk_in_order(prompts, lambda depth: 100 if depth else 1000) == tokens
