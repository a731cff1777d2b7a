"""`epd logs` against a scripted server, and its route against a real Ray of two nodes."""

import json
import subprocess
import sys

import pytest

from tests.support.servers import Cluster

ON_A_CLUSTER = """
import json, os, sys, types, ray
from starlette.routing import Router
from starlette.testclient import TestClient
from ray_epd.app.proxy.http import logs
from ray_epd.configs.schema import parse
from ray_epd.connectors import messages as m

@ray.remote(num_cpus=0, resources={"elsewhere": 1})
class Talker:
    def talk(self):
        os.write(1, b"\\x1b[32mgreen\\x1b[0m\\n")
        os.write(2, b"last words\\n")
        return {"node": ray.get_runtime_context().get_node_id(), "pid": os.getpid()}

ray.init(sys.argv[1], log_to_driver=False)
talker = Talker.remote()
here = ray.get(talker.talk.remote())
ray.kill(talker)
places = {"dead": here, "lost": here | {"node": ray.NodeID.from_random().hex()}, "unplaced": {}}
departed = tuple(m.Member(id=name, role="decode", state="failed", **at) for name, at in places.items())
route = logs.route(types.SimpleNamespace(members=m.Members(departed=departed)), parse({"model": "m"}))
with TestClient(Router([route])) as client:
    answers = [client.get(f"/epd/logs/{name}") for name in places]
print(json.dumps([(answer.status_code, answer.json()) for answer in answers]))
"""


def test_both_streams_are_printed_under_the_whole_id(epd, scripted):
    scripted.answers["/epd/logs/decode-0"] = [{"id": "decode-0-1a2b", "stdout": "out\n", "stderr": "err\n"}]
    expected = "==> decode-0-1a2b, stdout <==\nout\n\n==> decode-0-1a2b, stderr <==\nerr\n"
    assert epd("logs", "decode-0") == (0, expected, "")


def test_the_servers_refusal_is_the_error(epd, scripted):
    scripted.answers["/epd/logs/x"] = [(404, {"error": {"message": "Known: decode-0-1a2b."}})]
    assert epd("logs", "x") == (1, "", "epd: Known: decode-0-1a2b.")


@pytest.mark.full
def test_the_log_of_a_dead_actor_comes_from_its_node():
    with Cluster() as cluster:
        cluster.add_node(resources={"elsewhere": 1})
        output = subprocess.check_output([sys.executable, "-c", ON_A_CLUSTER, cluster.address], env=cluster.environment)
    dead, lost, unplaced = json.loads(output.splitlines()[-1])
    assert (dead[0], dead[1]["stdout"], dead[1]["stderr"]) == (200, "green\n", "last words\n")
    assert lost[0] == 503 and "node of lost is gone" in lost[1]["error"]["message"]
    assert unplaced[0] == 404 and "has not run on any node" in unplaced[1]["error"]["message"]
