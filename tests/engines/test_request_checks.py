"""Requests that an engine would die of, or that our wire cannot carry, get a 400 before any stream begins."""

import json

import pytest
import torch

from tests.support.embeddings import packed, prompt_embeds, ready
from tests.support.media import ask, image

pytestmark = pytest.mark.ci
CHAT, GENERATE = "/v1/chat/completions", "/inference/v1/generate"
WIDTH = 256  # the tiny Qwen3-VL's hidden size, and as much again for DeepStack


def post(server, path, body):
    """Not httpx's own JSON, which refuses a lone surrogate."""
    return server.http.post(path, content=json.dumps(body), headers={"Content-Type": "application/json"})


def assert_refused(server, path, body, words):
    for stream in (False, True):
        reply = post(server, path, body | {"stream": stream})
        assert reply.status_code == 400 and words in reply.json()["error"]["message"], reply.text


@pytest.mark.parametrize(
    "parts",
    [
        [ready(torch.ones(4, WIDTH))],
        [ready(torch.ones(4, WIDTH, dtype=torch.bfloat16)), ready(torch.ones(6, WIDTH), (1, 4, 6))],
        [prompt_embeds(torch.ones(3, 128))],
        [ready(torch.ones(4, WIDTH, requires_grad=True)) | {"uuid": "with a gradient"}],
    ],
)
def test_sound_embeddings_pass(lone, parts):
    reply = post(lone, CHAT, {"messages": ask(*parts, "What?"), "stream": True})
    assert reply.status_code == 200 and '"finish_reason":"length"' in reply.text and reply.text.endswith("[DONE]\n\n")


BAD_EMBEDDINGS = {
    "narrow": ([ready(torch.ones(4, 128))], "(tokens, 256)"),
    "wide": ([ready(torch.ones(4, 257))], "(tokens, 256)"),
    "flat": ([ready(torch.ones(4))], ""),
    "deep": ([ready(torch.ones(4, 1, WIDTH))], ""),
    "scalar": ([ready(torch.tensor(1.0))], ""),
    "short": ([ready(torch.ones(3, WIDTH))], "3 embeddings for 4 tokens"),
    "empty": ([ready(torch.ones(0, WIDTH), (1, 0, 0))], ""),
    "integers": ([ready(torch.ones(4, WIDTH, dtype=torch.int64))], "floats"),
    "complex": ([ready(torch.ones(4, WIDTH, dtype=torch.complex64))], ""),
    "not finite": ([ready(torch.full((4, WIDTH), torch.nan))], "not finite"),
    "not finite in 32 bits": ([ready(torch.full((4, WIDTH), 1e300, dtype=torch.float64))], "not finite"),
    "odd grid": ([ready(torch.ones(3, WIDTH), (1, 3, 4))], "image_grid_thw"),
    "two frames": ([ready(torch.ones(8, WIDTH), (2, 4, 4))], "image_grid_thw"),
    "negative grid": ([ready(torch.ones(4, WIDTH), (1, -4, -4))], "image_grid_thw"),
    "short grid": ([ready(torch.ones(4, WIDTH), (4, 4))], ""),
    "float grid": ([ready(torch.ones(4, WIDTH), (1.0, 4.0, 4.0))], ""),
    "no grid": ([{"type": "image_embeds", "image_embeds": packed(torch.ones(4, 128))}], ""),
    "no tensor": ([ready([1, 2])], ""),
    "no file": ([{"type": "image_embeds", "image_embeds": "AAAA"}], ""),
    # vLLM pads all to the widest with zeros before we see them, so a narrow one beside a sound one gets its answer.
    "two widths": ([ready(torch.ones(4, WIDTH)), ready(torch.ones(4, 257))], "(tokens, 256)"),
    "narrow video": ([ready(torch.ones(4, 128), kind="video")], ""),
    "beside an image": ([image(0), prompt_embeds(torch.ones(3, 128))], "beside other media"),
    "prompt not finite": ([prompt_embeds(torch.full((3, 128), torch.inf))], "not finite"),
}


