"""Start-up, idle CPU, memory, and the pace of a text stream while images arrive: ray-epd, then one vLLM server."""

import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from statistics import median
from typing import Any

import psutil

from benchmarks.stacks import one_server, ray_epd
from tests.support.media import ask, image
from tests.support.servers import Server

ROUNDS, IDLE_S = 5, 20


def run() -> dict[str, Any]:
    figures = {}
    for name, stack in (("ray-epd", ray_epd), ("vllm", one_server)):
        began = time.monotonic()
        with stack() as server:
            figures[name] = {"ready_s": round(time.monotonic() - began)} | _gaps(server)
            figures[name] |= _memory(server.processes()) | {"idle_cores": _idle(server.processes())}
    return figures


def _idle(processes: list[psutil.Process]) -> float:
    def used() -> float:
        return sum(sum(process.cpu_times()[:2]) for process in processes)

    time.sleep(2)
    before = used()
    time.sleep(IDLE_S)
    return round((used() - before) / IDLE_S, 3)


def _memory(processes: list[psutil.Process]) -> dict[str, float]:
    """PSS counts a page that several processes share once. RSS counts it for each."""
    usage = [process.memory_full_info() for process in processes]
    return {f"{kind}_gb": round(sum(getattr(u, kind) for u in usage) / 1e9, 1) for kind in ("pss", "rss")}


def _gaps(server: Server) -> dict[str, Any]:
    rounds = [_stream_beside_an_image(server, seed) for seed in range(ROUNDS)]
    return {
        "median_gap_s": round(median(gap for gaps, _ in rounds for gap in gaps), 3),
        "longest_gap_s": [round(max(gaps), 2) for gaps, _ in rounds],
        "image_answered_s": [round(seconds, 1) for _, seconds in rounds],
    }


def _stream_beside_an_image(server: Server, seed: int) -> tuple[list[float], float]:
    """The stream's gaps, from before another user sends a new image until that user has an answer."""

    def other_user() -> float:
        began = time.monotonic()
        server.openai.chat.completions.create(
            model=server.model, messages=ask(image(seed), "What is it?"), max_tokens=1
        )
        return time.monotonic() - began

    options = {"max_tokens": 1000, "stream": True, "logprobs": 0, "extra_body": {"ignore_eos": True}}
    arrivals, other = [], None
    with (
        ThreadPoolExecutor(1) as thread,
        server.openai.completions.create(model=server.model, prompt="Once", **options) as stream,
    ):
        for _ in stream:
            arrivals.append(time.monotonic())
            if other is not None and other.done():
                break
            if len(arrivals) == 5:
                other = thread.submit(other_user)
    return [b - a for a, b in pairwise(arrivals)], other.result()
