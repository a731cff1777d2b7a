"""A real vision model: the split server against plain vLLM."""

import asyncio
import json
from functools import partial
from itertools import count

import pytest

from ray_epd.app import connect
from tests.support import sabotage
from tests.support.faults import stream
from tests.support.media import IDS, ask, image, tokens
from tests.support.parity import assert_same, assert_split, pair
from tests.support.servers import SMOLVLM, SMOLVLM_FLAGS, eventually
from tests.support.verify import failures, verify

CHUNK = 128
WEATHER = {
    "name": "weather",
    "parameters": {"type": "object", "properties": {"unit": {"enum": ["C", "F"]}}, "required": ["unit"]},
}


@pytest.fixture(scope="module")
def servers(cluster):
    engine = SMOLVLM_FLAGS | {"max_num_batched_tokens": CHUNK, "max_num_seqs": 16}
    api = {"enable_auto_tool_choice": True, "tool_call_parser": "hermes"}
    with pair(cluster, SMOLVLM, engine, api, decode={"engine": sabotage.ENGINE}) as servers:
        yield servers


@pytest.fixture(autouse=True)
def nothing_stays_held(servers):
    yield
    servers.split.wait_until_idle()


def test_an_image_passes_through_all_three_stages(servers):
    answer, trace = servers.chat(ask(image(1), "What colours do you see?"), max_tokens=12, top_logprobs=3)
    assert_split(trace, encoded=1)
    assert trace["route"]["encode"] == [servers.split.workers("encoder")[0]["id"]]
    assert trace["kv_tokens_transferred"] == answer["usage"]["prompt_tokens"] - 1
    assert trace["kv_bytes"] == 3 * 32 * 30 * 3 * 2 * 64 * 4  # pages, tokens, layers, heads, K and V, head size, bytes
    assert trace["cached_tokens"] == 0
    ends = {stage["name"]: stage["end_ms"] for stage in trace["stages"]}
    assert ends["encode"] <= ends["prefill"] <= ends["transfer"] <= ends["decode"]
    assert "colours" not in json.dumps(trace)


def test_an_image_is_encoded_once_however_many_ask(servers):
    questions = [partial(servers.chat, ask(f"Question {n}:", image(2))) for n in range(3)]
    traces = [trace for _, trace in [*servers.at_once(questions[:2]), questions[2]()]]
    assert sorted(trace["media_encoded"] for trace in traces) == [0, 0, 1]
    for trace in traces:
        assert_split(trace, encoded=trace["media_encoded"], reused=1 - trace["media_encoded"])


def test_kv_moves_while_prefill_still_runs(servers):
    _, trace = servers.complete(tokens(4, 4 * CHUNK + 1))
    assert_split(trace)
    stages = {stage["name"]: stage for stage in trace["stages"]}
    assert stages["transfer"]["start_ms"] < stages["prefill"]["end_ms"] < stages["transfer"]["end_ms"]
    assert trace["kv_bytes"] == 4 * CHUNK * 30 * 3 * 2 * 64 * 4


@pytest.mark.parametrize("length", [2, 31, 32, 33, 34, 64, 65, CHUNK + 1, 2 * CHUNK + 7])
def test_prompts_around_block_and_chunk_edges(servers, length):
    _, trace = servers.complete(tokens(length, length))
    assert_split(trace)
    assert trace["kv_tokens_transferred"] == length - 1


@pytest.mark.parametrize(
    ("prompt", "options", "reason"),
    [([500], {}, "one token"), (tokens(3, 40), {"echo": True}, "every prompt token")],
)
def test_what_cannot_be_split_runs_whole(servers, prompt, options, reason):
    _, trace = servers.complete(prompt, **options)
    assert reason in trace["reason"]
    assert (trace["route"]["prefill"], trace["recomputes"]) == (None, 0)


def test_only_pages_that_decode_lacks_are_moved(servers):
    shared = tokens(4, 70)
    servers.complete(shared)
    _, trace = servers.complete(shared + tokens(5, 30))
    assert_split(trace)
    assert (trace["cached_tokens"], trace["kv_tokens_transferred"]) == (64, 99 - 64)


