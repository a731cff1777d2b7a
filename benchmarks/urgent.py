"""One image beside a flood of low-priority ones: how long it waits for the encoder, against one item's time."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.figures import spread
from benchmarks.stacks import ray_epd
from tests.support.media import ask, image

FLOOD, URGENT = 12, 3


def run():
    with ray_epd(targets={"token_gap": 1}) as ours:
        return compare(ours)


def compare(server):
    def encode_stage(priority):
        messages = ask(image([random.getrandbits(32)], (512, 512)), "What is this?")
        body = {"messages": messages, "max_tokens": 1, "priority": priority}
        answer = server.http.post("/v1/chat/completions", json=body, timeout=600).raise_for_status().json()
        (stage,) = (stage for stage in server.trace(answer["id"])["stages"] if stage["name"] == "encode")
        return stage["queued_ms"] / 1000, (stage["end_ms"] - stage["start_ms"] - stage["queued_ms"]) / 1000

    with ThreadPoolExecutor(FLOOD) as threads:
        flood = threads.map(encode_stage, [10] * FLOOD)
        time.sleep(2)
        urgent = [encode_stage(0) for _ in range(URGENT)]
        waits, works = zip(*flood, strict=True)
    return {"urgent_waits_s": [wait for wait, _ in urgent], "one_item_s": spread(works), "flood_waits_s": spread(waits)}
