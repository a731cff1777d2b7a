"""Checkpoints and LoRAs whose files change, vanish or are broken while real engines serve them."""

import json
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from ray_epd.configs.errors import DeploymentError
from tests.support.checkpoints import checkpoint
from tests.support.faults import replicas
from tests.support.media import ask, image
from tests.support.parity import assert_split
from tests.support.sabotage import ENGINE, sabotage
from tests.support.servers import CPU_FLAGS, Cluster, eventually
from tests.support.updating import Operator
from tests.support.weights import LLAMA_LAYERS, reference, rewrite, write_lora

pytestmark = [pytest.mark.full, pytest.mark.timeout(1800)]
PROMPT = list(range(100, 180))
LORAS = CPU_FLAGS | ENGINE | {"enable_lora": True, "max_lora_rank": 8}
AT_RUN_TIME = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}


@pytest.fixture(scope="module")
def cluster(request):
    with Cluster(session=request.session) as cluster:
        yield cluster


def complete(split, model=None, tokens=4, **options):
    """Returns the answer's logprobs, and its trace."""
    body = {"prompt": PROMPT, "max_tokens": tokens, "temperature": 0, "logprobs": 0, "ignore_eos": True}
    answer = split.http.post("/v1/completions", json=body | {"model": model} | options).raise_for_status().json()
    return answer["choices"][0]["logprobs"]["token_logprobs"], split.trace(answer["id"])


def assert_answers(split, expected, model=None):
    """Asks with the caches as they are, and again with a new salt, which must cross from prefill."""
    assert complete(split, model)[0] == pytest.approx(expected, abs=1e-3)
    logprobs, trace = complete(split, model, cache_salt=os.urandom(4).hex())
    assert logprobs == pytest.approx(expected, abs=1e-3)
    assert_split(trace)


def describe(split, photo, model=None):
    options = {"max_tokens": 4, "temperature": 0, "logprobs": True}
    answer = split.openai.chat.completions.create(model=model or split.model, messages=ask(photo, "What?"), **options)
    return [token.logprob for token in answer.choices[0].logprobs.content], split.trace(answer.id)


def ids(split):
    return {worker["id"] for worker in split.status()["workers"]}


def kill(split, role):
    victim = split.workers(role)[0]
    os.kill(victim["pid"], signal.SIGKILL)
    eventually(lambda: victim["id"] not in ids(split))


def until_ready(split):
    eventually(lambda: split.status()["state"] == "ready", 300, 0.5)


def load(split, name, folder, **options):
    return split.http.post("/v1/load_lora_adapter", json={"lora_name": name, "lora_path": str(folder)} | options)


def scale(pattern, factor):
    return lambda weights: [weight.mul_(factor) for name, weight in weights.items() if pattern in name]


def test_the_fleet_rolls_to_an_overwritten_checkpoint_or_says_why_not(cluster, tmp_path):
    folder = shutil.copytree(checkpoint("llama"), tmp_path / "model")
    with cluster.split(folder, engine=CPU_FLAGS) as split:
        operator, old, first = Operator(cluster, split), reference(folder, PROMPT, 4), ids(split)
        assert_answers(split, old)

        rewrite(folder, scale("v_proj", -1))
        new = reference(folder, PROMPT, 4)
        assert new != pytest.approx(old, abs=0.01)
        kill(split, "decode")
        while split.status()["state"] != "ready":
            assert complete(split)[0] in (pytest.approx(old, abs=1e-3), pytest.approx(new, abs=1e-3))
        assert_answers(split, new)
        status = split.status()
        assert not ids(split) & first and len({worker["weights"] for worker in status["workers"]}) == 1
        assert any("have changed" in event["message"] for event in status["events"])

        second = ids(split)
        rewrite(folder, lambda weights: weights["model.embed_tokens.weight"][40_000, 0].fill_(torch.inf))
        result = operator.apply({})
        assert result.returncode == 1 and "embed_tokens.weight has values that are not finite" in result.stderr
        assert ids(split) == second
        assert_answers(split, new)

        shutil.copy(checkpoint("llama") / "model.safetensors", folder)
        assert operator.apply({}).returncode == 0
        assert_answers(split, old)

        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.5}))
        kill(split, "decode")
        eventually(lambda: "its config, tokenizer" in (split.status()["error"] or ""), 120, 0.5)
        assert complete(split)[0] == pytest.approx(old, abs=1e-3)


def test_no_embedding_of_an_overwritten_tower_is_used(cluster, tmp_path):
    folder, photo = shutil.copytree(checkpoint("qwen_vl"), tmp_path / "model"), image(1)
    with cluster.split(folder, engine=CPU_FLAGS) as split:
        old, _ = describe(split, photo)
        assert_split(describe(split, photo)[1], reused=1)
        rewrite(folder, scale("visual.merger.linear_fc2", -1))
        kill(split, "encoder")
        until_ready(split)
        new, trace = describe(split, photo)
        assert_split(trace, encoded=1)
        assert trace["cached_tokens"] == 0 and new != pytest.approx(old, abs=0.01)


