"""A tiny Qwen3-VL (M-RoPE, DeepStack) on two encoders, with a decode cache of only a few pages."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.metadata import version

import pytest

from tests.support import sabotage
from tests.support.checkpoints import checkpoint
from tests.support.media import IDS, ask, image, tokens, video
from tests.support.parity import Pair, assert_split
from tests.support.servers import CPU_FLAGS, eventually, plain
from tests.support.verify import assert_verified, failures, verify

PAGE_BYTES = 4 * 2 * 32 * 64 * 4
ENGINE = CPU_FLAGS | {"max_model_len": 384, "enable_lora": True, "max_lora_rank": 8}
UNSHRUNK = {"mm_processor_kwargs": {"size": {"shortest_edge": 64 * 64, "longest_edge": 1 << 20}}}


@pytest.fixture(scope="module")
def api():
    return {"lora_modules": [f"tuned={checkpoint('qwen_vl_lora')}"], "trust_request_mm_kwargs": True}


@pytest.fixture(scope="module")
def reference(api):
    with plain(checkpoint("qwen_vl"), ENGINE | api) as reference:
        yield reference


class TestThreeStages:
    @pytest.fixture(scope="class")
    @classmethod
    def servers(cls, cluster, reference, api):
        decode = {"engine": {"kv_cache_memory_bytes": 14 * PAGE_BYTES} | sabotage.ENGINE}
        prefill = {"engine": {"max_num_batched_tokens": 320} | sabotage.ENGINE}
        encoder = {"replicas": 2, "engine": {"max_num_batched_tokens": 256} | sabotage.ENGINE}
        roles = {"encoder": encoder, "prefill": prefill, "decode": decode, "transfer": {"pool_size": "1MiB"}}
        with cluster.split(reference.model, engine=ENGINE, api=api, **roles) as split:
            yield Pair(split, reference.wait())

    @pytest.fixture(autouse=True)
    def nothing_stays_held(self, servers):
        yield
        servers.split.wait_until_idle()

    def test_verify_passes_on_every_route(self, servers):
        """These tests come first, since a pool that is full of what others used declines a new prefix."""
        report = verify(servers.split.url)
        assert report["ok"], failures(report)
        prefill, decode = (servers.split.workers(role)[0]["id"] for role in ("prefill", "decode"))
        passed = {(check["kind"], *check["workers"]) for check in report["checks"]}
        assert passed >= {("hand-off", prefill, decode), ("pool", prefill, decode), ("pool", decode, prefill)}
        assert {way[1] for way in passed if way[0] == "media"} == {w["id"] for w in servers.split.workers("encoder")}
        assert all(check["gb_per_s"] > 0 for check in report["checks"] if check["kind"] in ("hand-off", "pool"))
        assert report["skipped"] == []
        described = next(worker for worker in report["workers"] if worker["id"] == decode)
        assert described["versions"]["torch"] == version("torch") and described["devices"] == ["cpu"]
        assert sum(kind["planes"] * kind["page_stride"] for kind in described["layouts"]) == PAGE_BYTES

    @pytest.mark.ci
    @pytest.mark.parametrize(("how", "told"), [("wrong-embedding", "logprobs"), ("drop-embedding", "no embedding")])
    def test_verify_names_a_broken_encoder(self, servers, cluster, how, told):
        healthy, broken = (worker["id"] for worker in servers.split.workers("encoder"))
        with sabotage.sabotage(cluster, how, broken):
            report = verify(servers.split.url)
        assert not report["ok"]
        assert failures(report) == [check for check in report["checks"] if broken in check["workers"]]
        assert all(told in check["problem"] and "encoder" in check["advice"] for check in failures(report))
        assert any(healthy in check["workers"] for check in report["checks"])

    @pytest.mark.parametrize(
        ("how", "told"),
        [
            ("flip", "bytes that arrived differ"),
            pytest.param("skip", "bytes that arrived differ", marks=pytest.mark.ci),
            pytest.param("refuse", "computed again", marks=pytest.mark.ci),
        ],
    )
    def test_verify_names_the_pair_whose_transfers_go_wrong(self, servers, cluster, how, told):
        with sabotage.sabotage(cluster, how):
            report = verify(servers.split.url)
        pair = [servers.split.workers(role)[0]["id"] for role in ("prefill", "decode")]
        assert not report["ok"] and not any(check["ok"] for check in report["checks"] if check["kind"] == "hand-off")
        for check in failures(report):
            assert check["kind"] in ("hand-off", "media") and check["workers"][-2:] == pair
            assert told in check["problem"] and "`transfer.backend: p2p`" in check["advice"]

    def test_no_token_waits_for_a_save_and_one_whose_blocks_were_overwritten_is_dropped(self, servers, cluster):
        with ThreadPoolExecutor(1) as thread, sabotage.sabotage(cluster, "stall-save") as stall:
            answer, _ = servers.complete(prompt := tokens(15, 50), max_tokens=150, extra_body=IDS)
            with sabotage.sabotage(cluster, "stall-arrival"):
                overwriting = thread.submit(servers.complete, tokens(16, 370))
                eventually((cluster.home / "stalled-arrival").exists)
                stall.unlink()
                eventually(lambda: not servers.split.status()["connectors"][0]["leases"])
        assert_split(overwriting.result()[1])
        _, trace = servers.complete(prompt + answer["choices"][0]["token_ids"])
        assert trace["pool_tokens"] < 192 - 32

    @pytest.mark.parametrize("size", [(64, 64), (320, 96), (448, 448)])
    def test_an_image(self, servers, size):
        assert_split(servers.chat(ask("Look:", image(1, size), "What is it?"))[1], encoded=1)

    def test_a_video(self, servers):
        assert_split(servers.chat(ask(video(2), "What happens?"))[1], encoded=1)
        assert_split(servers.chat(ask("And here?", image(2), video(2)))[1], encoded=1, reused=1)

    def test_the_images_of_one_request_spread_over_the_encoders(self, servers):
        _, trace = servers.chat(ask(*(image([3, n]) for n in (0, 1, 2, 3, 0)), "Compare."))
        assert_split(trace, encoded=4)
        assert sorted(trace["route"]["encode"]) == sorted(w["id"] for w in servers.split.workers("encoder"))

    def test_requests_that_decode_preempts_still_match(self, servers):
        options = {"max_tokens": 120, "extra_body": {"ignore_eos": True}}
        chats = [partial(servers.chat, ask(image([4, n], (256, 192)), "Go on."), **options) for n in range(4)]
        traces = [trace for _, trace in servers.at_once(chats)]
        assert sum(trace["preemptions"] for trace in traces) > 0
        for trace in traces:
            assert_split(trace, encoded=1)

    def test_a_preempted_request_whose_images_came_as_pixels_encodes_them(self, servers, cluster):
        """Each prompt nearly fills six pages, and decode has no seventh for both."""

        def question(n, words):
            return ask(*(image([17, n, i], (256, 192)) for i in range(3)), "Go" + " on" * words)

        bare = servers.reference.http.post("/tokenize", json={"messages": question(0, 0)}).json()["count"]
        options = {"max_tokens": 50, "extra_body": {"ignore_eos": True}}
        with ThreadPoolExecutor(2) as threads, sabotage.sabotage(cluster, "share-no-embedding"):
            with sabotage.sabotage(cluster, "stall-decode"):
                chats = [threads.submit(servers.chat, question(n, 6 * 32 - 2 - bare), **options) for n in range(2)]
                eventually(lambda: sum(w["running"] + w["waiting"] for w in servers.split.workers("decode")) == 2)
            traces = [chat.result()[1] for chat in chats]
        assert sum(trace["preemptions"] for trace in traces) > 0
        for trace in traces:
            assert (trace["attempts"], trace["media_encoded"]) == (1, 0) and trace["kv_tokens_transferred"] > 0

    def test_an_image_that_no_encoder_can_take_is_encoded_by_prefill(self, servers):
        """Whether the small pool has room for the embedding, so that `media_encoded` counts it, varies."""
        _, trace = servers.chat(ask(image(18, (576, 512)), "288 tokens?"), extra_body=UNSHRUNK)
        assert (trace["route"]["encode"], trace["recomputes"]) == ([], 0) and trace["route"]["prefill"]
        assert trace["attempts"] == 1 and trace["kv_tokens_transferred"] > 288

    def test_an_image_that_prefill_cannot_take_runs_whole_on_decode(self, servers):
        _, trace = servers.chat(ask(image(19, (672, 512)), "336 tokens?"), extra_body=UNSHRUNK)
        assert (trace["route"]["prefill"], trace["attempts"], trace["recomputes"]) == (None, 1, 0)
        assert trace["reason"].startswith("on prefill, the media needs 336 embeddings")

    def test_lora(self, servers):
        messages = ask(image(5, (256, 256)), "Well?")
        base, tuned = (servers.chat(messages, model=name) for name in (servers.split.model, "tuned"))
        assert_split(tuned[1], reused=1)
        assert tuned[1]["cached_tokens"] == 0
        assert base[0]["choices"][0]["logprobs"] != tuned[0]["choices"][0]["logprobs"]

    def test_another_cache_salt_shares_nothing(self, servers):
        for salt in ("one", "two"):
            _, trace = servers.chat(ask(image(6, (256, 256)), "Salted?"), extra_body={"cache_salt": salt})
            assert_split(trace, encoded=1)
            assert trace["cached_tokens"] == 0

    def test_another_image_shares_nothing(self, servers):
        traces = [servers.chat(ask(image(seed, (256, 256)), "Same words."))[1] for seed in (12, 13, 12)]
        assert [trace["cached_tokens"] for trace in traces] == [0, 0, 64]

    def test_the_pool_is_bounded_and_an_evicted_image_is_encoded_again(self, servers):
        chats = [ask(f"Turn {turn}", image([7, turn % 7], (448, 448))) for turn in range(14)]  # each a fifth of it
        traces = [servers.chat(messages)[1] for messages in chats]
        assert sum(trace["media_encoded"] for trace in traces) >= 7 + 2
        for trace in traces:
            assert_split(trace, encoded=trace["media_encoded"], reused=1 - trace["media_encoded"])
        (pool,) = servers.split.status()["connectors"]
        assert pool["bytes_total"] / 2 < pool["bytes_used"] <= pool["bytes_total"] == 1 << 20

    def test_one_corrupt_page_fails_the_comparison(self, servers, cluster):
        with sabotage.sabotage(cluster, "corrupt"), pytest.raises(AssertionError, match=r"response\.choices"):
            servers.chat(ask(image(8), "Spoilt?"))

    def test_a_failed_transfer_is_recomputed_and_its_pages_rest(self, servers, cluster):
        with sabotage.sabotage(cluster, "fail"):
            _, trace = servers.chat(ask(image(9), "Lost?"))
            assert (trace["recomputes"], trace["kv_tokens_transferred"]) == (1, 0)
            assert servers.split.workers("decode")[0]["kv_blocks_held"] > 0
        assert_split(servers.complete(tokens(9, 50))[1])

    @pytest.mark.full
    def test_verify_names_an_encoder_that_dies(self, servers, cluster):
        doomed = servers.split.workers("encoder")[0]["id"]
        with sabotage.sabotage(cluster, "crash-encoder", doomed):
            failed = failures(verify(servers.split.url))
        assert failed and all(check["workers"][0] == doomed and doomed in check["problem"] for check in failed)
        eventually(lambda: [worker["state"] for worker in servers.split.workers("encoder")] == ["ready"] * 2, 300)


@pytest.mark.ci
def test_a_cached_prompt_an_idle_decode_worker_and_a_full_one_each_make_a_request_run_whole(cluster, reference, api):
    pool = {"pool_size": "128KiB"}  # too small for the embedding
    decode = {"engine": {"max_num_seqs": 1, **sabotage.ENGINE}}
    with cluster.split(reference.model, engine=ENGINE, api=api, transfer=pool, routing={}, decode=decode) as split:
        servers = Pair(split, reference.wait())
        opening = image(14, (448, 448)), "Look at it closely. " * 8
        servers.chat(ask(*opening, "First?"))
        _, trace = servers.chat(ask(*opening, "Second?"))
        assert (trace["reason"], trace["route"]["prefill"]) == ("most of the prompt is cached", None)
        assert [stage["name"] for stage in trace["stages"]] == ["decode"]
        assert (trace["media_encoded"], trace["media_reused"], trace["recomputes"]) == (0, 1, 0)
        split.wait_until_idle()

        _, trace = servers.complete(tokens(91, 200))
        assert (trace["route"]["prefill"], trace["attempts"]) == (None, 1) and "decode" in trace["route"]["decode"]
        endless = {"prompt": "a", "max_tokens": 380, "ignore_eos": True, "stream": True}
        with sabotage.sabotage(cluster, "slow"), split.http.stream("POST", "/v1/completions", json=endless) as stream:
            next(lines := stream.iter_lines())  # it has taken decode's only place
            _, trace = servers.chat(ask(image(15), "Who has room?"))
            assert "no decode worker has room" in trace["reason"] and "prefill" in trace["route"]["decode"]
            assert (trace["recomputes"], trace["kv_bytes"]) == (0, 0)
            lines.close()
        split.wait_until_idle()


@pytest.mark.full
def test_without_encoders_prefill_encodes(cluster, reference, api):
    with cluster.split(reference.model, engine=ENGINE, api=api, encoder={"replicas": 0}) as split:
        servers = Pair(split, reference.wait())
        for question, encoded in (("First?", 1), ("Second?", 0)):
            _, trace = servers.chat(ask(question, image(10)))
            assert (trace["media_encoded"], trace["media_reused"]) == (encoded, 1 - encoded)
            assert (trace["route"]["encode"], trace["recomputes"], trace["transport"]) == ([], 0, "mooncake")
        assert "image and hand-off" in assert_verified(split)[0]


@pytest.mark.full
def test_without_prefill_decode_prefills(cluster, reference, api):
    with cluster.split(reference.model, engine=ENGINE, api=api, prefill={"replicas": 0}) as split:
        _, trace = Pair(split, reference.wait()).chat(ask(image(11), "Alone?"))
        assert (trace["media_encoded"], len(trace["route"]["encode"]), trace["recomputes"]) == (1, 1, 0)
        assert (trace["route"]["prefill"], trace["kv_bytes"]) == (None, 0)
        passed, skipped = assert_verified(split)
        assert (passed, skipped) == ({"whole request", "image from an encoder"}, {"hand-off", "prefix from a pool"})


@pytest.mark.full
def test_verify_finds_one_wrong_bit_on_the_way_to_or_from_a_pool(cluster):
    """It has a pool of its own, since `epd verify` skips one that is full."""
    with cluster.split(checkpoint("llama"), engine=CPU_FLAGS | sabotage.ENGINE) as split:
        for how, told in (("flip-load", "differ from their source"), ("flip-save", "did not save")):
            with sabotage.sabotage(cluster, how):
                report = verify(split.url)
            assert failures(report) == [check for check in report["checks"] if check["kind"] == "pool"] != []
            assert all(told in check["problem"] for check in failures(report))
