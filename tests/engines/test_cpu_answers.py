"""LoRAs and MLA, which vLLM's own CPU code gets wrong, against `transformers`. Also what ranks leave behind."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

from tests.support import add_ons, sabotage
from tests.support.checkpoints import checkpoint
from tests.support.exact import Exact
from tests.support.media import IDS, tokens
from tests.support.parity import assert_split
from tests.support.servers import AS_ON_ACCELERATORS, CPU_FLAGS, eventually

pytestmark = pytest.mark.full

TP2 = {"engine": {"tensor_parallel_size": 2}}
ADAPTERS = {"layers": add_ons.LAYERS, "embeddings": [add_ons.EMBEDDINGS], "logits": [add_ons.LOGITS]}
ADAPTERS["all"] = [module for modules in ADAPTERS.values() for module in modules]


def complete(server, prompt, **options):
    body = {"model": server.model, "prompt": prompt, "max_tokens": 6, "temperature": 0, "logprobs": 0} | IDS | options
    answer = server.http.post("/v1/completions", json=body).raise_for_status().json()
    return answer["choices"][0], server.trace(answer["id"])


@pytest.fixture(scope="module", params=["forked", "spawned"])
def lora(request, cluster, tmp_path_factory):
    """Yields the server, and each model's reference by name. Prefill has two ranks, and both roles an extension."""
    folder, base = tmp_path_factory.mktemp("adapters"), checkpoint("llama")
    exact = {str(base): Exact(base)}
    for seed, (name, modules) in enumerate(ADAPTERS.items()):
        exact[name] = Exact(base, add_ons.lora(folder / name, modules, seed))
    engine = CPU_FLAGS | sabotage.ENGINE | {"enable_lora": True, "max_lora_rank": add_ons.RANK}
    api = {"lora_modules": [f"{name}={folder / name}" for name in ADAPTERS]}
    environment = AS_ON_ACCELERATORS if request.param == "spawned" else None
    with cluster.split(base, environment, engine=engine, api=api, prefill=TP2) as split:
        yield split, exact


@pytest.mark.skipif(not torch.cpu.get_capabilities().get("avx512_f"), reason="vLLM's ranks may share no memory here")
def test_the_memory_that_ranks_share_has_no_file_that_a_kill_could_leave(cluster, lora):
    ranks = [process for process, title in cluster.titles().items() if "Worker_TP" in title]
    maps = [line for rank in ranks for line in Path(f"/proc/{rank.pid}/maps").read_text().splitlines()]
    shared = [line for line in maps if "/dev/shm/vllm_dist_" in line]
    assert shared and all(line.endswith("(deleted)") for line in shared)


@contextmanager
def in_one_step(cluster, server, stage, count):
    """Holds the stage's engine in a step of another request until `count` more have reached its worker."""
    with ThreadPoolExecutor(count + 1) as threads, sabotage.sabotage(cluster, f"stall-{stage}"):
        threads.submit(complete, server, tokens(0, 5))
        eventually((cluster.home / f"stalled-{stage}").exists)
        yield threads
        eventually(lambda: sum(w["running"] + w["waiting"] for w in server.workers(stage)) == count + 1)


@pytest.mark.parametrize("stage", ["prefill", "decode"])
@pytest.mark.parametrize("adapter", ADAPTERS)
def test_a_base_request_beside_a_lora_request_gets_the_base_model(cluster, lora, adapter, stage):
    server, exact = lora
    models = [server.model, adapter, server.model]
    prompts = [tokens([n, len(adapter), len(stage), adapter == "layers"], 34 + n) for n in range(3)]
    with in_one_step(cluster, server, stage, 3) as threads:
        sent = [threads.submit(complete, server, p, model=model) for model, p in zip(models, prompts, strict=True)]
    for model, prompt, answer in zip(models, prompts, sent, strict=True):
        choice, trace = answer.result()
        exact[model].assert_greedy(prompt, choice)
        assert_split(trace)
    choice, trace = complete(server, prompts[0])  # alone, from the cache, and with the adapter still in its slot
    exact[server.model].assert_greedy(prompts[0], choice)
    assert trace["cached_tokens"] == 32


def test_each_prompts_logprobs_are_those_of_its_own_model(cluster, lora):
    server, exact = lora
    models, prompts = [server.model, "all", server.model, "all"], [tokens([9, n], n) for n in (4, 5, 20, 21)]
    with in_one_step(cluster, server, "decode", 4) as threads:
        sent = [
            threads.submit(complete, server, prompt, model=model, echo=True)
            for model, prompt in zip(models, prompts, strict=True)
        ]
    for model, prompt, answer in zip(models, prompts, sent, strict=True):
        choice, trace = answer.result()
        exact[model].assert_scores(
            prompt[:1], prompt[1:] + choice["token_ids"], choice["logprobs"]["token_logprobs"][1:]
        )
        assert trace["attempts"] == 1


def test_mla_needs_no_setting_and_takes_the_users_own(cluster):
    """Prefill has no `compilation_config`, and decode's asks for the very kernel that is wrong for MLA."""
    model, own = checkpoint("mla"), {"compilation_config": {"custom_ops": ["none", "+rotary_embedding"]}}
    exact = Exact(model)
    engine = {"dtype": "float32", "max_model_len": 1024, "kv_cache_memory_bytes": 256 << 20}
    with cluster.split(model, engine=engine, prefill=TP2, decode={"engine": own}) as server:
        for length in (2, 16, 17, 18, 333):
            choice, trace = complete(server, prompt := tokens(length, length))
            exact.assert_greedy(prompt, choice)
            assert_split(trace)
