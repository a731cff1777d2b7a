"""A disk cache gives its hits, and the same answers, to a service that has restarted; damaged files give misses."""

import pytest

from tests.engines.test_prefixes import ENGINE
from tests.support.checkpoints import checkpoint
from tests.support.media import ask, image, tokens
from tests.support.parity import assert_same
from tests.support.servers import eventually

MODELS = [
    pytest.param("qwen_vl", {}, 1280, id="full attention", marks=pytest.mark.ci),
    pytest.param("gdn", {"dtype": "bfloat16", "block_size": 576}, 1152, id="hybrid", marks=pytest.mark.full),
]


def disk(split):
    return split.status()["connectors"][0]["disk"]


def complete(split, seed, **options):
    """Returns the answer's logprobs and the trace."""
    request = {"prompt": tokens(seed, 1300), "max_tokens": 4, "temperature": 0, "logprobs": 2}
    answer = split.openai.completions.create(model=split.model, **request, **options)
    return answer.to_dict()["choices"], split.trace(answer.id)


def look(split, seed, question):
    request = {"messages": ask(image(seed), question), "max_tokens": 4, "temperature": 0, "logprobs": True}
    answer = split.openai.chat.completions.create(model=split.model, **request)
    return answer.to_dict()["choices"], split.trace(answer.id)


@pytest.mark.parametrize(("model", "engine", "cached"), MODELS)
def test_hits_outlive_the_service_and_damage_is_a_counted_miss(cluster, tmp_path, model, engine, cached):
    args = {"engine": ENGINE | engine, "disk_cache": {"path": str(tmp_path / "cache"), "size": "1GiB"}}
    seeds = [1, 2] * (model == "qwen_vl")
    with cluster.split(checkpoint(model), **args) as split:
        eventually(lambda: disk(split)["state"] == "ready")
        prompts, images = [complete(split, seed) for seed in (1, 2)], [look(split, seed, "What?") for seed in seeds]
        assert not any(trace["cached_tokens"] or trace["media_reused"] for _, trace in prompts + images)
        split.wait_until_saved()
        assert disk(split)["bytes_written"] >= split.status()["connectors"][0]["bytes_used"] * 0.9

    with cluster.split(checkpoint(model), **args) as split:
        eventually(lambda: disk(split)["entries"])
        assert complete(split, 1, extra_body={"cache_salt": "another"})[1]["cached_tokens"] == 0
        answer, trace = complete(split, 1)
        assert (trace["prompt_from"]["disk"]["tokens"], trace["cached_tokens"], trace["recomputes"]) == (
            cached,
            cached,
            0,
        )
        assert "read" in [stage["name"] for stage in trace["stages"]]
        assert_same(answer, prompts[0][0])
        if seeds:
            answer, trace = look(split, 1, "What?")
            assert (trace["media_from_disk"], trace["media_encoded"], trace["recomputes"]) == (1, 0, 0), trace
            assert_same(answer, images[0][0])
        eventually(lambda: split.status()["prompt_from"]["disk"]["tokens"] >= cached)
        assert 'epd:cache_tier_bytes_total{application="epd",proxy="' in (metrics := split.http.get("/metrics").text)
        assert "epd:disk_read_bytes_total" in metrics and not disk(split)["damaged"]

        split.wait_until_saved()
        for file in tmp_path.glob("cache/*/*.pages"):
            file.write_bytes(bytes(byte ^ 1 for byte in file.read_bytes()))
        answer, trace = complete(split, 2)
        assert (trace["cached_tokens"], trace["recomputes"]) == (0, 1), trace
        assert_same(answer, prompts[1][0])
        if seeds:
            answer, trace = look(split, 2, "What?")
            assert trace["media_encoded"] == 1 and trace["recomputes"], trace
            assert_same(answer, images[1][0])
        assert disk(split)["damaged"] and "damaged" in disk(split)["error"]
