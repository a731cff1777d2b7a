"""Data-parallel ranks with real engines, on two Ray nodes of this machine. The MoE model's two ranks are a gang.

Expert parallelism crashes vLLM on a CPU, so the ranks shard each expert instead. They still wait for each other in
every step, and vLLM's coordinator still wakes the idle one.
"""

import json
import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import pairwise
from signal import SIGKILL, SIGSTOP

import pytest

from tests.support.checkpoints import checkpoint
from tests.support.faults import LONG, STREAMS, stream
from tests.support.media import IDS, ask, tokens
from tests.support.parity import assert_same, assert_split, pair
from tests.support.sabotage import ENGINE, POISON, sabotage
from tests.support.servers import CPU_FLAGS, Cluster, eventually
from tests.support.traffic import go_on, steady
from tests.support.updating import Operator

pytestmark = pytest.mark.full

RANKS = 0, 1
TWO = {"data_parallel_size": 2}
_ON_HEAD = [{"name": name, "ray_actor_options": {"resources": {"head": 1}}} for name in ("EPDProxy", "Fleet")]


@pytest.fixture(scope="module")
def nodes(request):
    """A replica that asks for `rank: 2` gets a node for each rank."""
    with Cluster(
        "--num-cpus=3", f"--resources={json.dumps({'head': 9, 'rank': 3})}", session=request.session
    ) as cluster:
        cluster.add_node(num_cpus=1, resources={"rank": 3})
        yield cluster


@contextmanager
def across_nodes(cluster, model):
    decode = {"engine": TWO | ENGINE, "span_nodes": True, "resources": {"rank": 2}}
    roles = {"encoder": {"replicas": 0}, "prefill": {"engine": ENGINE}, "decode": decode}
    with pair(cluster, checkpoint(model), CPU_FLAGS, deployments=_ON_HEAD, canary_timeout_s=5, **roles) as servers:
        yield servers


def to_rank(rank):
    return {"X-data-parallel-rank": str(rank)}


def on_rank(rank):
    return {"extra_headers": to_rank(rank)}


def ready_ranks(split):
    eventually(lambda: [w["state"] for w in split.status()["workers"]] == ["ready"] * 3, 400, 0.5)
    return sorted(split.workers("decode"), key=lambda worker: worker["rank"])


def deaths(split):
    return [event["message"] for event in split.status()["events"] if event["kind"] == "death"]


def engine_of(cluster, worker):
    (server,) = (p for p, title in cluster.titles().items() if title.strip() == f"ray-epd::{worker['id']}")
    return next(child for child in server.children() if "EngineCore" in child.name())


def assert_each_rank_is_a_worker(cluster, servers):
    split, ranks = servers.split, ready_ranks(servers.split)
    assert len({rank["node"] for rank in ranks}) == 2
    histories = []
    for rank in RANKS:
        answer, trace = servers.complete(prompt := tokens(rank, 300), to_rank(rank), extra_body=IDS)
        assert_split(trace)
        assert (trace["route"]["decode"], trace["kv_tokens_transferred"]) == (ranks[rank]["id"], 299)
        histories.append(prompt + answer["choices"][0]["token_ids"])
    split.wait_until_saved()
    for rank in (1, 1, 0, 0):  # nothing names the rank now
        _, trace = servers.complete(histories[rank] + tokens(10 + rank, 8))
        assert trace["route"]["decode"] == ranks[rank]["id"] and trace["kv_tokens_transferred"] < 32, trace

    with ThreadPoolExecutor(1) as thread, sabotage(cluster, "slow"):
        thread.submit(stream, split, ask("Go on."), LONG | STREAMS["plain"] | on_rank(1), arrivals := [])
        eventually(lambda: len(arrivals) > 3, period=0.02)
        idle, busy = ready_ranks(split)
        assert (idle["running"], busy["running"]) == (0, 1) and idle["kv_blocks_held"] < busy["kv_blocks_held"]

    found = servers.at_once([lambda n=n: servers.complete(tokens(20 + n, 40), max_tokens=40) for n in range(6)])
    assert {trace["route"]["decode"] for _, trace in found} == {rank["id"] for rank in ranks}
    refusal = split.http.post("/v1/completions", json={"prompt": "a"}, headers=to_rank(2))
    assert refusal.status_code == 400 and "data_parallel_rank 2" in refusal.text
    split.wait_until_idle()


