"""The order of a real encoder's queue, with requests from two proxy replicas."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.media import ask, image
from tests.support.sabotage import sabotage
from tests.support.servers import eventually

pytestmark = pytest.mark.ci
FLOOD = 12


def test_an_urgent_image_passes_all_that_wait(epd, split, cluster):
    def encode_stage(number, priority):
        trace = epd.trace(epd.chat(ask(image([number, 15], (448, 448)), "What?"), max_tokens=1, priority=priority))
        (stage,) = (stage for stage in trace["stages"] if stage["name"] == "encode")
        return trace["arrived_at"] + (stage["start_ms"] + stage["queued_ms"]) / 1000, stage["queued_ms"]

    def jobs():
        (encoder,) = split.workers("encoder")
        return encoder["running"] + encoder["waiting"]

    with sabotage(cluster, "slow"):
        for number in range(100, 104):  # so that the encoder learns how long an item takes, and holds few at a time
            encode_stage(number, 0)
    with ThreadPoolExecutor(FLOOD + 1) as threads:
        with sabotage(cluster, "stall-encode"):
            flood = threads.map(encode_stage, range(FLOOD), [5] * FLOOD)
            eventually(lambda: jobs() == FLOOD)
            urgent = threads.submit(encode_stage, FLOOD, 0)
            eventually(lambda: jobs() == FLOOD + 1)
        began, waited = urgent.result()
        assert waited > 0 and sum(other < began for other, _ in flood) <= 4  # those that the engine held
