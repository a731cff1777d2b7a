"""`launch`, on a private cluster and on one of the user's."""

import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from ray_epd.app import launch
from tests.support.checkpoints import checkpoint
from tests.support.parity import assert_split
from tests.support.servers import CPU_FLAGS, ROOT, Cluster, no_shared_memory_left

ON_A_CLUSTER = """
import json, sys, httpx, ray
from ray import serve
from ray_epd.app import RequestError, build, connect, launch

address, port, model, engine = *sys.argv[1:4], json.loads(sys.argv[4])
args = {"engine": engine, "routing": {"split": "always"}}
ray.init(address, log_to_driver=False)
serve.start(http_options={"host": "127.0.0.1", "port": int(port)})
with launch(model, **args) as epd:
    pieces = list(epd.stream("Tell.", max_tokens=20, ignore_eos=True))
    seen = {"trace": epd.trace(pieces[0]), "over_http": connect(epd.url).trace(pieces[0])}
    seen["texts"] = ["".join(p.text for p in epd.stream("Tell.", max_tokens=9, temperature=0))]
    seen["page"] = httpx.get(f"{epd.url}/epd/", trust_env=False).status_code
    try:
        epd.scale(encoder=1)
    except RequestError as error:
        seen["refusal"] = str(error)
seen["left"] = list(serve.status().applications)

@serve.deployment(ray_actor_options={"num_cpus": 0})
class Outer:
    def __init__(self, handle):
        self.epd = connect(handle)

    async def ask(self):
        return (await self.epd.achat("Tell.", max_tokens=9, temperature=0)).text

seen["texts"].append(serve.run(Outer.bind(build({"model": model} | args))).ask.remote().result())
print(json.dumps(seen))
"""


@pytest.mark.full
def test_the_example_that_launches_a_model():
    with no_shared_memory_left():
        output = subprocess.check_output([sys.executable, ROOT / "docs/examples/ask.py"], text=True)
    assert re.match(r"(?i).*red.*\nencode on encoder.*\nprefill on prefill.*\n(.* on decode.*\n){2}.*\w", output)


@pytest.mark.full
def test_launch_uses_the_drivers_cluster_and_the_application_can_be_bound_into_another():
    with Cluster() as cluster:
        arguments = [cluster.address, str(cluster.port), checkpoint("llama"), json.dumps(CPU_FLAGS)]
        output = subprocess.check_output([sys.executable, "-c", ON_A_CLUSTER, *arguments], env=cluster.environment)
    seen = json.loads(output.splitlines()[-1])
    assert_split(seen["trace"])
    assert seen["trace"] == seen["over_http"] and seen["texts"][0] == seen["texts"][1] != ""
    assert (seen["page"], seen["left"]) == (200, []) and "takes no media" in seen["refusal"]


@pytest.mark.full
def test_several_launches_at_once_each_get_their_own_application():
    model, names = checkpoint("llama"), ["first", "second", "third"]
    engines = [CPU_FLAGS | {"served_model_name": name} for name in names]
    with no_shared_memory_left(), ExitStack() as running:
        with ThreadPoolExecutor(len(names)) as threads:
            launches = [launch(model, engine=engine, prefill={"replicas": 0}) for engine in engines]
            clients = list(threads.map(running.enter_context, launches))
        for name, client in zip(names, clients, strict=True):
            assert {client.chat("Tell.", max_tokens=2).response["model"] for _ in range(5)} == {name}
