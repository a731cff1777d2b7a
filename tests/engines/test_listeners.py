"""No other host can reach a private cluster, whatever its engines open to find each other or to move KV."""

import pytest

from tests.support.checkpoints import checkpoint
from tests.support.listeners import assert_only_on_loopback
from tests.support.media import tokens
from tests.support.parity import assert_split
from tests.support.servers import AS_ON_ACCELERATORS, CPU_FLAGS

pytestmark = pytest.mark.full

TENSOR, DATA = {"engine": {"tensor_parallel_size": 2}}, {"engine": {"data_parallel_size": 2}}
EVENTS = {"engine": {"kv_events_config": {"enable_kv_cache_events": True, "publisher": "zmq"}}}  # at tcp://*:5557
NIXL = {"backend": "vllm", "connector": {"kv_connector": "NixlConnector", "kv_buffer_device": "cpu"}}
CASES = {
    "tensor and data parallel": ("mooncake", {"prefill": TENSOR, "decode": DATA}),
    "p2p, tensor parallel, events": ("p2p", {"transfer": {"backend": "p2p"}, "prefill": TENSOR, "decode": EVENTS}),
    "spawned": ("mooncake", {"decode": DATA, "environment": AS_ON_ACCELERATORS}),
    "stock connector": ("NixlConnector", {"transfer": NIXL}),
}


@pytest.mark.parametrize(("transport", "args"), CASES.values(), ids=CASES)
def test_everything_listens_on_loopback_only(cluster, transport, args):
    with cluster.split(checkpoint("llama"), engine=CPU_FLAGS, **args) as split:
        answer = split.openai.completions.create(model=split.model, prompt=tokens(1, 100), max_tokens=2)
        assert_split(split.trace(answer.id), transport=transport)  # p2p opens its ports at the first hand-off
        assert_only_on_loopback(cluster)
