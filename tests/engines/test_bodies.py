"""Large, odd and random bodies, through vLLM's own API layer."""

import json
import re

import pytest
from pydantic import ValidationError

from tests.support.checkpoints import checkpoint
from tests.support.fuzzing import fuzz
from tests.support.lone_proxy import lone_proxy
from tests.support.media import ask, data_url, item, recording

pytestmark = pytest.mark.ci
CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
QUESTION = {"role": "user", "content": "Gr\xfc\xdfe \u2200"}


def mistakes(reply):
    counted = re.match(r"(\d+) validation error", reply.json()["error"]["message"])
    assert reply.status_code == 400 and counted, reply.text[:300]
    return int(counted[1])


def refusal(reply):
    assert reply.status_code == 413, reply.text[:300]
    return reply.json()["error"]["message"]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, {"messages": [{}] * 50_000}),
        (CHAT, {"messages": [QUESTION], "tools": [0] * 50_000}),
        (CHAT + "/batch", {"messages": [[{}] * 200] * 200}),
        (TEXT, {"prompt": "a", "logit_bias": dict.fromkeys(range(50_000), "x")}),
        ("/tokenize", {"messages": [{}] * 500}),
        ("/v1/responses", {"input": [{}] * 50_000}),
        ("/v1/messages", {"model": "", "max_tokens": 1, "messages": [{"role": "user", "content": [{}] * 50_000}]}),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_long_list_is_checked_only_up_to_its_first_bad_entry(lone, path, body):
    assert mistakes(lone.http.post(path, json=body)) < 500


def test_invocations_stops_at_the_first_bad_entry_too(lone):
    """Its answer does not show that, since it goes on to try the body as another kind of request."""
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest

    from ray_epd.app.proxy.vllm_api.patches import validation

    body = {"messages": [{}] * 50_000}
    assert lone.http.post("/invocations", json=body).status_code == 400
    with pytest.raises(ValidationError) as found:
        validation._invocation_adapter(ChatCompletionRequest).validate_python(body)
    assert 0 < found.value.error_count() < 500


def test_a_short_list_has_all_its_mistakes_named(lone):
    one, three = (mistakes(lone.http.post(CHAT, json={"messages": [{}] * count})) for count in (1, 3))
    assert three == 3 * one > 0


@pytest.mark.parametrize("path", [TEXT, "/invocations"])
def test_a_field_that_trips_a_validator_is_the_clients_mistake(lone, path):
    assert lone.http.post(path, json={"prompt": "a", "structured_outputs": [None]}).status_code == 400


def test_long_inputs_that_are_sound_pass(lone):
    assert lone.http.post(TEXT, json={"prompt": [500] * 1_000_000, "truncate_prompt_tokens": 9}).status_code == 200
    schema = {"type": "object", "properties": {name: {"type": "string"} for name in "abcdefghij"}}
    tools = [{"type": "function", "function": {"name": f"f{i}", "parameters": schema}} for i in range(500)]
    parts = {"role": "user", "content": [{"type": "text", "text": "Hello"}]}
    one, many = (
        lone.http.post("/tokenize", json={"messages": [QUESTION, parts] * count, "tools": tools[:count]}).json()
        for count in (1, 2000)
    )
    assert many["tokens"][:10] == one["tokens"][:10] and many["count"] > 1000 * one["count"]


def test_sequences_are_refused_before_a_stream_begins(lone):
    for path in (TEXT, "/invocations"):
        reply = lone.http.post(path, json={"prompt": ["a"] * 16, "n": 16384, "stream": True})
        assert reply.status_code == 413 and "limits.sequences" in reply.text
    assert len(lone.http.post(TEXT, json={"prompt": ["a"] * 16, "n": 16}).json()["choices"]) == 256


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        (TEXT, {"prompt": ["a"] * 1024, "logit_bias": dict.fromkeys(range(49_000), 1)}, "size of the options"),
        (CHAT + "/batch", {"messages": [[QUESTION]] * 1024, "stop": ["a"] * 49_000}, "size of the options"),
        (TEXT, {"prompt": "a", "n": 4096, "vllm_xargs": {"a": "x" * 1_000_000}}, "size of the options"),
        (TEXT, {"prompt": "a", "n": 32, "allowed_token_ids": [500] * 1_000_000}, "`allowed_token_ids`"),
        (TEXT, {"prompt": "a", "structured_outputs": {"regex": "a" * 1_100_000}}, "schema or grammar"),
        (TEXT, {"prompt": "a", "structured_outputs": {"regex": "a" * 1_100_000}, "stream": True}, "schema or grammar"),
        ("/detokenize", {"tokens": [500] * 1_400_000}, "values in the JSON"),
        ("/tokenize", {"prompt": "\U0010fffd" * 350_000}, "number of tokens"),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_work_that_would_hold_the_loop_is_refused(lone, path, body, cause):
    assert cause in (message := refusal(lone.http.post(path, json=body))) and "limits.json_values" in message


def test_a_grammar_is_still_checked_and_tokens_are_still_named(lone):
    def complete(**grammar):
        return lone.http.post(TEXT, json={"prompt": ["a", "b"], "n": 2, "structured_outputs": grammar})

    assert len(complete(choice=["yes", "no"]).json()["choices"]) == 4
    assert len(complete(json={"type": "object"}).json()["choices"]) == 4
    assert complete(regex="(").status_code == 400
    assert "cannot be an empty string" in complete(grammar=" ").text
    named = lone.http.post("/tokenize", json={"prompt": "a b" * 2000, "return_token_strs": True}).json()
    assert len(named["token_strs"]) == named["count"] > 2000


