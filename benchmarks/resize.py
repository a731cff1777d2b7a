"""From two prefill workers and one decode worker to one and two, and back, under steady load."""

import time

from benchmarks.figures import spread
from benchmarks.stacks import ray_epd
from ray_epd.app import connect
from tests.support.traffic import go_on, steady

ROUNDS = 3


def run():
    with ray_epd(prefill={"replicas": 2}) as server:
        epd, seconds = connect(server.url), []

        def send(n):
            return epd.trace(epd.chat(f"{n}: tell a story about the sea. " * 8, max_tokens=12, ignore_eos=True))

        before = {worker["pid"] for worker in epd.status()["workers"]}
        with steady(send) as traces:
            for prefill, decode in [(1, 2), (2, 1)] * ROUNDS:
                go_on(traces, 4)
                began = time.perf_counter()
                epd.scale(prefill=prefill, decode=decode)
                seconds.append(time.perf_counter() - began)
        return {
            "seconds": spread(seconds),
            "same_processes": before == {worker["pid"] for worker in epd.status()["workers"]},
            "requests": len(traces),
            "split": sum(bool(trace["transport"]) for trace in traces),
            "recomputes": sum(trace["recomputes"] for trace in traces),
        }