def test_weights_whose_logits_overflow_do_not_start(cluster, tmp_path):
    folder = shutil.copytree(checkpoint("llama"), tmp_path / "model")
    rewrite(folder, lambda weights: weights["model.norm.weight"][0].fill_(torch.inf))
    with (
        pytest.raises(DeploymentError, match=r"decode-0-\w+: .*logprobs are not finite"),
        cluster.split(folder, engine=CPU_FLAGS, prefill={"replicas": 0}),
    ):
        pass


def test_a_lora_is_known_by_its_content_and_kills_no_engine(cluster, tmp_path):
    model, (a, b, c) = checkpoint("llama"), (tmp_path / name for name in "abc")
    expected = {path.name: reference(model, PROMPT, 4, write_lora(path, seed)) for seed, path in enumerate((a, b, c))}
    api, two_ranks = {"lora_modules": [f"a={a}", f"b={b}"]}, {"engine": {"tensor_parallel_size": 2}}
    with cluster.split(model, AT_RUN_TIME, engine=LORAS, api=api, prefill=two_ranks) as split:
        workers = ids(split)
        load(split, "c", c).raise_for_status()

        # With one slot, each of these requests evicts the adapter before it.
        shutil.rmtree(a)
        changed = {path.name: reference(model, PROMPT, 4, write_lora(path, seed)) for seed, path in ((7, b), (8, c))}
        for name in "abca":
            assert_answers(split, expected[name], name)

        wider = {name: (inputs * 2, outputs * 4) for name, (inputs, outputs) in LLAMA_LAYERS.items()}
        broken = {
            "expected target modules": {"layers": {"model.layers.0.nothing": (128, 64)}},
            "must match the size": {"layers": wider},
            "weights for model.layers.0.self_attn.v_proj are not finite": {"change": scale("0.self_attn", torch.nan)},
            "logprobs are not finite": {"change": scale("lora", 1e30)},
        }
        for cause, how in broken.items():
            write_lora(tmp_path / "bad", 0, **how)
            refusal = load(split, "bad", tmp_path / "bad")
            assert refusal.status_code >= 400 and cause in refusal.text
            assert_answers(split, expected["c"], "c")
        assert ids(split) == workers

        # A new worker can only have the files that are there now, so all go over to those, and so does a new proxy.
        kill(split, "decode")
        until_ready(split)
        os.kill(proxy := replicas(cluster, "EPDProxy")[0], signal.SIGKILL)
        eventually(lambda: set(replicas(cluster, "EPDProxy")) - {proxy} and split.healthy(), 300, 0.5)
        for name, logprobs in changed.items():
            assert_answers(split, logprobs, name)
        assert split.http.post("/v1/completions", json={"model": "a", "prompt": "a"}).status_code == 404


def test_a_stream_keeps_its_lora_when_that_is_replaced(cluster, tmp_path):
    model, folder = checkpoint("llama"), tmp_path / "lora"
    old = reference(model, PROMPT, 100, write_lora(folder, 1))
    with cluster.split(model, AT_RUN_TIME, engine=LORAS | {"max_loras": 2}) as split:
        load(split, "a", folder).raise_for_status()
        new = reference(model, PROMPT, 4, write_lora(folder, 2))
        with sabotage(cluster, "slow"), ThreadPoolExecutor(1) as client:
            long = client.submit(complete, split, "a", 100)
            eventually(lambda: split.workers("decode")[0]["running"])
            for seed in range(3, 6):  # they push the stream's adapter out of its slot
                write_lora(tmp_path / "other", seed)
                load(split, f"other-{seed}", tmp_path / "other").raise_for_status()
            load(split, "a", folder, load_inplace=True).raise_for_status()
            assert_answers(split, new, "a")
            logprobs, trace = long.result()
        assert logprobs == pytest.approx(old, abs=1e-3)
        assert_split(trace)


def test_an_encoder_applies_the_tower_layers_of_a_lora_that_also_has_language_layers(cluster, tmp_path):
    tower = {f"model.visual.blocks.{block}.mlp.linear_fc1": (64, 128) for block in range(2)}
    language = {name.replace("model.", "model.language_model."): widths for name, widths in LLAMA_LAYERS.items()}
    write_lora(tmp_path / "both", 1, language | tower)
    write_lora(tmp_path / "language", 1, language)
    api = {"lora_modules": [f"{name}={tmp_path / name}" for name in ("both", "language")]}
    engine, photo = LORAS | {"enable_tower_connector_lora": True}, image(1)
    with cluster.split(checkpoint("qwen_vl"), engine=engine, api=api) as split:
        answers = {}
        for name in ("both", "language", None):
            answers[name], trace = describe(split, photo, name)
            assert_split(trace, encoded=1)
        assert answers["both"] != pytest.approx(answers["language"], abs=0.01)

        # With an empty pool and no encoder, decode computes the same with its own tower.
        change = {"routing": {"split": "never"}, "transfer": {"pool_size": "256MiB"}}
        operator = Operator(cluster, split)
        assert operator.apply(change).returncode == 0
        kill(split, "decode")
        until_ready(split)
        for name, logprobs in answers.items():
            whole, trace = describe(split, photo, name)
            assert whole == pytest.approx(logprobs, abs=1e-3)
            assert (trace["route"]["encode"], trace["cached_tokens"], trace["media_reused"]) == ([], 0, 0)
