"""An image of three tiles, on two encoders and with partial prefill, against plain vLLM."""

import pytest

from tests.support.media import ask, image, tokens
from tests.support.parity import pair
from tests.support.servers import CPU_FLAGS, SMOLVLM

pytestmark = pytest.mark.full

TILES, WIDE = 3, (128, 64)  # two tiles side by side, and one of the whole image
ENGINE = CPU_FLAGS | {"mm_processor_kwargs": {"size": {"longest_edge": 1024}}}


@pytest.fixture(scope="module")
def servers(cluster):
    args = {"routing": {"split": "auto"}, "targets": {"first_token": 600, "token_gap": 5}}
    args["encoder"] = {"replicas": 2, "resources": {"memory": 1 << 30}}  # so that four workers fit a small machine
    with pair(cluster, SMOLVLM, ENGINE, {"enable_prompt_tokens_details": True}, **args) as servers:
        servers.complete(tokens(0, 200))  # a head is sent only if the measured speeds say that it is worth a step
        yield servers


@pytest.fixture(autouse=True)
def nothing_stays_held(servers):
    yield
    servers.split.wait_until_idle(timeout=30)


def stages(trace, name):
    return [stage for stage in trace["stages"] if stage["name"] == name]


def assert_spread_and_overlapped(trace, head_on):
    encodes, (head, *_) = stages(trace, "encode"), stages(trace, "prefill")
    assert len(encodes) == TILES and len(trace["route"]["encode"]) == 2, trace
    assert head["worker"] == head_on and head["start_ms"] < max(stage["end_ms"] for stage in encodes), trace
    assert (trace["media_encoded"], trace["media_reused"], trace["recomputes"], trace["attempts"]) == (1, 0, 0, 1)


def local_hits(servers, worker):
    """The tokens that a worker's engine has found in its own prefix cache."""
    lines = servers.split.http.get("/metrics").text.splitlines()
    hits = [line for line in lines if line.startswith("vllm:prefix_cache_hits_total") and f'"{worker}"' in line]
    return sum(float(line.split()[-1]) for line in hits)


def test_an_idle_worker_starts_on_the_first_tiles_and_usage_does_not_count_them_as_cached(servers):
    answer, trace = servers.chat(ask(image(1, WIDE), "What colours do you see?"), top_logprobs=3)
    assert_spread_and_overlapped(trace, head_on=(worker := trace["route"]["prefill"] or trace["route"]["decode"]))
    assert answer["usage"]["prompt_tokens_details"]["cached_tokens"] == trace["cached_tokens"] == 0
    assert local_hits(servers, worker) >= 64


def test_an_image_is_reused_as_one_item_also_by_its_uuid(servers):
    named = image(1, WIDE) | {"uuid": "one"}
    _, trace = servers.chat(ask("Look:", named, "What is it?"))
    assert (trace["media_encoded"], trace["media_reused"], stages(trace, "encode")) == (0, 1, [])
    _, trace = servers.chat(ask("Look:", named | {"image_url": None}, "And now?"))
    assert (trace["media_encoded"], trace["media_reused"], trace["recomputes"]) == (0, 1, 0)
    assert trace["cached_tokens"] >= TILES * 64


def test_prefill_starts_on_the_first_tiles_and_then_hands_off(servers):
    options = {"model": SMOLVLM, "max_tokens": 1000, "stream": True, "extra_body": {"ignore_eos": True}}
    with servers.split.openai.completions.create(prompt=tokens(1, 4), **options) as keeps_decode_busy:
        next(keeps_decode_busy)
        answer, trace = servers.chat(ask("Describe this.", image(2, WIDE)), top_logprobs=3)
    assert_spread_and_overlapped(trace, head_on=trace["route"]["prefill"])
    assert (trace["cached_tokens"], trace["kv_tokens_transferred"]) == (0, answer["usage"]["prompt_tokens"] - 1)
    assert local_hits(servers, trace["route"]["prefill"]) >= 64
