"""The whole stack on the version that GPU and NPU users run, with the GPU's own model runners and async scheduling.

Tokens are slow under Triton's interpreter, so answers are short.
"""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from ray_epd.app.client.local_cluster import private_environment
from ray_epd.connectors.messages import Speeds
from tests.support import sabotage
from tests.support.checkpoints import checkpoint
from tests.support.media import IDS, ask, image, tokens, video
from tests.support.next_vllm import gpu_runners
from tests.support.parity import Pair, assert_split
from tests.support.servers import AS_ON_ACCELERATORS, CPU_FLAGS, Cluster, eventually, no_shared_memory_left, plain
from tests.support.verify import failures, verify

pytestmark = pytest.mark.ci
ENGINE = CPU_FLAGS | {"async_scheduling": True, "max_model_len": 384, "max_num_batched_tokens": 128, "max_num_seqs": 16}
ENGINE["kernel_config"] = {"enable_jit_warmup": False}  # an interpreter compiles nothing
PAGE_BYTES = 1 << 16


@pytest.fixture(scope="module")
def environment():
    return gpu_runners() | AS_ON_ACCELERATORS


@pytest.fixture(scope="module")
def cluster(environment, request):
    with no_shared_memory_left(), Cluster(environment=environment, session=request.session) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def servers(cluster, environment):
    decode = {"engine": {"kv_cache_memory_bytes": 14 * PAGE_BYTES} | sabotage.ENGINE}
    with (
        plain(checkpoint("qwen_vl"), ENGINE, environment=environment) as reference,
        cluster.split(reference.model, engine=ENGINE, encoder={"engine": sabotage.ENGINE}, decode=decode) as split,
    ):
        assert split.http.get("/version").json() == {"version": "0.35.0"}
        yield Pair(split, reference.wait())
        split.wait_until_idle()


def test_verify_passes(servers):
    report = verify(servers.split.url)
    assert report["ok"], failures(report)
    assert {check["kind"] for check in report["checks"]} >= {"hand-off", "pool", "media"}


@pytest.mark.full
@pytest.mark.parametrize(("how", "roles"), [("corrupt", ("prefill", "decode")), ("wrong-embedding", ("encoder",))])
def test_verify_names_what_is_broken(servers, cluster, how, roles):
    with sabotage.sabotage(cluster, how):
        report = verify(servers.split.url)
    broken = {servers.split.workers(role)[0]["id"] for role in roles}
    assert not report["ok"] and all(broken <= set(check["workers"]) for check in failures(report))


def test_prompts_around_block_edges(servers):
    for _, trace in servers.at_once(
        [partial(servers.complete, tokens(n, n), max_tokens=3) for n in (2, 32, 33, 65, 200)]
    ):
        assert_split(trace)


def test_an_image_and_a_video(servers):
    assert_split(servers.chat(ask(image(1), "and", video(1), "?"))[1], encoded=2)


def test_prefill_loads_what_decode_generated(servers):
    answer, _ = servers.complete(prompt := tokens(13, 60), max_tokens=6, extra_body=IDS)
    servers.split.wait_until_saved()
    _, trace = servers.complete(prompt + answer["choices"][0]["token_ids"] + tokens(14, 10), max_tokens=2)
    assert (trace["cached_tokens"], trace["pool_tokens"], trace["recomputes"]) == (64, 32, 0)


def test_a_step_whose_output_comes_with_the_one_before_is_not_taken_to_be_free(servers):
    """Here a launch does all the work, and under Triton's interpreter that is never done in 10 ms."""
    servers.complete(tokens(15, 40), max_tokens=3)
    for role in ("prefill", "decode"):
        speeds = servers.split.workers(role)[0]["speeds"]
        assert speeds["step"] > 0.01 and speeds["step"] != Speeds().step


def test_preempted_requests(servers, cluster):
    """Two prompts nearly fill six pages each, and decode has no seventh for both."""

    def question(n, words):
        return ask(image([4, n], (256, 192)), "Go" + " on" * words)

    bare = servers.reference.http.post("/tokenize", json={"messages": question(0, 0)}).json()["count"]
    options = {"max_tokens": 10, "extra_body": {"ignore_eos": True}}
    with ThreadPoolExecutor(2) as threads:
        with sabotage.sabotage(cluster, "stall-decode"):
            chats = [threads.submit(servers.chat, question(n, 6 * 32 - 2 - bare), **options) for n in range(2)]
            eventually(lambda: sum(w["running"] + w["waiting"] for w in servers.split.workers("decode")) == 2, 120)
        traces = [chat.result()[1] for chat in chats]
    assert sum(trace["preemptions"] for trace in traces) > 0
    for trace in traces:
        assert_split(trace, encoded=1)


def test_a_failed_transfer_is_recomputed_and_a_corrupt_one_is_noticed(servers, cluster):
    with sabotage.sabotage(cluster, "fail"):
        assert servers.chat(ask(image(2), "Lost?"), max_tokens=2)[1]["recomputes"] == 1
    with sabotage.sabotage(cluster, "corrupt"), pytest.raises(AssertionError, match=r"response\.choices"):
        servers.complete(tokens(7, 40), max_tokens=2)


def test_what_only_accelerators_run_fits_this_version(environment, tmp_path):
    script = [sys.executable, "-m", "tests.clusters.accelerator_paths", checkpoint("qwen_vl")]
    figures = json.loads(
        subprocess.check_output(script, env=private_environment(tmp_path) | environment).splitlines()[-1]
    )
    assert figures["memory"] == pytest.approx({"encoder": 0.92 / 4, "decode": 0.92 - 1 / 80})
    assert figures["limits"] == pytest.approx({"encoder": 0.92 / 4, "decode": 0})
    assert figures["replayed"] == [8, 0, 9, 0]
