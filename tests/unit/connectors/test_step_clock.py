import random

import pytest

from ray_epd.connectors.step_clock import StepClock


@pytest.mark.parametrize("stages", [1, 2, 4])
def test_it_finds_each_step_s_time_whether_the_pipeline_is_full_or_empty(stages):
    rng, clock = random.Random(stages), StepClock(stages)
    free_at, scheduled_at = [0.0] * stages, 0.0
    for _ in range(300):
        scheduled_at += rng.choice([0.001, 0.03, 0.5])
        seconds, reached_at = rng.choice([0.004, 0.08]), scheduled_at
        for stage in range(stages):
            reached_at = free_at[stage] = max(reached_at, free_at[stage]) + seconds
        assert clock.stage_seconds(scheduled_at, reached_at) == pytest.approx(seconds)


def test_a_step_whose_output_was_fetched_late_takes_nothing_from_the_next():
    clock = StepClock(1)
    clock.stage_seconds(0.0, 0.021, at_most=0.006)  # the engine was launching the next one for 20 ms
    assert clock.stage_seconds(0.001, 0.086) == pytest.approx(0.08)
