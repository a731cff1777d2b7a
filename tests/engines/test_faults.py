"""Kills and freezes each kind of process, with requests at every stage. With `-s`, prints the times to recover."""

import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from signal import SIGKILL, SIGSTOP

import pytest
import torch

from tests.support import faults
from tests.support.embeddings import ready
from tests.support.media import ask, image, tokens
from tests.support.parity import assert_same, assert_split
from tests.support.sabotage import BAD_MIN_P, KILLED, POISON, RAISES, sabotage
from tests.support.servers import eventually

KINDS = ("encoder", "prefill", "decode", "connector", "fleet", "proxy")
FROZEN = (*KINDS, "engine", "actor")  # the last two are single processes of a decode worker


@pytest.fixture(scope="module", params=["mooncake", pytest.param("p2p", marks=pytest.mark.full)])
def servers(cluster, request):
    with faults.fleet(cluster, request.param) as servers:
        servers.backend = request.param
        yield servers


CASES = [
    *(pytest.param(kind, SIGKILL, marks=pytest.mark.ci, id=f"kill-{kind}") for kind in KINDS),
    *(pytest.param(kind, SIGSTOP, marks=pytest.mark.full, id=f"freeze-{kind}") for kind in FROZEN),
]


@pytest.mark.parametrize(("kind", "signal"), CASES)
def test_every_answer_survives(cluster, servers, kind, signal):
    traces, pause, healed = faults.hit(cluster, servers, kind, signal)
    print(f"\n{servers.backend} {signal.name} {kind}: stream paused {pause:.1f} s, whole again after {healed:.0f} s")
    disturbed = {"encoder": ["encode"], "prefill": ["prefill", "transfer"], "decode": ["plain"], "engine": ["plain"]}
    for name in disturbed.get(kind, ()):
        assert traces[name]["recomputes"] > 0, traces[name]
    _, trace = servers.chat(ask(image([FROZEN.index(kind), signal, 7]), "Still split?"))
    assert_split(trace, encoded=1, transport=servers.backend)


def ready_workers(split):
    eventually(lambda: [worker["state"] for worker in split.status()["workers"]] == ["ready"] * 4, 300, 0.5)
    return {worker["id"] for worker in split.status()["workers"]}


def complete(split, **body):
    """Over a new connection, so that both proxy replicas get some."""
    return split.http.post("/v1/completions", json={"max_tokens": 4} | body, headers={"Connection": "close"})


@pytest.mark.ci
def test_a_rendered_item_without_data_crashes_no_engine_on_either_proxy(servers):
    before = ready_workers(servers.split)
    chat = {"model": servers.split.model, "messages": ask(image(90), "What?"), "max_tokens": 4, "temperature": 0}
    whole = servers.split.http.post("/v1/chat/completions/render", json=chat).raise_for_status().json()
    bare = whole | {"features": whole["features"] | {"kwargs_data": None, "mm_metadata": None}}

    def generate(server, body):
        return server.http.post("/inference/v1/generate", json=body, headers={"Connection": "close"})

    unknown = bare | {"features": bare["features"] | {"mm_hashes": {"image": ["never sent"]}}}
    assert generate(servers.split, unknown).status_code == 400
    for body in (whole, *[bare] * 6):
        ours, theirs = (reply.json() for reply in servers.both(partial(generate, body=body)))
        assert_same(ours["choices"], theirs["choices"])
        assert ours["choices"][0]["weight_versions"]
    assert ready_workers(servers.split) == before


@pytest.mark.ci
def test_a_ready_embedding_of_the_right_shape_crashes_no_engine(servers):
    embeddings = torch.randn(6, 256, generator=torch.Generator().manual_seed(0))
    assert_split(servers.chat(ask(ready(embeddings, (1, 4, 6)), "What?"))[1], encoded=1, transport=servers.backend)


@pytest.mark.parametrize(
    ("poison", "words"),
    [
        pytest.param({"prompt": tokens(2, 40), "min_p": BAD_MIN_P}, "sampling options", marks=pytest.mark.ci),
        pytest.param({"prompt": [RAISES, 1, 2], "n": 3}, "ZeroDivisionError", marks=pytest.mark.full),
        pytest.param({"prompt": [POISON, 1, 2]}, "exit code 1", marks=pytest.mark.full),
    ],
    ids=["option", "prompt", "exit"],
)
def test_a_request_that_crashes_engines_costs_two_and_its_repeats_none(cluster, servers, poison, words):
    split, before = servers.split, ready_workers(servers.split)
    bystanders = [(ask(f"{words} {name}"), faults.LONG | faults.STREAMS[name]) for name in ("plain", "grammar")]
    with ThreadPoolExecutor() as threads, sabotage(cluster, "slow"):
        arrivals = [[] for _ in bystanders]
        streams = [threads.submit(faults.stream, split, *b, a) for b, a in zip(bystanders, arrivals, strict=True)]
        eventually(lambda: all(arrivals))
        refusal = complete(split, **poison)
    assert refusal.status_code == 400 and words in refusal.text, refusal.text
    assert len(set(re.findall(r"(?:prefill|decode)-\d-\w{4}", refusal.text))) == 2
    for bystander, stream in zip(bystanders, streams, strict=True):
        assert_same(stream.result(), faults.stream(servers.reference, *bystander, []))

    after = ready_workers(split)
    assert len(before - after) <= 2
    for seed in range(8):
        repeat = complete(split, **poison | {"seed": seed, "n": 1 + seed % 3, "stream": seed % 2 == 0})
        assert repeat.status_code == 400 and words in repeat.text
    if "min_p" in poison:
        assert_split(servers.complete(poison["prompt"])[1], transport=servers.backend)
    else:
        assert complete(split, prompt=poison["prompt"], temperature=0).status_code == 400
    assert ready_workers(split) == after


@pytest.mark.full
def test_a_request_whose_engines_are_killed_twice_as_it_starts_is_answered(cluster, servers):
    ready_workers(servers.split)
    with sabotage(cluster, "kill", "2"):
        _, trace = servers.complete([KILLED, *tokens(3, 40)])
    assert trace["attempts"] >= 3
    ready_workers(servers.split)
