"""Ten minutes of schemathesis against real engines. FUZZ_SECONDS sets another length."""

import os
from collections import Counter

import psutil
import pytest

from tests.support.checkpoints import checkpoint
from tests.support.faults import replicas
from tests.support.fuzzing import fuzz
from tests.support.media import ask
from tests.support.parity import assert_split
from tests.support.servers import CPU_FLAGS

SECONDS = int(os.environ.get("FUZZ_SECONDS", "600"))
API = {"enable_scale_out": True, "enable_auto_tool_choice": True, "tool_call_parser": "hermes"}
GROWTH = 150 << 20  # that caches with a bound, such as the traces, may take as they fill


@pytest.mark.full
@pytest.mark.timeout(SECONDS + 900)
def test_random_requests_cause_no_500_no_restart_and_no_growth(cluster):
    with cluster.split(checkpoint("qwen_vl"), engine=CPU_FLAGS, api=API) as split:

        def processes():
            return {*replicas(cluster, "EPDProxy"), *(worker["pid"] for worker in split.status()["workers"])}

        def memory():
            ours = [p for p, title in cluster.titles().items() if "VLLM" in title or "ray-epd::" in title]
            return {p.pid: p.memory_info().rss for p in (*ours, *map(psutil.Process, first))}

        first = processes()
        answers = fuzz(split, "--seed", "1", "--max-time", str(SECONDS // 2), "--phases", "fuzzing")
        warm = memory()
        answers += fuzz(split, "--seed", "2", "--max-time", str(SECONDS // 2))
        print(Counter(answer["status"] for answer in answers), *(a for a in answers if a["failed"]), sep="\n")
        assert processes() == first
        growth = {pid: size - warm[pid] for pid, size in memory().items()}
        print("growth in MiB:", [size >> 20 for size in growth.values()])
        assert not any(answer["failed"] for answer in answers)
        assert max(growth.values()) < GROWTH
        split.wait_until_idle(timeout=30)
        reply = split.http.post("/v1/chat/completions", json={"messages": ask("Still there?"), "max_tokens": 2})
        assert_split(split.trace(reply.json()["id"]))
