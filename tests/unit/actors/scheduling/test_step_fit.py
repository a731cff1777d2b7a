import random

import pytest
from msgspec.structs import replace

from ray_epd.actors.scheduling.meter import Meter
from ray_epd.connectors.messages import Copied
from ray_epd.connectors.step_time import GAP_SHARE, Speeds, Work, attention_pairs

TRUE = Speeds(step=0.012, stream=5e-5, context=6e-8, token=7e-5, pair=2e-9, embedding=4e-5, link=2.5e-11)


def random_work(rng):
    streams, tokens = rng.randrange(1, 200), rng.choice([0, 0, rng.randrange(64, 8000)])
    embeddings = rng.choice([0, 0, 0, 2000]) if tokens else 0
    return Work(
        streams, streams * rng.randrange(100, 8000), tokens, tokens * rng.randrange(tokens + 1, 30_000), embeddings
    )


@pytest.mark.parametrize("seed", range(3))
def test_the_fit_predicts_new_steps_despite_noise_and_stalls(seed):
    rng, meter = random.Random(seed), Meter()
    for work in (random_work(rng) for _ in range(3000)):
        meter.stepped([(work, TRUE.seconds(work) * rng.uniform(0.95, 1.05) + 20 * (rng.random() < 0.02))])
    errors = [meter.speeds.seconds(work) / TRUE.seconds(work) - 1 for work in (random_work(rng) for _ in range(100))]
    assert max(map(abs, errors)) < 0.1 and meter.speeds.guessed == ("link",)


def test_many_decode_steps_do_not_drown_one_prompt_and_a_slower_engine_is_noticed():
    meter, prompt, stream = Meter(), Work(tokens=1000), Work(streams=1, context=100)
    meter.stepped([(prompt, 0.11), *[(stream, 0.01)] * 10_000])
    assert meter.speeds.seconds(prompt) == pytest.approx(0.11)
    meter.stepped([(stream, 0.03)] * 7)
    assert meter.speeds.seconds(stream) == pytest.approx(0.03)


def test_a_peers_speeds_stand_in_only_for_work_that_the_worker_has_not_had():
    meter = Meter()
    meter.stepped([(Work(streams=1), 0.5)])
    meter.assume(TRUE)
    assert (meter.speeds.step, meter.speeds.token, meter.speeds.link) == (pytest.approx(0.5), TRUE.token, TRUE.link)
    assert meter.speeds.guessed == ("prompts", "media", "link")


@pytest.mark.parametrize("seed", range(3))
def test_an_encoder_s_batch_is_shared_among_its_jobs(seed):
    rng, meter, now = random.Random(seed), Meter(), 0.0
    for _ in range(50):
        sizes, began = [rng.choice([300, 2000]) for _ in range(rng.randint(1, 8))], now + rng.choice([-0.01, 0.5])
        now = max(now, began) + sum(sizes) * TRUE.embedding
        for size in sizes:
            meter.encoded(began, now := now + 1e-4, size)
        assert meter.speeds.embedding == pytest.approx(TRUE.embedding, rel=0.05)


def test_a_worker_that_has_had_only_short_prompts_keeps_what_its_peers_know_of_long_ones():
    (meter := Meter()).assume(TRUE)
    short = Work(tokens=500, pairs=500**2 // 2)
    meter.stepped([(short, TRUE.seconds(short))])
    assert meter.speeds.prompt_seconds(100_000) == pytest.approx(TRUE.prompt_seconds(100_000), rel=0.01)


def test_a_fast_link_that_was_congested_is_tried_again():
    meter = Meter()
    meter.crossed(0.01, 400_000_000)
    for _ in range(30):
        meter.crossed(0.2, 400_000_000)
    assert meter.speeds.link == pytest.approx(5e-10, rel=0.1)
    meter.stepped([(Work(tokens=2000), 0.05)] * 100)
    assert meter.speeds.link == pytest.approx(2.5e-11)


def test_slow_saves_do_not_rule_out_loads():
    meter = Meter()
    for _ in range(30):
        meter.saved(Copied(nbytes=1_500_000, seconds=0.06))
    assert meter.speeds.copy == Speeds().copy


@pytest.mark.parametrize("record", [Meter.saved, Meter.loaded])
def test_a_copy_is_not_charged_the_step_that_it_waited_for(record):
    record(meter := Meter(), Copied(nbytes=1_000_000_000, seconds=0.22, waited=0.2))
    assert meter.speeds.copy == pytest.approx(2e-11)


def test_a_pool_whose_loads_were_slow_is_tried_again():
    meter = Meter()
    for _ in range(30):
        meter.loaded(Copied(nbytes=2_000_000, seconds=0.2))
    assert meter.speeds.copy == pytest.approx(1e-7, rel=0.2)
    meter.stepped([(Work(tokens=2000), 0.05)] * 100)
    assert meter.speeds.copy == Speeds().copy


@pytest.mark.parametrize("depth", [0, 3000, 100_000])
@pytest.mark.parametrize("token", [7e-5, 6e-6], ids=["a dense model", "a model with few active experts"])
@pytest.mark.parametrize("pair", [0.0, 2e-9])
def test_a_chunk_fills_a_step_up_to_its_share_of_the_gap(depth, token, pair):
    speeds = replace(TRUE, token=token, pair=pair)
    chunk = speeds.chunk(0.1, 50, 100_000, depth)
    step = Work(50, 100_000, chunk, attention_pairs(chunk, depth + chunk))
    assert speeds.seconds(step) == pytest.approx(GAP_SHARE * 0.1, rel=0.01)


def test_prompts_go_on_even_if_the_target_cannot_be_met():
    assert TRUE.chunk(0.001, 50, 100_000, 0) * TRUE.token >= 0.4 * TRUE.step_seconds(50, 100_000)


def test_a_chunk_leaves_room_for_the_images_that_it_touches_and_for_no_further_one():
    image, beside = 1000, (0.1, 50, 100_000, 0)
    chunk = TRUE.chunk(*beside, [image] * 8)
    assert TRUE.embeddings_beside(chunk, *beside) == pytest.approx(chunk + image, abs=5)
    assert TRUE.embeddings_beside(TRUE.chunk(*beside, [100]), *beside) >= 100


def test_one_slow_step_without_a_prompt_does_not_make_prompts_seem_free():
    """These are the steps of a real prefill worker on a CPU, where a token takes about 2 ms."""
    meter, prompts = Meter(), [(32, 0.098), (35, 0.198), (63, 0.146), (64, 0.163), (128, 0.236), (128, 0.322)]
    meter.stepped([(Work(1, 1), 0.327), *((Work(tokens=n, pairs=n * n // 2), took) for n, took in prompts)])
    assert meter.speeds.step <= 0.098 and meter.speeds.prompt_seconds(128) > 0.1
