import pytest

from ray_epd.actors.scheduling.gang_margin import GangMargin
from ray_epd.connectors.step_time import Speeds, Work, attention_pairs

ALONE, TARGET = Speeds(step=0.007, token=6e-6, pair=1e-9), 0.1


def step(margin, slowdown=1.0):
    """Runs one chunk, whose prompt takes `slowdown` times as long as alone. Returns the step's seconds."""
    tokens = margin.applied_to(ALONE).chunk(TARGET, 0, 0, 0)
    seconds = ALONE.step + slowdown * ALONE.prompt_seconds(tokens)
    margin.stepped([(Work(tokens=tokens, pairs=attention_pairs(tokens, tokens)), seconds)], TARGET)
    return seconds


def test_no_step_misses_the_target_as_more_ranks_get_prompts():
    margin = GangMargin()
    assert max(step(margin, slowdown) for slowdown in (1, 1.15, 1.3, 1.45) for _ in range(500)) < TARGET
    assert step(margin, 1.45) == pytest.approx(0.08, rel=0.07)
    assert step(GangMargin(), 1.45) > TARGET


def test_chunks_grow_back_once_the_other_ranks_are_idle():
    step(margin := GangMargin(), 1.5)
    assert step(margin) < 0.06
    for _ in range(3000):
        step(margin)
    assert margin.applied_to(ALONE) == ALONE


def test_a_stall_shortens_no_chunk():
    step(margin := GangMargin(), 10)
    assert margin.applied_to(ALONE) == ALONE


def test_prompts_keep_most_of_their_time_if_every_step_runs_over():
    margin = GangMargin()
    for _ in range(100):
        margin.stepped([(Work(streams=200), 0.11)], TARGET)
    assert step(margin) - ALONE.step == pytest.approx((0.08 - ALONE.step) * 5 / 8, rel=0.01)
