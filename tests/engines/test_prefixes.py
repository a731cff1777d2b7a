"""Hybrid models, with a state kept only where Marconi says: who hits a prefix, and when."""

import os
import random
from itertools import count
from signal import SIGKILL

import pytest

from tests.support.checkpoints import checkpoint
from tests.support.media import IDS, tokens
from tests.support.parity import assert_same
from tests.support.servers import CPU_FLAGS, eventually
from tests.support.verify import assert_verified

TOOLS_IN_THE_FIRST_TURN = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if loop.first and tools %}{{ tools | tojson }}{% endif %}"
    "{{ m.content }}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
)
API = {
    "chat_template": TOOLS_IN_THE_FIRST_TURN,
    "enable_prompt_tokens_details": True,
    "enable_auto_tool_choice": True,
    "tool_call_parser": "hermes",
}
ENGINE = CPU_FLAGS | {"max_model_len": 2048, "max_num_batched_tokens": 600, "prefix_cache_retention_interval": 0}
SHARED = 1152  # a multiple of both models' blocks, in the second chunk or a later one
_serials = count()


@pytest.fixture(
    scope="module",
    params=[
        # Left to itself, vLLM picks a block of 280 to 544 tokens for it, depending on the CPU.
        pytest.param(("gdn", {"dtype": "bfloat16", "block_size": 576}), id="gdn", marks=pytest.mark.ci),
        pytest.param(("sliding_window", {}), id="sliding-window", marks=pytest.mark.full),
    ],
)
def split(cluster, request):
    model, engine = request.param
    with cluster.split(checkpoint(model), engine=ENGINE | engine, api=API) as split:
        yield split


def words(length):
    return " ".join(random.Random(next(_serials)).choices(["red", "green", "blue", "cat", "dog"], k=length))


def chat(split, system, question=None, **options):
    """The question is long enough for the prompt to end blocks after the system prompt."""
    messages = [{"role": "system", "content": system}, {"role": "user", "content": question or words(600)}]
    answer = split.openai.chat.completions.create(
        model=split.model, messages=messages, max_tokens=5, temperature=0, logprobs=True, top_logprobs=2, **options
    )
    split.wait_until_idle()
    return answer.to_dict(), split.trace(answer.id)


def assert_hit(split, system, role, pool_tokens):
    answer, trace = chat(split, system, question := words(600))
    uncached, _ = chat(split, system, question, extra_body={"cache_salt": str(next(_serials))})
    assert [a["usage"]["prompt_tokens_details"]["cached_tokens"] for a in (answer, uncached)] == [SHARED, 0], trace
    assert (trace["route"]["prefill"] or trace["route"]["decode"]).startswith(role), trace
    assert (trace["cached_tokens"], trace["pool_tokens"], trace["recomputes"]) == (SHARED, pool_tokens, 0), trace
    assert_same(answer["choices"], uncached["choices"])


def test_the_second_chat_hits_the_system_prompt_on_any_worker(split):
    same, other, restarted = systems = [words(SHARED + 5) for _ in range(3)]
    for system in systems:
        assert chat(split, system)[1]["cached_tokens"] == 0
    assert_hit(split, same, "prefill", pool_tokens=0)

    (old,) = split.workers("prefill")
    os.kill(old["pid"], SIGKILL)
    eventually(lambda: old["id"] not in [worker["id"] for worker in split.workers("prefill")])
    assert_hit(split, other, "decode", pool_tokens=SHARED)

    eventually(lambda: [worker["state"] for worker in split.workers("prefill")] == ["ready"], 300)
    assert_hit(split, restarted, "prefill", pool_tokens=SHARED)


@pytest.mark.parametrize("route", ["chat/completions", "messages", "responses"])
def test_a_tool_list_is_kept_at_first_sight(split, route):
    tool, system, schema = {"name": "paint", "description": words(560)}, words(560), {"type": "object"}

    def send():
        turn = {"role": "user", "content": words(600)}
        body = {
            "chat/completions": {
                "messages": [{"role": "system", "content": system}, turn],
                "tools": [{"type": "function", "function": tool | {"parameters": schema}}],
                "max_tokens": 1,
            },
            "messages": {
                "system": system,
                "messages": [turn],
                "tools": [tool | {"input_schema": schema}],
                "max_tokens": 1,
            },
            "responses": {
                "instructions": system,
                "input": [turn],
                "tools": [tool | {"type": "function", "parameters": schema}],
                "max_output_tokens": 1,
            },
        }[route]
        reply = split.http.post(f"/v1/{route}", json=body | {"model": split.model}).raise_for_status()
        return split.trace(reply.json()["id"])["cached_tokens"]

    assert send() == 0 and send() >= SHARED


def complete(split, prompt, **options):
    answer = split.openai.completions.create(model=split.model, prompt=prompt, temperature=0, logprobs=0, **options)
    split.wait_until_saved()
    return answer.to_dict()["choices"][0], split.trace(answer.id)


def test_a_boundary_that_no_template_marks_is_learnt_from_one_miss(split):
    shared = tokens(next(_serials), SHARED + 5)
    traces = [complete(split, shared + tokens([1, n], 600), max_tokens=1)[1] for n in range(3)]
    assert [trace["cached_tokens"] for trace in traces] == [0, 0, SHARED]


def test_the_next_turn_starts_where_decode_stopped(split):
    first, _ = complete(split, prompt := tokens(next(_serials), SHARED - 80), max_tokens=90, extra_body=IDS)
    turn = prompt + first["token_ids"] + tokens(2, 50)
    forced = {"allowed_token_ids": [700]}
    answer, trace = complete(split, turn, max_tokens=4, extra_body=forced)
    assert trace["cached_tokens"] == SHARED and trace["pool_tokens"] > 0, trace
    uncached, _ = complete(split, turn, max_tokens=4, extra_body=forced | {"cache_salt": "other"})
    # In bfloat16, generating a token and reading it as prompt round differently.
    assert_same(answer["logprobs"], uncached["logprobs"], 0.15 if "gdn" in split.model else 1e-3)


def test_verify_moves_the_state_by_hand_off_and_through_the_pool(split):
    assert assert_verified(split)[0] >= {"full page", "several chunks", "cached prefix", "prefix from a pool"}