class TestAGang:
    @pytest.fixture(scope="class")
    def servers(self, nodes):
        with across_nodes(nodes, "moe") as servers:
            yield servers

    def test_each_rank_is_a_worker(self, nodes, servers):
        assert_each_rank_is_a_worker(nodes, servers)
        first, second = ready_ranks(servers.split)
        assert first["gang"] == second["gang"] == first["id"]

    def test_what_each_rank_has_generated_reaches_prefill_through_the_pool(self, servers):
        for rank in RANKS:
            prompt, options = tokens(30 + rank, 20), {"max_tokens": 300, "extra_body": IDS | {"ignore_eos": True}}
            answer, _ = servers.complete(prompt, to_rank(rank), **options)
            servers.split.wait_until_saved()
            _, trace = servers.complete(prompt + answer["choices"][0]["token_ids"] + tokens(50, 40))
            assert trace["pool_tokens"] >= 256, trace

    @pytest.mark.parametrize(("signal", "victim"), [(SIGKILL, 1), (SIGSTOP, 0)], ids=["kill", "freeze"])
    def test_streams_outlive_a_rank_and_the_gang_is_replaced_once(self, nodes, servers, signal, victim):
        """With `-s`, prints the pauses. A lone worker's are in docs/failures.md."""
        split, before = servers.split, ready_ranks(servers.split)
        earlier_deaths, arrivals = len(deaths(split)), [[] for _ in RANKS]
        requests = [(ask(f"{signal} {rank}"), LONG | STREAMS["plain"] | on_rank(rank)) for rank in RANKS]
        with ThreadPoolExecutor(2) as threads:
            with sabotage(nodes, "slow"):
                answers = [threads.submit(stream, split, *requests[rank], arrivals[rank]) for rank in RANKS]
                eventually(lambda: all(len(own) > 3 for own in arrivals), 60, 0.02)
                os.kill(engine_of(nodes, before[victim]).pid, signal)
                began = time.monotonic()
            answers = [answer.result() for answer in answers]
        for (messages, options), answer, own in zip(requests, answers, arrivals, strict=True):
            assert_same(answer, stream(servers.reference, messages, options | {"extra_headers": None}, []))
            trace = split.trace(answer["id"])
            assert trace["attempts"] == 2 and trace["route"]["decode"].startswith("prefill"), trace
            print(f"\n{signal.name}: paused {max(b - a for (a, _), (b, _) in pairwise(own)):.1f} s")
        eventually(lambda: len(deaths(split)) > earlier_deaths)
        after = ready_ranks(split)
        print(f"whole again after {time.monotonic() - began:.0f} s")
        assert not {rank["id"] for rank in before} & {rank["id"] for rank in after}
        (death,) = deaths(split)[earlier_deaths:]
        assert death.startswith(f"{before[victim]['id']} died, and with it its gang of 2"), death
        assert_split(servers.complete(tokens(int(signal), 50), to_rank(victim))[1])
        assert sum("EngineCore" in process.name() for process in nodes.processes()) == 3

    def test_an_update_replaces_the_gang_and_fails_no_request(self, nodes, servers):
        split, before = servers.split, ready_ranks(servers.split)
        for _ in RANKS:
            nodes.add_node(num_cpus=1, resources={"rank": 3})

        def send(number):
            body = {"prompt": tokens(number, 40), "max_tokens": 8}
            return split.trace(split.http.post("/v1/completions", json=body).raise_for_status().json()["id"])

        with steady(send) as traces:
            go_on(traces)
            assert Operator(nodes, split).apply({"decode": {"engine": {"max_num_seqs": 12}}}).returncode == 0
            go_on(traces)
        after = ready_ranks(split)
        assert {trace["route"]["decode"] for trace in traces} == {rank["id"] for rank in (*before, *after)}
        assert len(before + after) == 4 and {(t["attempts"], t["recomputes"]) for t in traces} == {(1, 0)}

    def test_a_request_that_crashes_a_rank_is_blamed_and_the_other_ranks_stream_is_not(self, nodes, servers):
        split, _ = servers.split, ready_ranks(servers.split)
        bystander = ask("Beside it."), LONG | STREAMS["plain"]
        with ThreadPoolExecutor(1) as thread, sabotage(nodes, "slow"):
            answer = thread.submit(stream, split, bystander[0], bystander[1] | on_rank(0), arrivals := [])
            eventually(lambda: len(arrivals) > 3, period=0.02)
            body = {"prompt": [POISON], "max_tokens": 4}  # one token, so that decode computes it
            refusal = split.http.post("/v1/completions", json=body, headers=to_rank(1))
        assert refusal.status_code == 400 and "exit code 1" in refusal.text, refusal.text
        assert_same(answer.result(), stream(servers.reference, *bystander, []))


def test_a_dense_models_ranks_are_independent_workers(nodes):
    with across_nodes(nodes, "llama") as servers:
        assert_each_rank_is_a_worker(nodes, servers)
        first, second = ready_ranks(servers.split)
        assert first["gang"] is None
        engine_of(nodes, second).kill()
        eventually(lambda: deaths(servers.split))
        assert [rank["id"] == first["id"] for rank in ready_ranks(servers.split)] == [True, False]


def test_two_gangs_on_one_node_hand_latent_kv_from_every_rank_to_every_rank(nodes):
    gang = {"engine": TWO, "resources": {"head": 1}}
    engine = CPU_FLAGS | {"block_size": 16, "compilation_config": {"custom_ops": ["all", "-rotary_embedding"]}}
    roles = {"encoder": {"replicas": 0}, "prefill": gang, "decode": gang}
    with pair(nodes, checkpoint("mla_moe"), engine, deployments=_ON_HEAD, **roles) as servers:
        routes = set()
        for number in range(16):
            _, trace = servers.complete(tokens(number, 70), to_rank(number // 4 % 2), max_tokens=30)
            assert_split(trace)
            routes.add((trace["route"]["prefill"], trace["route"]["decode"]))
        assert len(routes) == 4
