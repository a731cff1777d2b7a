"""The bottleneck is the stage whose work waits, wherever that work has gone."""

import pytest

from ray_epd.app.proxy.observe import bottleneck, stage_usage
from ray_epd.app.proxy.observe.stage_usage import WorkerLoad
from ray_epd.connectors.records import Usage

HERE, THERE = frozenset({("node", "cuda:0")}), frozenset({("node", "cuda:1")})
FULL_PREFILL = WorkerLoad("prefill", Usage(1, 2), HERE, prompts=3)
PACED = WorkerLoad("decode", Usage(1, 0, 30), HERE, has_slack=True)
CASES = {
    "decode takes prompts": ([FULL_PREFILL, WorkerLoad("decode", Usage(1, 5, 2), prompts=9)], "prefill"),
    "decode is out of pages": (
        [FULL_PREFILL, WorkerLoad("decode", Usage(1, 5, 2), prompts=9, cache_used=0.95)],
        "decode",
    ),
    "prompts pass an idle prefill by": (
        [WorkerLoad("prefill", Usage()), WorkerLoad("decode", Usage(1, 5), prompts=9)],
        "decode",
    ),
    "there is no prefill": ([WorkerLoad("decode", Usage(1, 5), prompts=9)], "decode"),
    "prefill encodes": (
        [WorkerLoad("encoder", Usage(1, 2)), WorkerLoad("prefill", Usage(1, 6), prompts=1, media=9)],
        "encoder",
    ),
    "prefill encodes a little": (
        [WorkerLoad("encoder", Usage(1, 2)), WorkerLoad("prefill", Usage(1, 6), prompts=9, media=1)],
        "prefill",
    ),
    "prefill keeps streams": (
        [WorkerLoad("prefill", Usage(1, 0.1, 9)), WorkerLoad("decode", Usage(1, 0, 60))],
        "decode",
    ),
    "decode is paced": ([WorkerLoad("prefill", Usage(0.9), HERE), PACED], None),
    "decode is paced, and prompts queue": ([FULL_PREFILL, PACED], "prefill"),
    "decode has its own device": ([WorkerLoad("prefill", Usage(0.9), THERE), PACED], "decode"),
    "its neighbour is idle": ([WorkerLoad("prefill", Usage(0.1), HERE), PACED], "decode"),
}


@pytest.mark.parametrize("case", CASES)
def test_borrowed_work_and_paced_streams_are_not_held_against_a_worker(case):
    loads, role = CASES[case]
    found = bottleneck.find(stage_usage.of(loads), {}, relabels=True)
    assert (found and found.role) == role


def test_the_reason_counts_what_queues_elsewhere():
    usage = stage_usage.of([FULL_PREFILL, FULL_PREFILL, WorkerLoad("decode", Usage(1, 5), prompts=9)])
    assert bottleneck.find(usage, {}, relabels=True).reason == "busy 100% of the time, with 9.0 requests queued"
