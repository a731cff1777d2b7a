"""Ray's real out-of-memory killer, on a cluster that takes any use of memory for too much."""

import subprocess
import sys

import pytest

from tests.support.servers import Cluster

pytestmark = pytest.mark.full
DRIVER = """
import asyncio, sys, ray
from ray_epd.actors.fleet.ray_launcher import RayLauncher

async def cause():
    launcher = RayLauncher("epd")
    launcher._handles["victim"] = ray.remote(type("Victim", (), {})).remote()
    while not (found := await launcher.cause_of_death("victim")):
        await asyncio.sleep(0.1)
    return found

ray.init(sys.argv[1], log_to_driver=False)
print(asyncio.run(cause()))
"""


def test_a_death_by_rays_out_of_memory_killer_is_named():
    with Cluster(environment={"RAY_memory_usage_threshold": "0.001"}) as cluster:
        driver = [sys.executable, "-c", DRIVER, cluster.address]
        said = subprocess.check_output(driver, env=cluster.environment, text=True, timeout=120)
    assert said.splitlines()[-1].startswith("Ray's out-of-memory killer ended it")
