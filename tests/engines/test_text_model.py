"""A text-only model on two prefill workers, two decode workers and two proxies."""

from functools import partial

import pytest

from tests.support.checkpoints import checkpoint
from tests.support.media import tokens
from tests.support.parity import assert_split, pair
from tests.support.servers import CPU_FLAGS, eventually


@pytest.fixture(scope="module")
def servers(cluster):
    two = {role: {"replicas": 2} for role in ("prefill", "decode", "proxy")}
    with pair(cluster, checkpoint("llama"), CPU_FLAGS, {"enable_prompt_tokens_details": True}, **two) as servers:
        eventually(lambda: all(servers.split.healthy() for _ in range(20)))
        yield servers


def test_a_text_model_gets_no_encoder(servers):
    assert sorted(worker["role"] for worker in servers.split.status()["workers"]) == ["decode"] * 2 + ["prefill"] * 2


def test_every_prefill_worker_hands_over_to_every_decode_worker(servers):
    pairs = set()
    for batch in range(4):
        for _, trace in servers.at_once([partial(servers.complete, tokens([batch, n], 60 + n)) for n in range(10)]):
            assert_split(trace)
            pairs.add((trace["route"]["prefill"], trace["route"]["decode"]))
    assert len(pairs) == 4
    servers.split.wait_until_idle()


def test_transferred_tokens_are_not_billed_as_cached(servers):
    answer, trace = servers.complete(tokens(99, 96))
    assert_split(trace)
    assert answer["usage"]["prompt_tokens_details"]["cached_tokens"] == 0


def test_workers_do_not_draw_the_same_samples(servers):
    options = {"model": servers.split.model, "prompt": "a b", "max_tokens": 8, "temperature": 1, "n": 8}
    assert len({choice.text for choice in servers.split.openai.completions.create(**options).choices}) == 8