def test_prefill_loads_what_decode_generated_in_the_turn_before(servers):
    answer, _ = servers.complete(prompt := tokens(13, 50), max_tokens=20, extra_body=IDS)
    servers.split.wait_until_saved()
    _, trace = servers.complete(prompt + answer["choices"][0]["token_ids"] + tokens(14, 10))
    assert_split(trace)
    assert (trace["cached_tokens"], trace["pool_tokens"]) == (64, 32)


def test_many_at_once(servers):
    for _, trace in servers.at_once([partial(servers.complete, tokens([6, n], 5 + 7 * n)) for n in range(12)]):
        assert_split(trace)


@pytest.mark.parametrize(
    "options",
    [
        {"n": 3, "temperature": 1.0, "seed": 7},
        {"temperature": 0.8, "top_p": 0.9, "seed": 8, "frequency_penalty": 1.0, "presence_penalty": 0.5},
        {"stop": ["e"], "max_tokens": 30},
        {"max_tokens": 1},
        {"logit_bias": {"49279": 100}, "extra_body": {"min_tokens": 4}},
        {"extra_body": {"structured_outputs": {"regex": "[0-9]{3}-[a-c]{2}"}}},
        {"response_format": {"type": "json_schema", "json_schema": {"name": "w", "schema": WEATHER["parameters"]}}},
        {
            "tools": [{"type": "function", "function": WEATHER}],
            "tool_choice": {"type": "function", "function": {"name": "weather"}},
            "max_tokens": 16,
        },
    ],
    ids="-".join,
)
def test_sampling_options(servers, options, request):
    _, trace = servers.chat(ask(f"{request.node.callspec.id[:24]}: how is the weather?"), **options)
    assert_split(trace)


def test_a_stream_with_an_image(servers):
    messages, options = ask("Describe", image(3)), {"max_tokens": 8, "temperature": 0}
    assert_split(servers.same(lambda server: stream(server, messages, options, []))[1], encoded=1)


def test_several_prompts_share_one_trace(servers):
    _, trace = servers.complete([tokens(9, 10), tokens(10, 20)])
    assert_split(trace)
    assert trace["kv_tokens_transferred"] == 9 + 19


def test_an_assistant_item_without_content_is_answered(servers):
    """Plain vLLM answers 500."""
    empty = {"type": "message", "id": "m", "role": "assistant", "status": "completed", "content": []}
    body = {"model": servers.split.model, "input": [empty], "max_output_tokens": 2}
    assert servers.split.http.post("/v1/responses", json=body).raise_for_status().json()["usage"]["output_tokens"]


def test_responses(servers):
    def respond(server):
        options = {"model": server.model, "max_output_tokens": 6, "temperature": 0}
        return server.openai.responses.create(input="Name a fruit.", **options).to_dict()

    assert_split(servers.same(respond)[1])


def test_anthropic_messages(servers):
    body = {"model": SMOLVLM, "max_tokens": 6, "temperature": 0, "messages": ask("Name a river.")}
    assert_split(servers.same(lambda server: server.http.post("/v1/messages", json=body).json())[1])


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/v1/completions", {"prompt": "a", "model": "another"}),
        ("/v1/completions", {"prompt": tokens(11, 1100)}),
        ("/v1/completions", {"prompt": "a", "max_tokens": 5000}),
        ("/v1/completions", {"prompt": ""}),
        ("/v1/completions", {"prompt": [10**7]}),
        ("/v1/completions", {"prompt": "a", "temperature": -1}),
        ("/v1/completions", {"prompt": "a", "logprobs": 500}),
        ("/v1/completions", {"prompt": "a", "structured_outputs": {"regex": "(("}}),
        ("/v1/chat/completions", {}),
        ("/v1/chat/completions", {"messages": ask({"type": "image_embeds", "image_embeds": "AAAA"})}),
        ("/v1/nothing", {}),
    ],
)
def test_bad_requests_get_the_same_error(servers, route, body):
    ours, theirs = servers.both(lambda server: server.http.post(route, json=body))
    assert 400 <= ours.status_code == theirs.status_code
    assert_same(ours.json(), theirs.json())


