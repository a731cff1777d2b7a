"""The autoscaler with real engines, under traffic that shifts from images to long answers to nothing."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from itertools import count, pairwise

import pytest

from ray_epd.app import connect
from tests.support.checkpoints import checkpoint
from tests.support.media import ask, image
from tests.support.sabotage import ENGINE
from tests.support.servers import CPU_FLAGS, Cluster, eventually
from tests.support.updating import Operator

pytestmark = [pytest.mark.full, pytest.mark.timeout(1500)]
ARGS = {
    "engine": {"max_model_len": 2048, "max_num_seqs": 8, "mm_processor_kwargs": {"do_image_splitting": False}},
    "prefill": {"replicas": 1},
    "routing": {},
    "targets": {"first_token": 30, "token_gap": 2},
    "autoscale": {"max_devices": 4, "max_replicas": {"encoder": 2, "decode": 2}},
}


def test_the_fleet_follows_its_traffic(request):
    with (
        Cluster(session=request.session) as cluster,
        cluster.split("HuggingFaceTB/SmolVLM-256M-Instruct", **ARGS) as split,
    ):
        epd, serials, most = connect(split.url), count(), 0

        def ready(role):
            nonlocal most
            workers = split.status()["workers"]
            most = max(most, sum(worker["node"] is not None for worker in workers))
            return {worker["pid"] for worker in workers if (worker["role"], worker["state"]) == (role, "ready")}

        def until(condition, clients, chat):
            """Any failed request raises."""
            stop = threading.Event()

            def client():
                while not stop.is_set():
                    chat(next(serials))

            with ThreadPoolExecutor(clients) as threads:
                running = [threads.submit(client) for _ in range(clients)]
                try:
                    eventually(condition, timeout=400, period=1)
                finally:
                    stop.set()
            for future in running:
                future.result()

        prefill = ready("prefill")
        until(lambda: len(ready("encoder")) == 2, 4, lambda n: epd.chat(ask(image(n, (512, 512)), "?"), max_tokens=2))
        until(lambda: len(ready("decode")) == 2, 16, lambda n: epd.chat(f"Story {n}", max_tokens=100, ignore_eos=True))
        assert prefill < ready("decode")  # the same process, relabelled
        eventually(lambda: len(ready("decode")) == len(split.status()["workers"]) == 1, timeout=600, period=2)

        status = split.status()
        events = [event["message"] for event in status["events"] if event["kind"] == "autoscale"]
        print(*events, sep="\n")
        sizes = [(1, 1, 1), *(tuple(map(int, re.findall(r"\d+", event)[:3])) for event in events)]
        for counts in zip(*sizes, strict=True):  # each role grows at most once, and never after it has shrunk
            changes = [after - before for before, after in pairwise(counts) if after != before]
            assert all(change < 0 for change in changes[1:]), events
        assert most == 4 and max(point["workers"]["encoder"] for point in status["history"]) == 2
        assert epd.chat(ask(image(0), "Still there?"), max_tokens=2).finish_reason


def test_an_update_at_max_devices_stays_within_them_and_fails_no_request(request):
    scales = {"max_devices": 3, "min_replicas": {"encoder": 1}}
    with (
        Cluster(session=request.session) as cluster,
        cluster.split(checkpoint("qwen_vl"), engine=CPU_FLAGS | ENGINE, autoscale=scales) as split,
        ThreadPoolExecutor(1) as thread,
    ):
        operator, placed = Operator(cluster, split), set()
        with operator.under_load():
            applying = thread.submit(operator.apply, {"decode": {"engine": {"max_num_seqs": 9}}})
            while not wait([applying], timeout=0.2).done:
                placed.add(sum(worker["node"] is not None for worker in split.status()["workers"]))
        assert applying.result().returncode == 0 and "needs its devices" in applying.result().stdout
        assert max(placed) == 3
