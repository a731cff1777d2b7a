"""The proxy, the scheduler and our plugins on the version that GPU and NPU users run, with async scheduling on."""

import json
import subprocess
import sys
from functools import partial

import pytest

from ray_epd.app.local_cluster import private_environment
from tests.support import sabotage
from tests.support.checkpoints import checkpoint
from tests.support.media import IDS, ask, picture, tokens, video
from tests.support.next_vllm import overlay
from tests.support.parity import Pair, assert_split
from tests.support.servers import AS_ON_ACCELERATORS, CPU_FLAGS, ROOT, Cluster, no_shared_memory_left, plain

pytestmark = pytest.mark.ci
ENGINE = CPU_FLAGS | {"async_scheduling": True, "max_model_len": 384, "max_num_batched_tokens": 128, "max_num_seqs": 16}


@pytest.fixture(scope="module")
def environment():
    return {"PYTHONPATH": f"{overlay()}:{ROOT}", "VLLM_TARGET_DEVICE": "cpu"} | AS_ON_ACCELERATORS


@pytest.fixture(scope="module")
def cluster(environment, request):
    with no_shared_memory_left(), Cluster(environment=environment, session=request.session) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def servers(cluster, environment):
    decode = {"engine": {"kv_cache_memory_bytes": 14 << 16} | sabotage.ENGINE}  # 14 pages
    with (
        plain(checkpoint("qwen_vl"), ENGINE, environment=environment) as reference,
        cluster.split(reference.model, engine=ENGINE, decode=decode) as split,
    ):
        assert split.http.get("/version").json() == {"version": "0.35.0"}
        yield Pair(split, reference.wait())
        split.wait_until_idle()


def test_prompts_around_block_edges(servers):
    for _, trace in servers.at_once([partial(servers.complete, tokens(n, n)) for n in (2, 32, 33, 65, 200)]):
        assert_split(trace)


def test_a_picture_and_a_video(servers):
    assert_split(servers.chat(ask(picture(1), "and", video(1), "?"))[1], encoded=2)


def test_prefill_loads_what_decode_generated(servers):
    answer, _ = servers.complete(prompt := tokens(13, 50), max_tokens=90, extra_body=IDS)
    servers.split.wait_until_idle()
    _, trace = servers.complete(prompt + answer["choices"][0]["token_ids"] + tokens(14, 10))
    assert (trace["cached_tokens"], trace["pool_tokens"], trace["recomputes"]) == (128, 96, 0)


def test_preempted_requests(servers):
    options = {"max_tokens": 120, "extra_body": {"ignore_eos": True}}
    chats = [partial(servers.chat, ask(picture([4, n], (256, 192)), "Go on."), **options) for n in range(4)]
    traces = [trace for _, trace in servers.at_once(chats)]
    assert sum(trace["preemptions"] for trace in traces) > 0
    for trace in traces:
        assert_split(trace, encoded=1)


def test_a_failed_transfer_is_recomputed_and_a_corrupt_one_is_noticed(servers, cluster):
    with sabotage.sabotage(cluster, "fail"):
        assert servers.chat(ask(picture(2), "Lost?"))[1]["recomputes"] == 1
    with sabotage.sabotage(cluster, "corrupt"), pytest.raises(AssertionError, match=r"response\.choices"):
        servers.complete(tokens(7, 40))


def test_what_only_accelerators_run_fits_this_version(environment, tmp_path):
    script = [sys.executable, "-m", "tests.clusters.accelerator_paths", checkpoint("qwen_vl")]
    figures = json.loads(
        subprocess.check_output(script, env=private_environment(tmp_path) | environment).splitlines()[-1]
    )
    assert figures["memory"] == pytest.approx({"encoder": 0.92 / 4, "decode": 0.92 - 1 / 80})
    assert figures["replayed"] == [8, 0, 9, 0]
