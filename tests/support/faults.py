"""Keeps a request at every stage while a process is hit, and compares each answer with the single engine's."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import count, pairwise
from signal import SIGKILL

import httpx
import openai
import psutil

from tests.support.checkpoints import checkpoint
from tests.support.media import ask, image
from tests.support.parity import assert_same, pair
from tests.support.processes import is_dead
from tests.support.sabotage import ENGINE, sabotage
from tests.support.servers import AS_ON_ACCELERATORS, CPU_FLAGS, eventually

LONG = {"max_tokens": 150, "temperature": 0}
STREAMS = {
    "plain": {"extra_body": {"ignore_eos": True, "min_tokens": 100}},
    "stop string": {"stop": ["never in the answer, but held back for"], "extra_body": {"ignore_eos": True}},
    "penalties": {"frequency_penalty": 1.5, "extra_body": {"allowed_token_ids": list(range(700, 720))}},
    "grammar": {"extra_body": {"structured_outputs": {"regex": "([0-9]{3}[a-c]-){28}"}}},
    "seed": {"temperature": 1.0, "seed": 3, "extra_body": {"ignore_eos": True}},
}
_serials = count()


@contextmanager
def fleet(cluster, backend):
    spares = {"decode": {"replicas": 2, "engine": ENGINE}, "proxy": {"replicas": 2}, "transfer": {"backend": backend}}
    roles = {"encoder": {"engine": ENGINE}, "prefill": {"engine": ENGINE}} | spares
    environment = AS_ON_ACCELERATORS if backend == "p2p" else None
    engine, api = CPU_FLAGS | {"enable_mm_embeds": True}, {"enable_scale_out": True}
    with pair(cluster, checkpoint("qwen_vl"), engine, api, environment=environment, **roles) as servers:
        yield servers


def stream(server, messages, options, arrivals):
    chunks = []
    with server.openai.chat.completions.create(
        model=server.model,
        messages=messages,
        stream=True,
        logprobs=True,
        stream_options={"include_usage": True},
        **options,
    ) as response:
        for chunk in response:
            chunks.append(chunk)
            arrivals.append((time.monotonic(), chunk.id))
    if not chunks or not chunks[-1].usage:
        raise httpx.RemoteProtocolError("the stream was cut")
    choices = [choice for chunk in chunks for choice in chunk.choices]
    return {
        "id": chunks[0].id,
        "text": "".join(choice.delta.content or "" for choice in choices),
        "logprobs": [token.logprob for choice in choices if choice.logprobs for token in choice.logprobs.content],
        "finish": choices[-1].finish_reason,
        "usage": chunks[-1].usage.to_dict(),
    }


def replicas(cluster, deployment):
    found = cluster.applications()["epd"]["deployments"][deployment]["replicas"]
    return [replica["pid"] for replica in found if replica["state"] == "RUNNING"]


def victim(cluster, split, kind):
    """An actor's process, and the one that does its work. Of the decode workers, the one with the plain stream."""
    if kind in ("fleet", "proxy"):
        return (replicas(cluster, {"fleet": "Fleet", "proxy": "EPDProxy"}[kind])[0],) * 2
    if kind == "connector":
        return (split.status()["connectors"][0]["pid"],) * 2
    engine, titles = psutil.Process(int((cluster.home / "decodes-min-tokens").read_text())), cluster.titles()

    def server(worker):
        forks = (process.pid for process, title in titles.items() if title.strip().endswith(worker["id"]))
        return next(forks, worker["pid"])

    if kind in ("encoder", "prefill"):
        (worker,) = split.workers(kind)
    else:
        (worker,) = (worker for worker in split.workers("decode") if server(worker) == engine.ppid())
    return worker["pid"], {"engine": engine.pid, "actor": worker["pid"]}.get(kind, server(worker))


def hit(cluster, servers, kind, signal):
    """Returns the traces by request, the longest pause of the plain stream, and the seconds until all is whole."""
    split, serial = servers.split, next(_serials)
    before = {worker["id"]: worker["pid"] for worker in split.status()["workers"]}
    requests = {
        name: (ask(f"{name} {serial}", image([serial, 0])), LONG | options) for name, options in STREAMS.items()
    }
    requests |= {
        stage: (ask(f"{stage} {serial}", image([serial, n])), LONG | {"max_tokens": 8})
        for stage, n in (("transfer", 0), ("prefill", 0), ("encode", 1))
    }
    arrivals = {name: [] for name in requests}

    def send(name):
        try:
            return stream(split, *requests[name], arrivals[name])
        except (httpx.TransportError, openai.APIError):
            if kind != "proxy":  # a proxy takes the connections of its own clients with it, and they ask again
                raise
            return stream(split, *requests[name], [])

    with ThreadPoolExecutor(len(requests)) as threads:
        with ExitStack() as flags:
            flags.enter_context(sabotage(cluster, "slow"))
            answers = {name: threads.submit(send, name) for name in STREAMS}
            eventually(lambda: all(len(arrivals[name]) > 3 or answers[name].done() for name in STREAMS), 60, 0.02)
            for stage in ("transfer", "prefill", "encode"):
                flags.enter_context(sabotage(cluster, f"stall-{stage}"))
                answers[stage] = threads.submit(send, stage)
                eventually((cluster.home / f"stalled-{stage}").exists, period=0.02)
            flags.enter_context(sabotage(cluster, "stall-decode"))
            actor, pid = victim(cluster, split, kind)
            os.kill(actor if signal == SIGKILL else pid, signal)
            began = time.monotonic()
            if signal == SIGKILL:  # a server outlives its actor by a moment, in which it could finish the stalled work
                eventually(lambda: is_dead(pid), period=0.01)
        ours = {name: answer.result() for name, answer in answers.items()}
    times = [began, *(at for at, _ in arrivals["plain"] if at > began)]
    pause = max((b - a for a, b in pairwise(times)), default=0)
    traces = {} if kind in ("proxy", "fleet") else {name: split.trace(answer["id"]) for name, answer in ours.items()}

    def whole():
        if not is_dead(pid):
            return False
        serve = replicas(cluster, "Fleet") + replicas(cluster, "EPDProxy")
        if len(serve) != 3 or pid in serve:
            return False
        status = split.status()
        return [part["state"] for part in status["workers"] + status["connectors"]] == ["ready"] * 5

    eventually(whole, 300, 0.5)
    healed = time.monotonic() - began
    for name, answer in ours.items():
        assert_same(answer, stream(servers.reference, *requests[name], []), path=name)
    split.wait_until_idle(timeout=45)
    after = {worker["id"]: worker["pid"] for worker in split.status()["workers"]}
    assert len(before.items() - after.items()) == (kind not in ("connector", "fleet", "proxy")), (
        "a healthy engine reloaded"
    )
    assert sum("EngineCore" in process.name() for process in cluster.processes()) == 4
    return traces, pause, healed
