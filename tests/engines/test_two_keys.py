"""With two API keys, real engines and pools serve each key from its own entries, through either proxy replica."""

import pytest

from tests.support.checkpoints import checkpoint
from tests.support.media import ask, image, tokens
from tests.support.parity import assert_same, assert_split
from tests.support.servers import CPU_FLAGS, Split

pytestmark = pytest.mark.full
KEYS = ["sk-one", "sk-two"]
OPTIONS = {"max_tokens": 4, "temperature": 0}
TRIES = 8  # Serve chooses one of the two replicas at random


@pytest.fixture(scope="module")
def clients(cluster):
    api = {"api_key": KEYS, "enable_prompt_tokens_details": True}
    with cluster.split(checkpoint("qwen_vl"), engine=CPU_FLAGS, api=api, proxy={"replicas": 2}) as split:
        yield [Split(split.url, split.model, key) for key in KEYS]


def send(client, path, **body):
    """Returns the answer's choices and the trace, whose count of cached tokens must be that of `usage`."""
    answer = client.http.post(path, json=OPTIONS | body).raise_for_status().json()
    trace = client.trace(answer["id"])
    assert answer["usage"]["prompt_tokens_details"]["cached_tokens"] == trace["cached_tokens"]
    return answer["choices"], trace


def chat(client, part, **options):
    return send(client, "/v1/chat/completions", messages=ask(part, "What is it?"), logprobs=True, **options)


def small_image(seed, **fields):
    return image(seed, (256, 256)) | fields


def bare(uuid):
    return {"type": "image_url", "image_url": None, "uuid": uuid}


def test_a_prompt_is_cached_only_for_the_key_that_sent_it(clients):
    for client in clients:
        for cached in (0, 96):
            _, trace = send(client, "/v1/completions", prompt=tokens(1, 100))
            assert_split(trace)
            assert trace["cached_tokens"] == cached and trace["pool_tokens"] <= cached


def test_each_key_has_its_image_encoded_once(clients):
    for client in clients:
        _, first = chat(client, small_image(1))
        assert_split(first, encoded=1)
        _, again = chat(client, small_image(1))
        assert_split(again, reused=1)
        assert (first["cached_tokens"], first["pool_tokens"], again["cached_tokens"]) == (0, 0, 64)


def test_a_uuid_shows_each_key_its_own_image_on_every_replica(clients):
    one, two = clients
    of_one, _ = chat(one, small_image(2, uuid="photo"))
    for client, salt in [(two, None), (one, "other")] * TRIES:
        reply = client.http.post("/v1/chat/completions", json={"messages": ask(bare("photo")), "cache_salt": salt})
        assert reply.status_code == 400 and "Cache miss" in reply.text

    of_two, trace = chat(two, small_image(3, uuid="photo"))
    assert_split(trace, encoded=1)
    assert_same(of_two, chat(two, small_image(3), cache_salt="uncached")[0])
    assert of_two[0]["message"] != of_one[0]["message"]
    for client, expected in [(one, of_one), (two, of_two)] * TRIES:
        choices, trace = chat(client, bare("photo"))
        assert_same(choices, expected)
        assert_split(trace, reused=1)


def test_a_uuid_that_comes_with_another_image_changes_on_every_replica(clients):
    for seed in (4, 5, 6):
        expected, trace = chat(clients[0], small_image(seed, uuid="camera"))
        assert_split(trace, encoded=1)
        for _ in range(TRIES):
            choices, trace = chat(clients[0], bare("camera"))
            assert_same(choices, expected)
            assert_split(trace, reused=1)