def test_a_broken_image_gets_the_same_status_and_is_named(servers):
    broken = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    ours, theirs = servers.both(lambda server: server.http.post("/v1/chat/completions", json={"messages": ask(broken)}))
    assert ours.status_code == theirs.status_code == 400 and "image 1" in ours.text


def test_tokenize(servers):
    ours, theirs = servers.both(lambda server: server.http.post("/tokenize", json={"prompt": "Count me."}).json())
    assert ours == theirs and ours["count"] > 0


@pytest.mark.parametrize(
    ("route", "body", "status", "name"),
    [
        ("/scale_elastic_ep", {"new_data_parallel_size": 2}, 501, "/scale_elastic_ep"),
        ("/v1/load_lora_adapter", {}, 501, "lora_modules"),
        ("/v1/completions", {"prompt": "a", "stream": True, "kv_transfer_params": {"a": 1}}, 400, "kv_transfer_params"),
        ("/v1/completions", {"prompt": "a", "vllm_xargs": {"ec_transfer_params": "a"}}, 400, "ec_transfer_params"),
        ("/v1/completions", {"prompt": "a", "vllm_xargs": {"kv_transfer_params": 1}}, 400, "kv_transfer_params"),
    ],
)
def test_what_a_fleet_cannot_honour_is_refused_by_name(servers, route, body, status, name):
    response = servers.split.http.post(route, json=body)
    assert response.status_code == status and name in response.json()["error"]["message"]


def test_each_worker_has_a_readable_name_and_its_own_placement_group(servers, cluster):
    actors = {a["name"]: a for a in cluster.listing("actors") if a["state"] == "ALIVE"}
    status = servers.split.status()
    ours = [actors[f"epd/{worker['id']}"] for worker in status["workers"]]
    assert {actor["class_name"] for actor in ours} == {"EncoderWorker", "PrefillWorker", "DecodeWorker"}
    assert [actor["pid"] for actor in ours] == [worker["pid"] for worker in status["workers"]]
    assert len({actor["placement_group_id"] for actor in ours}) == 3
    assert [actors[f"epd/{c['id']}"]["class_name"] for c in status["connectors"]] == ["Connector"]
    assert servers.split.http.get("/epd/requests/unknown").status_code == 404


@pytest.mark.full
@pytest.mark.parametrize(
    ("role", "chat", "tokens"),
    [
        ("encoder", lambda n: ask(image([20, n]), "What is it?"), 2),
        ("prefill", lambda n: ask(f"{n}: tell a long story about the sea. " * 80), 2),
        ("decode", lambda n: ask(f"{n}: tell a story."), 900),
    ],
    ids=["images", "long prompts", "long answers"],
)
def test_a_flood_names_its_stage_as_the_bottleneck(servers, role, chat, tokens):
    epd, serials = connect(servers.split.url), count()

    async def client():  # it keeps asking, since a fast machine answers one round before a verdict forms
        while True:
            await epd.achat(chat(next(serials)), max_tokens=tokens, ignore_eos=True)

    async def flood():
        clients = [asyncio.create_task(client()) for _ in range(8)]
        found = await asyncio.to_thread(eventually, lambda: epd.status()["bottleneck"], 60, 0.5)
        assert not any(task.done() for task in clients)
        return found

    eventually(lambda: not epd.status()["bottleneck"])
    found = asyncio.run(flood())
    assert (found["role"], found["command"]) == (role, f"epd scale --{role} 2")
    servers.split.wait_until_idle(timeout=60)


def test_one_corrupt_page_fails_the_comparison(servers, cluster):
    with sabotage.sabotage(cluster, "corrupt"), pytest.raises(AssertionError, match=r"response\.choices"):
        servers.complete(tokens(12, 70))


@pytest.mark.full
def test_verify_passes_and_finds_one_corrupt_page_in_a_real_model(servers, cluster):
    report = verify(servers.split.url)
    assert (failures(report), report["skipped"]) == ([], [])
    with sabotage.sabotage(cluster, "corrupt"):
        failed = {check["name"]: check["workers"] for check in failures(verify(servers.split.url))}
    assert failed["short prompt"] == [servers.split.workers(role)[0]["id"] for role in ("prefill", "decode")]
