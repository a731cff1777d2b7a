"""Large, odd and random bodies, through vLLM's own API layer."""

import json
import re

import pytest

from tests.support.fuzzing import fuzz

pytestmark = pytest.mark.ci
CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
QUESTION = {"role": "user", "content": "Gr\xfc\xdfe \u2200"}


def mistakes(reply):
    assert reply.status_code == 400
    return int(re.match(r"\d*", reply.json()["error"]["message"])[0] or 0)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, {"messages": [{}] * 50_000}),
        (CHAT, {"messages": [QUESTION], "tools": [0] * 50_000}),
        (CHAT + "/batch", {"messages": [[{}] * 200] * 200}),
        (TEXT, {"prompt": "a", "logit_bias": dict.fromkeys(range(50_000), "x")}),
        ("/invocations", {"messages": [{}] * 50_000}),
        ("/tokenize", {"messages": [{}] * 500}),
        ("/v1/responses", {"input": [{}] * 50_000}),
        ("/v1/messages", {"model": "", "max_tokens": 1, "messages": [{"role": "user", "content": [{}] * 50_000}]}),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_long_list_is_checked_only_up_to_its_first_bad_entry(lone, path, body):
    assert mistakes(lone.http.post(path, json=body)) < 500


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


def test_an_error_quotes_only_a_little_of_the_request(lone):
    for model in ("/a" * 5000, "a" * 1_000_000):
        reply = lone.http.post(TEXT, json={"prompt": "a", "model": model})
        assert reply.status_code == 404 and "does not exist" in reply.text
        assert len(reply.text) < 20_000 and "/a" * 20 not in reply.text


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
