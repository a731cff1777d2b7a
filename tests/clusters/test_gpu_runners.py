"""The whole stack on the releases that GPU and NPU users run, with the GPU's own model runners and async scheduling.

Tokens are slow under Triton's interpreter, so answers are short. `make test-vllm` runs this file on another version.
"""

import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from ray_epd.app.client.local_cluster import private_environment
from ray_epd.connectors.messages import Speeds
from tests.support import next_vllm, sabotage
from tests.support.checkpoints import checkpoint
from tests.support.faults import stream
from tests.support.media import IDS, ask, image, tokens, video
from tests.support.parity import Pair, assert_same, assert_split
from tests.support.servers import AS_ON_ACCELERATORS, CPU_FLAGS, Cluster, eventually, no_shared_memory_left, plain
from tests.support.verify import failures, verify

pytestmark = pytest.mark.ci
ENGINE = CPU_FLAGS | {"async_scheduling": True, "max_model_len": 384, "max_num_batched_tokens": 128, "max_num_seqs": 16}
ENGINE["kernel_config"] = {"enable_jit_warmup": False}  # an interpreter compiles nothing
PAGE_BYTES = 1 << 16


@pytest.fixture(scope="module", params=["0.36", pytest.param("0.35", marks=pytest.mark.full)])
def release(request):
    return request.param


@pytest.fixture(scope="module")
def environment(release):
    return next_vllm.gpu_runners(release) | AS_ON_ACCELERATORS


@pytest.fixture(scope="module")
def cluster(environment, request):
    with no_shared_memory_left(), Cluster(environment=environment, session=request.session) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def servers(cluster, environment, release):
    decode = {"engine": {"kv_cache_memory_bytes": 14 * PAGE_BYTES} | sabotage.ENGINE}
    args = {"encoder": {"engine": sabotage.ENGINE}, "decode": decode, "allow_untested_vllm": True}
    with (
        plain(checkpoint("qwen_vl"), ENGINE, environment=environment) as reference,
        cluster.split(reference.model, engine=ENGINE, **args) as split,
    ):
        assert split.http.get("/version").json() == {"version": next_vllm.version(release)}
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


def test_requests_that_share_steps_each_get_their_own_logprobs(servers):
    calls = [partial(servers.complete, tokens(20 + n, 40), max_tokens=4, logprobs=n) for n in (3, 0)]
    calls.insert(1, partial(servers.complete, tokens(25, 40), max_tokens=4, logprobs=None))
    answers = servers.at_once(calls)
    assert [len(answer["choices"][0]["logprobs"]["token_logprobs"]) for answer, _ in answers[::2]] == [4, 4]
    for _, trace in answers:
        assert_split(trace)


def test_prompt_logprobs(servers):
    answer, trace = servers.complete(tokens(26, 40), max_tokens=2, extra_body={"prompt_logprobs": 2})
    assert len(answer["choices"][0]["prompt_logprobs"]) == 40
    assert (trace["kv_tokens_transferred"], trace["recomputes"]) == (0, 0), trace  # such a request is never split


def test_beam_search(servers):
    answer, trace = servers.complete(tokens(27, 40), max_tokens=3, n=2, extra_body={"use_beam_search": True})
    assert len({choice["text"] for choice in answer["choices"]}) == 2
    assert trace["kv_tokens_transferred"] > 0 and trace["recomputes"] == 0, trace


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


def test_a_seeded_stream_with_logprobs_is_replayed_after_its_worker_is_killed(servers, cluster):
    """The last test that uses the servers, since it leaves them without a decode worker for a while."""
    options = {"max_tokens": 16, "temperature": 1.0, "seed": 3, "top_logprobs": 2, "extra_body": {"ignore_eos": True}}
    messages, arrivals, (decode,) = ask("Go on"), [], servers.split.workers("decode")
    with ThreadPoolExecutor(1) as threads:
        with sabotage.sabotage(cluster, "slow"):
            answer = threads.submit(stream, servers.split, messages, options, arrivals)
            eventually(lambda: len(arrivals) > 3 or answer.done(), 120, 0.02)
            os.kill(decode["pid"], signal.SIGKILL)
        ours = answer.result()
    assert len(ours["logprobs"]) == 16
    assert_same(ours, stream(servers.reference, messages, options, []))
    trace = servers.split.trace(ours["id"])
    assert trace["attempts"] == 2 and trace["route"]["decode"] != decode["id"], trace


def test_what_only_accelerators_run_fits_this_version(environment, tmp_path):
    script = [sys.executable, "-m", "tests.clusters.accelerator_paths", checkpoint("qwen_vl")]
    figures = json.loads(
        subprocess.check_output(script, env=private_environment(tmp_path) | environment).splitlines()[-1]
    )
    assert figures["memory"] == pytest.approx({"encoder": 0.92 / 4, "decode": 0.92 - 1 / 80})
    assert figures["limits"] == pytest.approx({"encoder": 0.92 / 4, "decode": 0})
    assert figures["replayed"] == [8, 0, 9, 0]
