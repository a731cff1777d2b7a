"""No image gets another's answer, whatever vLLM calls it, whichever proxy replica takes it, and after a restart."""

import os
import random
from itertools import product
from signal import SIGKILL

import pytest

from tests.support.checkpoints import checkpoint
from tests.support.faults import replicas
from tests.support.media import ask, image
from tests.support.parity import Pair, assert_split
from tests.support.servers import CPU_FLAGS, eventually, plain

pytestmark = pytest.mark.full
PROCESSOR_CACHES = {"off": {"mm_processor_cache_gb": 0}, "lru": {}}  # `mm_processor_cache_type` is refused


@pytest.fixture(scope="module")
def reference():
    with plain(checkpoint("qwen_vl"), CPU_FLAGS) as reference:
        yield reference


@pytest.mark.parametrize(("prefixes", "processor"), list(product((False, True), PROCESSOR_CACHES)))
def test_distinct_images_through_two_proxies_and_a_restart(cluster, reference, prefixes, processor):
    engine = CPU_FLAGS | {"enable_prefix_caching": prefixes} | PROCESSOR_CACHES[processor]
    seeds = iter(random.Random(0).sample(range(10**6), 24))

    def send_new_images():
        for _ in range(12):
            assert_split(servers.chat(ask(image(next(seeds), (256, 256)), "What is it?"))[1], encoded=1)

    with cluster.split(reference.model, engine=engine, proxy={"replicas": 2}) as split:
        servers, first = Pair(split, reference.wait()), set(replicas(cluster, "EPDProxy"))
        send_new_images()
        for pid in first:
            os.kill(pid, SIGKILL)
        eventually(lambda: len(set(replicas(cluster, "EPDProxy")) - first) == 2 and split.healthy(), 300, 0.5)
        send_new_images()
