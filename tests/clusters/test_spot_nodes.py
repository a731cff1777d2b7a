"""Where Serve puts replicas that have our deployments' preference for nodes that stay."""

import json
import subprocess
import sys
from collections import Counter

import pytest

from tests.support.servers import Cluster

pytestmark = pytest.mark.full
DRIVER = """
import json, sys, ray
from ray import serve
from ray_epd.app.deployments import OFF_SPOT_NODES

ray.init(sys.argv[1], log_to_driver=False)
serve.start(proxy_location="Disabled")
markets = {node["NodeID"]: node["Labels"].get("ray.io/market-type", "") for node in ray.nodes()}
seen = []
for count in (2, 3):
    options = {"num_cpus": 1, **OFF_SPOT_NODES}
    serve.run(serve.deployment(lambda: None, name="P", num_replicas=count, ray_actor_options=options).bind(), name="a")
    actors = ray._private.state.actors().values()
    replicas = [actor for actor in actors if actor["State"] == "ALIVE" and "SERVE_REPLICA" in actor["Name"]]
    seen.append([markets[replica["Address"]["NodeID"]] for replica in replicas])
    serve.delete("a")
print(json.dumps(seen))
"""


def test_a_spot_node_gets_a_proxy_only_if_no_other_has_room():
    with Cluster("--num-cpus=2", environment={"RAY_enable_worker_prestart": "0"}) as cluster:
        cluster.add_node(num_cpus=8, labels={"ray.io/market-type": "spot"})
        driver = [sys.executable, "-c", DRIVER, cluster.address]
        said = subprocess.check_output(driver, env=cluster.environment, text=True, timeout=120)
    assert [*map(Counter, json.loads(said.splitlines()[-1]))] == [{"": 2}, {"": 2, "spot": 1}]