def test_text_is_bounded_in_whichever_field_it_comes(lone):
    text = "a" * 23_000_000
    for path, body in [
        (CHAT, {"messages": [{"role": text, "content": "a"}]}),
        (CHAT, {"messages": [{"role": "assistant", "content": [{"type": "thinking", "thinking": text}]}]}),
        ("/tokenize", {"messages": [{"role": text, "content": "a"}], "chat_template_kwargs": {"tokenize": False}}),
        (TEXT, {"prompt": text, "truncate_prompt_tokens": 9, "stream": True}),
        ("/generative_scoring", {"query": "a", "items": [text], "label_token_ids": [1]}),
    ]:
        assert "tokenizing this much text is over `limits.memory`" in refusal(lone.http.post(path, json=body)), path


def test_an_error_quotes_only_a_little_of_the_request(lone):
    for model in ("/a" * 5000, "/\u0301" * 4000, "a" * 1_000_000):
        reply = lone.http.post(TEXT, json={"prompt": "a", "model": model})
        assert reply.status_code == 404 and "does not exist" in reply.text
        assert len(reply.text) < 20_000
        assert "/" not in model or model[:40] not in reply.json()["error"]["message"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_json_in_another_encoding_is_the_same_request(lone, encoding):
    body, headers = {"messages": [QUESTION]}, {"Content-Type": "application/json"}
    content = json.dumps(body, ensure_ascii=False).encode(encoding)
    reply = lone.http.post("/tokenize", content=content, headers=headers)
    assert reply.json()["tokens"] == lone.http.post("/tokenize", json=body).json()["tokens"]
    assert lone.http.post("/tokenize", content=content[:-1], headers=headers).status_code == 400


def test_our_answers_have_the_cors_headers_of_vllms(lone):
    def cors(method, path, **options):
        headers = {"Origin": "https://a.test"} | (
            {"Access-Control-Request-Method": "POST"} if method == "OPTIONS" else {}
        )
        reply = lone.http.request(method, path, headers=headers, **options)
        return [(name, value) for name, value in reply.headers.multi_items() if re.match("vary|access-control", name)]

    theirs = sorted(cors("GET", "/v1/models"))
    assert theirs == [("access-control-allow-origin", "https://a.test"), ("vary", "Origin")]
    for path in ("/health", "/metrics", "/epd/status", "/epd/requests/none", "/health_generate"):
        assert sorted(cors("GET", path)) == theirs
    assert sorted(cors("POST", TEXT, json={"n": 10**6})) == theirs
    assert theirs[0] in cors("OPTIONS", "/epd/scale")


def test_a_short_run_of_schemathesis_finds_no_500(lone):
    routes = "^/v1/(chat/completions|completions|messages)$|^/inference/v1/generate$|^/(de)?tokenize$"
    answers = fuzz(lone, "--seed", "0", "--phases", "fuzzing", "--max-examples", "15", "--include-path-regex", routes)
    assert [answer for answer in answers if answer["failed"]] == []
    assert sum(answer["status"] == 200 for answer in answers) >= 10


@pytest.mark.full
def test_sequences_count_their_prompts_and_give_back_what_they_no_longer_need():
    engine, environment = {"max_model_len": 8192}, {"VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1"}
    with lone_proxy(checkpoint("qwen_vl"), engine, environment, limits={"memory": "128MiB"}) as proxy:

        def complete(**body):
            return proxy.http.post(TEXT, json={"prompt": [500] * 8000, "max_tokens": 1} | body)

        for stream in (False, True):
            assert "`n` times the prompt's tokens" in refusal(complete(n=4096, stream=stream))
            assert "limits.memory" in refusal(complete(n=1024, stream=stream))
        assert len(complete(n=64).json()["choices"]) == 64
        # Together, the beams of all steps would take 150 MiB.
        assert complete(prompt="a", use_beam_search=True, n=8, max_tokens=300).status_code == 200

        video = item("video", data_url("video/webm", recording("webm", "libvpx")))  # 16 MiB, and as much to process
        chat = {"messages": ask(video), "max_tokens": 4000, "ignore_eos": True, "stream": True}
        with proxy.http.stream("POST", CHAT, json=chat) as streaming:
            assert streaming.status_code == 200, streaming.read()
            assert complete(user="a" * (34 << 20)).status_code == 200  # its three copies take 102 MiB


def test_every_part_of_an_earlier_answer_is_rendered_and_so_is_a_refusal(lone):
    def tokens_of(*parts):
        answer = {"type": "message", "id": "m", "status": "completed", "role": "assistant", "content": parts}
        body = {"input": [answer, {"role": "user", "content": "Why?"}], "max_output_tokens": 2}
        return lone.http.post("/v1/responses", json=body).raise_for_status().json()["usage"]["input_tokens"]

    def text(words):
        return {"type": "output_text", "text": words, "annotations": []}

    assert tokens_of(text("Sorry,"), {"type": "refusal", "refusal": " I cannot."}) == tokens_of(
        text("Sorry, I cannot.")
    )
    assert tokens_of({"type": "refusal", "refusal": "No."}) == tokens_of(text("No.")) > tokens_of()


def test_a_tool_output_in_parts_is_rendered_whether_or_not_it_has_an_id_and_a_status(lone):
    def respond(part, **fields):
        output = {"type": "function_call_output", "call_id": "c", "output": [part]} | fields
        return lone.http.post("/v1/responses", json={"input": [output], "max_output_tokens": 2})

    text, returned = {"type": "input_text", "text": "It is sunny today."}, {"id": "o", "status": "completed"}
    with_id, without = (respond(text, **fields).raise_for_status().json() for fields in (returned, {}))
    assert with_id["usage"]["input_tokens"] == without["usage"]["input_tokens"]
    for empty in ({"type": "input_image", "detail": "auto"}, {"type": "input_file"}):
        assert respond(empty, **returned).status_code in (400, 501)
