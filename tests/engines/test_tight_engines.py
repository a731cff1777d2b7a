"""Engines with little KV or a small token budget, and a pool that few images fit in."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import openai
import pytest

from ray_epd.app.client.local_cluster import private_environment
from tests.support import sabotage
from tests.support.checkpoints import checkpoint
from tests.support.media import ask, image
from tests.support.next_vllm import gpu_runners
from tests.support.parity import assert_split, pair
from tests.support.servers import CPU_FLAGS, eventually

pytestmark = pytest.mark.full
API = {"trust_request_mm_kwargs": True}
UNSHRUNK = {"mm_processor_kwargs": {"size": {"shortest_edge": 64 * 64, "longest_edge": 1 << 20}}}
LONG_ANSWER = {"max_tokens": 150, "extra_body": {"ignore_eos": True}}
LITTLE_KV = {"kv_cache_memory_bytes": 49 << 16} | sabotage.ENGINE  # 1,536 tokens
SMALL_STEPS = {"max_num_batched_tokens": 256}


def together(servers, cluster, role, chats):
    """The traces of chats whose answers start in the same steps."""
    with ThreadPoolExecutor(len(chats)) as threads:
        with sabotage.sabotage(cluster, "stall-decode"):
            running = [threads.submit(chat) for chat in chats]
            eventually(lambda: sum(w["running"] + w["waiting"] for w in servers.split.workers(role)) == len(chats), 120)
        return [chat.result()[1] for chat in running]


def assert_preempted_and_unharmed(traces):
    assert sum(trace["preemptions"] for trace in traces) > 0, traces
    assert [trace["attempts"] for trace in traces] == [1] * len(traces)


class TestLittleKVOnDecode:
    @pytest.fixture(scope="class")
    @classmethod
    def servers(cls, cluster):
        roles = {"prefill": {"engine": SMALL_STEPS}, "decode": {"engine": LITTLE_KV}}
        with pair(cluster, checkpoint("qwen_vl"), CPU_FLAGS, API, transfer={"pool_size": "1MiB"}, **roles) as servers:
            yield servers
            servers.split.wait_until_idle()

    def test_preempted_requests_whose_images_found_no_room_in_the_pool(self, servers, cluster):
        questions = [ask(*(image([1, n, i], (448, 384)) for i in range(4)), "Go on.") for n in range(2)]
        chats = [partial(servers.chat, question, **LONG_ANSWER) for question in questions]
        assert_preempted_and_unharmed(together(servers, cluster, "decode", chats))

    def test_an_image_over_prefills_budget_is_answered_by_decode(self, servers):
        _, trace = servers.chat(ask(image(2, (640, 640)), "400 tokens?"), extra_body=UNSHRUNK)
        assert (trace["route"]["prefill"], trace["attempts"]) == (None, 1) and "is 256" in trace["reason"]


class TestLittleKVOnPrefill:
    """Decode cannot take the large images, so prefill answers them."""

    @pytest.fixture(scope="class")
    @classmethod
    def servers(cls, cluster):
        roles = {
            "encoder": {"replicas": 0},
            "prefill": {"engine": LITTLE_KV | {"max_num_batched_tokens": 512}},
            "decode": {"engine": SMALL_STEPS},
        }
        with pair(cluster, checkpoint("qwen_vl"), CPU_FLAGS, API, **roles) as servers:
            yield servers
            servers.split.wait_until_idle()

    def test_an_image_over_decodes_budget_is_answered_by_prefill(self, servers):
        _, trace = servers.chat(ask(image(3, (640, 640)), "400 tokens?"), extra_body=UNSHRUNK)
        assert trace["route"]["decode"].startswith("prefill") and trace["attempts"] == 1
        assert trace["reason"].startswith("on decode, the media needs 400 embeddings")

    def test_an_image_over_every_budget_is_refused(self, servers):
        with pytest.raises(openai.BadRequestError, match=r"576 embedding tokens.* size 512"):
            servers.split.openai.chat.completions.create(
                model=servers.split.model, messages=ask(image(4, (768, 768)), "?"), extra_body=UNSHRUNK
            )

    @pytest.mark.parametrize("cache", ["own", "pool"])
    def test_preempted_requests_whose_images_lay_in_a_cached_prefix(self, servers, cluster, cache):
        """No pool has their embeddings, and their pixels are left out. So the one that loses its KV starts again."""
        options = {"extra_body": UNSHRUNK | {"ignore_eos": True, "cache_salt": cache}}

        def opening(n):
            return image([5, n, 0], (640, 512)), image([5, n, 1], (640, 512)), "Look closely. " * 10

        with sabotage.sabotage(cluster, "share-no-embedding"):
            for n in (0, 1, 2, 3) if cache == "pool" else (0, 1):  # the last two push the first out of the engine
                servers.chat(ask(*opening(n), "First?"), **options)
                servers.split.wait_until_idle()
            chats = [partial(servers.chat, ask(*opening(n), "Second?"), max_tokens=300, **options) for n in range(2)]
            traces = together(servers, cluster, "prefill", chats)
        assert sorted((trace["attempts"], trace["recomputes"]) for trace in traces) == [(1, 0), (2, 1)], traces
        assert {trace["outcome"] for trace in traces} == {"answered"}
        assert all(trace["cached_tokens"] >= 644 for trace in traces), traces
        kept, restarted = sorted(traces, key=lambda trace: trace["attempts"])
        assert bool(kept["pool_tokens"]) == (cache == "pool"), kept
        assert restarted["pool_tokens"] or cache == "own", restarted  # what it lost may come from the pool in any case


def test_gemmas_adjacent_images_are_encoded_apart_and_split(cluster):
    """Prefill's encoder cache holds one image at a time."""
    prefill = {"engine": {"max_num_batched_tokens": 100, "max_num_seqs": 16}}
    with pair(cluster, checkpoint("gemma"), CPU_FLAGS, prefill=prefill) as servers:
        assert_split(servers.chat(ask(image(1), "One?"))[1], encoded=1)
        assert_split(servers.chat(ask("Two:", image(2), image(3), "Which?"))[1], encoded=2)
        assert_split(servers.chat(ask(image(3), image(4), image(3), image(1)))[1], encoded=1, reused=2)
        assert_split(servers.chat(ask(image(5), "\n", image(6), "\n\n", image(7), "?"))[1], encoded=3)
        first, second = (servers.chat(ask(image(8), image(seed), "Same words."))[0] for seed in (9, 10))
        assert first["choices"][0]["logprobs"] != second["choices"][0]["logprobs"]
        servers.split.wait_until_idle()


@pytest.mark.parametrize("version", ["0.32", "0.36"])
def test_the_reported_limits_are_those_of_vllms_scheduler(version, tmp_path):
    script = [sys.executable, "-m", "tests.support.bare_scheduler", checkpoint("qwen_vl")]
    environment = private_environment(tmp_path) | ({} if version == "0.32" else gpu_runners(version))
    found = json.loads(subprocess.check_output(script, env=environment).splitlines()[-1])
    assert (found["wrong"], found["loads"]) == ([], [True, False])
    assert min(found["finished"], found["hung"]) > 300
