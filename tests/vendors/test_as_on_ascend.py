"""Real CPU engines as producer and consumer, which leave a failed load to the proxy, against one plain engine."""

import os
from signal import SIGKILL

import pytest

from tests.support import sabotage
from tests.support.checkpoints import checkpoint
from tests.support.media import tokens
from tests.support.parity import Pair, assert_split
from tests.support.servers import CPU_FLAGS, ROOT, Cluster, eventually, plain
from tests.vendors.install import fake_package

pytestmark = pytest.mark.full


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    plugin = tmp_path_factory.mktemp("plugin")
    fake_package(plugin, "as_on_ascend", "vllm.general_plugins", "from tests.vendors.as_on_ascend import load")
    with Cluster(environment={"PYTHONPATH": f"{ROOT}{os.pathsep}{plugin}"}) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def servers(cluster):
    args = {
        "api": {"enable_auto_tool_choice": True, "tool_call_parser": "from_plugin"},  # so the proxy must load plugins
        "prefill": {"engine": {"additional_config": {"role": "kv_producer"}}},
        "decode": {"engine": sabotage.ENGINE | {"additional_config": {"role": "kv_consumer"}}},
    }
    model = checkpoint("llama")
    with plain(model, CPU_FLAGS) as reference, cluster.split(model, engine=CPU_FLAGS, **args) as split:
        yield Pair(split, reference.wait())


def test_kv_crosses_and_both_sides_save_and_load_prefixes(servers):
    answer, trace = servers.complete(prompt := tokens(1, 50), max_tokens=90, extra_body={"return_token_ids": True})
    assert_split(trace)
    servers.split.wait_until_idle()
    _, trace = servers.complete(prompt + answer["choices"][0]["token_ids"] + tokens(2, 10))
    assert_split(trace)
    assert trace["pool_tokens"] == 96  # what decode saved, prefill loaded


def test_a_failed_transfer_is_recomputed_by_the_proxy(servers, cluster):
    with sabotage.sabotage(cluster, "fail"):
        _, trace = servers.complete(tokens(3, 20))
        assert (trace["attempts"], trace["recomputes"], trace["kv_tokens_transferred"]) == (2, 1, 0)
        assert servers.split.workers("decode")[0]["kv_blocks_held"] > 0
    servers.split.wait_until_idle()


def test_so_is_a_prefix_that_no_worker_can_load(servers, cluster):
    answer, _ = servers.complete(prompt := tokens(4, 50), max_tokens=90, extra_body={"return_token_ids": True})
    servers.split.wait_until_idle()
    with sabotage.sabotage(cluster, "lose-prefixes"):
        _, trace = servers.complete(prompt + answer["choices"][0]["token_ids"] + tokens(5, 10))
    assert (trace["attempts"], trace["recomputes"]) == (2, 1)
    servers.split.wait_until_idle()


def test_a_consumer_computes_a_prompt(servers):
    _, trace = servers.complete(tokens(6, 50), extra_body={"prompt_logprobs": 0})
    assert trace["route"]["prefill"] is None and trace["route"]["decode"].startswith("decode")


def test_a_producer_decodes_while_no_decode_worker_is_ready(servers):
    os.kill(servers.split.workers("decode")[0]["pid"], SIGKILL)
    eventually(lambda: all(worker["state"] != "ready" for worker in servers.split.workers("decode")))
    assert servers.complete(tokens(7, 50))[1]["route"]["decode"].startswith("prefill")