@pytest.mark.parametrize("name", BAD_EMBEDDINGS)
def test_bad_embeddings_are_refused(lone, name):
    parts, words = BAD_EMBEDDINGS[name]
    assert_refused(lone, CHAT, {"messages": ask(*parts, "What?")}, words)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"top_k": 2**70}, "top_k"),
        ({"seed": 2**63 - 1, "n": 2}, "seed"),
        ({"priority": -(2**70)}, "priority"),
        ({"repetition_penalty": 1e300}, "repetition_penalty"),
        ({"repetition_penalty": 1e-300}, "repetition_penalty"),
        ({"repetition_detection": {"max_pattern_size": 2**70, "min_count": 2}}, "repetition_detection"),
        ({"stop": ["\ud800"]}, "stop"),
        ({"bad_words": ["a\udfff"]}, "bad_words"),
        ({"cache_salt": "\ud800"}, "cache_salt"),
        ({"request_id": "\ud800"}, "request_id"),
        ({"vllm_xargs": {"\ud800": 1}}, "surrogate"),
        ({"structured_outputs": {"choice": ["\ud800"]}}, "choice"),
        ({"messages": ask("\ud800")}, "text"),
    ],
    ids=ascii,
)
def test_a_value_that_cannot_reach_an_engine_is_named(lone, options, words):
    assert_refused(lone, CHAT, {"messages": ask("Hi")} | options, words)


def test_values_at_the_edge_pass(lone):
    options = {"top_k": 2**63, "seed": 2**63 - 1, "stop": ["\U0001f600", "\\ud800"]}
    assert post(lone, CHAT, {"messages": ask("\U0001f600")} | options).status_code == 200
    assert post(lone, GENERATE, {"token_ids": [5], "sampling_params": {"max_tokens": 2**31 - 1}}).status_code == 200


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": ["a", "b"], "top_k": 2**70}),
        ("/v1/responses", {"input": "a", "top_k": 2**70}),
        ("/v1/messages", {"messages": ask("a"), "max_tokens": 1, "top_k": 2**70}),
        (GENERATE, {"token_ids": [5], "sampling_params": {"seed": 2**63}}),
        (GENERATE, {"token_ids": [5], "sampling_params": {"max_tokens": 2**40, "min_tokens": 2**40}}),
        (GENERATE, {"token_ids": [5], "sampling_params": {"logit_bias": {"5": 1e300}}}),
    ],
)
def test_other_routes_refuse_them_too(lone, path, body):
    assert_refused(lone, path, body | {"model": lone.model}, "")


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("kept", [1, 6, 14])
def test_truncation_may_not_cut_an_image(lone, side, kept):
    body = {
        "messages": ask("Look:", image(0), "What is it?"),
        "truncate_prompt_tokens": kept,
        "truncation_side": side,
    }
    assert_refused(lone, CHAT, body, "truncate_prompt_tokens")


def rendered(server, seed):
    chat = {"model": server.model, "messages": ask(image([77, seed]), "What?"), "max_tokens": 2}
    return server.http.post(f"{CHAT}/render", json=chat).raise_for_status().json(), chat


def with_features(request, **changes):
    return request | {"features": request["features"] | changes}


@pytest.mark.parametrize("first", ["/render", GENERATE])
def test_a_rendered_item_needs_no_data_once_it_was_sent(lone, first):
    whole, _ = rendered(lone, len(first))
    if first == GENERATE:  # as if another server had rendered it
        whole = with_features(whole, mm_hashes={"image": ["from elsewhere"]})
    bare = with_features(whole, kwargs_data=None, mm_metadata=None)
    if first == GENERATE:
        assert_refused(lone, GENERATE, bare, "send it with its data")
        assert post(lone, GENERATE, whole).status_code == 200
    (choice,) = post(lone, GENERATE, bare).raise_for_status().json()["choices"]
    assert len(choice["token_ids"]) == 2 and choice["weight_versions"]
    (place,) = bare["features"]["mm_placeholders"]["image"]
    assert_refused(lone, GENERATE, with_features(bare, mm_placeholders={"image": [place | {"length": 3}]}), "image 1")


def not_finite(data):
    from vllm.entrypoints.scale_out.token_in_token_out import mm_serde

    item = mm_serde.decode_mm_kwargs_item(data)
    item["pixel_values"].data = torch.full(item["pixel_values"].data.shape, torch.nan)
    return mm_serde.encode_mm_kwargs_item(item)


def test_a_rendered_item_must_fit_its_prompt_and_the_model(lone):
    whole, _ = rendered(lone, 0)
    features = whole["features"]
    (place,) = features["mm_placeholders"]["image"]
    for changes, words in (
        ({"mm_placeholders": {"image": [place | {"length": 3}]}}, "does not match"),
        ({"mm_placeholders": {"image": [place | {"offset": place["offset"] - 1}]}}, "has text in it"),
        ({"kwargs_data": {"image": [not_finite(features["kwargs_data"]["image"][0])]}}, "not finite"),
        ({"kwargs_data": features["mm_metadata"]}, "pixel_values"),
        ({"kwargs_data": {"image": ["AAAA"]}}, "cannot be decoded"),
        ({name: {"audio": value["image"]} for name, value in features.items() if value}, "takes no such items"),
    ):
        assert_refused(lone, GENERATE, with_features(whole, **changes), words)
