"""Sampling, seeds and grammars with each kind of speculative decoding that vLLM runs on a CPU.

Plain vLLM samples wrongly there once it has drafts, so the references are `transformers` and an engine without drafts.
"""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.add_ons import FEW, speculative_config
from tests.support.checkpoints import checkpoint
from tests.support.exact import Exact
from tests.support.media import IDS, tokens
from tests.support.parity import Pair, assert_split
from tests.support.servers import CPU_FLAGS, eventually, plain

pytestmark = pytest.mark.full

ENGINE = CPU_FLAGS | {"max_num_batched_tokens": 100, "max_num_seqs": 16}
PATTERNS = [r"(ab|cd){12}!", r"[a-z ]{40}!"]  # n-grams recur in the first, and many random drafts fit the second


@pytest.fixture(scope="module")
def exact():
    return Exact(checkpoint("llama"))


@pytest.fixture(scope="module")
def reference():
    with plain(checkpoint("llama"), CPU_FLAGS) as reference:
        yield reference


@pytest.fixture(scope="module", params=["ngram", "eagle3", "draft_model", "medusa", "eagle"])
def servers(request, cluster, reference, tmp_path_factory):
    drafts = {"speculative_config": speculative_config(request.param, tmp_path_factory.mktemp("drafts") / "model")}
    with cluster.split(reference.model, engine=ENGINE | drafts) as split:
        yield Pair(split, reference.wait())
        split.wait_until_idle()


def complete(server, prompt, **options):
    body = {"model": server.model, "prompt": prompt, "max_tokens": 16, "logprobs": 0} | IDS | options
    answer = server.http.post("/v1/completions", json=body).raise_for_status().json()
    return answer["choices"][0], server.trace(answer["id"])


def split_answers(servers, requests):
    """Sends them all at once, so that steps mix requests of different options, with drafts and without."""

    def send(request):
        choice, trace = complete(servers.split, **request)
        assert_split(trace)
        return choice

    before = drafted(servers.split)
    with ThreadPoolExecutor(8) as threads:
        choices = list(threads.map(send, requests))
    eventually(lambda: drafted(servers.split) > before, timeout=10)
    return choices


def drafted(server):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    samples = [sample for family in families for sample in family.samples]
    return sum(sample.value for sample in samples if sample.name == "vllm:spec_decode_num_draft_tokens_total")


def among_few(number, length=40, **options):
    return {"prompt": [FEW[token % 3] for token in tokens(number, length)], "allowed_token_ids": FEW} | options


@pytest.mark.parametrize("options", [{}, {"temperature": 0.6, "top_k": 5}, {"top_p": 0.5, "presence_penalty": 1}])
def test_a_seeds_first_token_is_that_of_an_engine_without_drafts(servers, options):
    for seed in range(5):
        sampling = {"temperature": 1, "seed": seed} | options
        assert_split(servers.complete(tokens([seed, *map(len, options)], 30), max_tokens=1, extra_body=sampling)[1])


def test_top_k_and_top_p_hold_for_drafts(servers, exact):
    limits = [({"temperature": 0}, 1), ({"top_k": 1}, 1), ({"top_p": 0.01}, 1), ({"top_k": 2, "temperature": 2}, 2)]
    requests = [among_few(n, **{"temperature": 1} | options) for n, (options, _) in enumerate(limits * 2)]
    for request, (_, best), choice in zip(requests, limits * 2, split_answers(servers, requests), strict=True):
        prompt, answer = request["prompt"], choice["token_ids"]
        exact.assert_scores(prompt, answer, choice["logprobs"]["token_logprobs"])
        allowed = exact.logprobs(prompt, answer)[:, FEW].topk(best).indices.tolist()
        assert all(FEW.index(token) in row for token, row in zip(answer, allowed, strict=True))


@pytest.mark.parametrize("temperature", [0.3, 2])
def test_tokens_are_drawn_at_the_temperature_that_was_asked_for(servers, exact, temperature):
    """Counts how often the likeliest token was drawn. The count must be within four deviations of its mean."""
    requests = [among_few(seed, temperature=temperature, seed=seed, max_tokens=40) for seed in range(8)]
    count = mean = variance = 0
    for request, choice in zip(requests, split_answers(servers, requests), strict=True):
        answer = choice["token_ids"]
        chance, likeliest = (exact.logprobs(request["prompt"], answer)[:, FEW] / temperature).softmax(-1).max(-1)
        count += sum(token == FEW[index] for token, index in zip(answer, likeliest, strict=True))
        mean, variance = mean + chance.sum(), variance + (chance * (1 - chance)).sum()
    assert abs(count - mean) < 4 * variance.sqrt()


def test_a_seed_gives_the_same_answer_split_and_whole(servers):
    """A request for the prompt's logprobs runs whole. The longest prompt takes three steps there."""
    for seed, length in enumerate((3, 4, 5, 6, 33, 250)):
        request = among_few(100 + seed, length, temperature=0.8, seed=seed)
        whole, trace = complete(servers.split, **request, prompt_logprobs=0, cache_salt="whole")
        assert (trace["route"]["prefill"], trace["attempts"]) == (None, 1)
        assert split_answers(servers, [request])[0]["token_ids"] == whole["token_ids"]


def test_grammars_hold(servers):
    prompt = "abcdababcdcdabcd" * 3
    grammars = [{"structured_outputs": {"regex": pattern}, "ignore_eos": False} for pattern in PATTERNS]
    samplings = [{"temperature": 0}, {"temperature": 1}, {"temperature": 0.7, "top_k": 3, "seed": 1}]
    requests = [{"prompt": prompt, "max_tokens": 60} | grammar | each for grammar in grammars for each in samplings]
    for request, choice in zip(requests, split_answers(servers, requests), strict=True):
        assert re.fullmatch(request["structured_outputs"]["regex"], choice["text"])
        assert choice["finish_reason"] == "stop"
    for seed, grammar in enumerate(grammars):
        assert_split(servers.complete(f"Say {seed}: {prompt}", max_tokens=60, logprobs=None, extra_body=grammar)[1])
        first = {"max_tokens": 1, "logprobs": None, "temperature": 1, "seed": seed}
        assert_split(servers.complete(f"{seed}: {prompt}", **first, extra_body=grammar)[1])
