"""Far more work at once than the cores can take. With `-s`, prints how long a running stream had to wait."""

import asyncio
import json
import multiprocessing
import time
from collections import Counter
from contextlib import contextmanager
from itertools import pairwise

import aiohttp
import httpx
import pytest

from tests.support.checkpoints import checkpoint
from tests.support.faults import replicas
from tests.support.media import ask, image
from tests.support.servers import CPU_FLAGS

pytestmark = pytest.mark.full
CHAT = "/v1/chat/completions"
STREAMS, ROUNDS = 1000, 3
GREEDY = {"max_tokens": 8, "temperature": 0, "ignore_eos": True}
CHATS = [ask(f"Question {n}?", *([image(n)] if n % 4 == 0 else [])) for n in range(20)]


@pytest.fixture(scope="module")
def split(cluster):
    with cluster.split(checkpoint("qwen_vl"), engine=CPU_FLAGS | {"max_model_len": 4096}) as split:
        yield split


@pytest.fixture(autouse=True)
def nothing_restarts_and_nothing_stays_held(cluster, split):
    def processes():
        workers = [worker["pid"] for worker in split.status()["workers"]]
        return workers + replicas(cluster, "Fleet") + replicas(cluster, "EPDProxy")

    before = processes()
    yield
    split.wait_until_idle(timeout=30)
    assert processes() == before


def _listen(url, pipe):
    body = {"messages": ask("Go on."), "max_tokens": 4000, "ignore_eos": True, "stream": True}
    arrivals = []
    with httpx.stream("POST", url + CHAT, json=body, timeout=300, trust_env=False) as reply:
        for line in reply.iter_lines():
            arrivals += [time.monotonic()] if line else []
            if line and len(arrivals) == 3:
                pipe.send("flowing")
            if pipe.poll():
                return pipe.send(max(later - earlier for earlier, later in pairwise(arrivals[2:])))
    return pipe.send(None)


@contextmanager
def bystander(split, name):
    """Keeps a stream running, from a process of its own so that our other clients do not delay it."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    (process := context.Process(target=_listen, args=(split.url, theirs))).start()
    theirs.close()
    try:
        assert ours.recv() == "flowing"
        began = time.monotonic()
        yield
        ours.send("enough")
        pause = ours.recv()
        assert pause, "the bystander's stream ended early"
        print(f"\n{name}: took {time.monotonic() - began:.0f} s, and the bystander paused {pause:.2f} s at most")
    finally:
        process.kill()
        process.join()


async def burst(split):
    async def one(http, messages):
        async with http.post(split.url + CHAT, json=GREEDY | {"messages": messages, "stream": True}) as reply:
            return reply.status, await reply.text()

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:
        return await asyncio.gather(*(one(http, CHATS[n % len(CHATS)]) for n in range(STREAMS)))


def test_1000_streams_at_once_three_times_in_a_row_get_only_right_answers_and_429s(split):
    alone = [split.http.post(CHAT, json=GREEDY | {"messages": messages}).json() for messages in CHATS]
    right = [answer["choices"][0]["message"]["content"] for answer in alone]
    assert len(set(right)) > len(CHATS) // 2
    for _ in range(ROUNDS):
        with bystander(split, f"{STREAMS} streams"):
            replies = asyncio.run(burst(split))
        print(statuses := Counter(status for status, _ in replies))
        assert statuses.keys() <= {200, 429} and statuses[200] > STREAMS // 2
        for n, (status, text) in enumerate(replies):
            if status == 200:
                *events, last = (event.removeprefix("data: ") for event in text.split("\n\n") if event)
                chunks = list(map(json.loads, events))
                said = "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks)
                assert (said, last) == (right[n % len(CHATS)], "[DONE]")
                if n % 51 == 0:
                    trace = split.trace(chunks[0]["id"])
                    assert (trace["attempts"], trace["recomputes"]) == (1, 0) and trace["route"]["prefill"]
    assert sum_of(split, "epd:recomputes_total") == 0


def sum_of(split, metric, *labels):
    lines = split.http.get("/metrics").text.splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(metric) and all(map(line.count, labels)))


@pytest.mark.parametrize(
    "fan_out",
    [{"prompt": "Count.", "n": 1000}, {"prompt": [f"Count to {n}." for n in range(1000)]}],
    ids=["n", "prompts"],
)
def test_one_request_with_1000_sequences_leaves_a_small_trace_and_whole_metrics(split, fan_out):
    with bystander(split, "1000 sequences"):
        before = sum_of(split, "epd:stage_seconds_count", 'stage="prefill"')
        answer = split.http.post("/v1/completions", json=fan_out | {"max_tokens": 4, "ignore_eos": True}).json()
        prefills = sum_of(split, "epd:stage_seconds_count", 'stage="prefill"') - before
    trace = split.trace(answer["id"])
    assert len(answer["choices"]) == trace["sequences"] == 1000 and len(json.dumps(trace)) < 8000
    assert (trace["attempts"], trace["recomputes"], trace["output_tokens"]) == (1, 0, 4000)
    assert prefills == sum(stage["count"] for stage in trace["stages"] if stage["name"] == "prefill") == 1000
    assert sum(stage["bytes"] for stage in trace["stages"] if stage["name"] == "transfer") == trace["kv_bytes"]
