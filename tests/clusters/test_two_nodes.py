"""A Ray cluster of two nodes on this machine, with encoder and decode on one and prefill on the other."""

import json

import pytest

from tests.support.checkpoints import checkpoint
from tests.support.media import ask, picture
from tests.support.parity import Pair, assert_split
from tests.support.servers import CPU_FLAGS, Cluster, eventually, plain

pytestmark = pytest.mark.full


@pytest.fixture(scope="module")
def nodes():
    with (
        Cluster(f"--resources={json.dumps({'east': 9})}") as cluster,
        plain(checkpoint("qwen_vl"), CPU_FLAGS) as reference,
    ):
        cluster.add_node(f"--resources={json.dumps({'west': 9})}")
        eventually(lambda: len(cluster.listing("nodes")) == 2, 60)
        yield cluster, reference


@pytest.mark.parametrize("backend", ["mooncake", "p2p"])
def test_embeddings_and_kv_cross_between_nodes(nodes, backend):
    cluster, reference = nodes
    east, west = {"resources": {"east": 1}}, {"resources": {"west": 1}}
    roles = {"encoder": east, "prefill": west, "decode": east}
    with cluster.split(reference.model, engine=CPU_FLAGS, transfer={"backend": backend}, **roles) as split:
        servers = Pair(split, reference.wait())
        _, trace = servers.chat(ask(picture(1), picture(2, (320, 320)), "Far away?"))
        assert_split(trace, encoded=2, transport=backend)
        assert_split(servers.chat(ask("Again", picture(2, (320, 320))))[1], reused=1, transport=backend)
        status = split.status()
        node = {worker["role"]: worker["node"] for worker in status["workers"]}
        assert node["encoder"] == node["decode"] != node["prefill"]
        embeddings = sum(stage["bytes"] for stage in trace["stages"] if stage["name"] == "encode")
        assert {pool["node"]: pool["bytes_used"] for pool in status["connectors"]} == dict.fromkeys(
            node.values(), embeddings
        )
        split.wait_until_idle()
