"""The ready deployments on four nodes with Ray's logical GPUs and NPUs. No engine starts."""

import json
import subprocess
import sys
from collections import Counter
from itertools import groupby

import pytest
import yaml

from ray_epd.configs.schema import ROLES, parse
from tests.support.servers import ROOT, Cluster

pytestmark = pytest.mark.full
NODE = ("--num-cpus=16", "--num-gpus=8")


@pytest.fixture(scope="module")
def cluster():
    with Cluster(
        *NODE, f"--resources={json.dumps({'NPU': 8})}", environment={"RAY_enable_worker_prestart": "0"}
    ) as cluster:
        for _ in range(3):
            cluster.add_node(num_cpus=16, num_gpus=8, resources={"accelerator_type:H100": 1, "NPU": 8})
        yield cluster


READY = {path.stem: yaml.safe_load(path.read_text())["applications"][0]["args"] for path in ROOT.glob("configs/*.yaml")}
TWO_NODES = {"span_nodes": True, "engine": {"tensor_parallel_size": 8, "pipeline_parallel_size": 2}}
DEPLOYMENTS = READY | {"gpu-spanning": READY["gpu-rdma"] | {"decode": TWO_NODES | {"accelerator_type": "H100"}}}
DEPLOYMENTS["gpu-packed"] = {  # the small ones come first, and would take a node each
    "model": "m",
    "device": "cuda",
    "encoder": {"replicas": 0},
    "decode": {"replicas": 4, "engine": {"tensor_parallel_size": 4}},
    "prefill": {"replicas": 2, "engine": {"tensor_parallel_size": 8}},
}


@pytest.mark.parametrize("name", sorted(DEPLOYMENTS))
def test_every_worker_gets_its_own_valid_devices(cluster, name):
    config = parse(DEPLOYMENTS[name])
    driver = [sys.executable, "-m", "tests.clusters.place", cluster.address, json.dumps(DEPLOYMENTS[name])]
    workers = json.loads(subprocess.check_output(driver, env=cluster.environment).splitlines()[-1])
    typed = {n["node_id"] for n in cluster.listing("nodes") if "accelerator_type:H100" in n["resources_total"]}
    use = Counter()
    for worker in workers:
        role = worker["role"]
        assert not config.role(role).accelerator_type or set(worker["bundle_nodes"]) <= typed
        assert (worker["threads"] is None) == (
            config.device == "cuda" and config.engine_ranks(role) > 1
        )  # vLLM then chooses
        if config.device == "cpu":
            assert worker["devices"] == ["cpu"]
        elif config.spans_nodes(role):
            assert (len(worker["bundle_nodes"]), worker["visible"]) == (config.ranks(role), None)
            assert len(set(worker["bundle_nodes"])) > 1
        else:
            ids = [device.removeprefix(f"{config.device}:") for device in worker["devices"]]
            assert worker["visible"].split(",") == ids and len(set(ids)) == config.engine_ranks(role)
            assert set(ids) <= set("01234567")
            use.update({(worker["node"], i): config.role(role).device_fraction for i in ids})
    assert all(share <= 1 for share in use.values())
    assert Counter(worker["role"] for worker in workers) == +Counter(
        {role: config.role(role).replicas * config.parallel_size(role, "data") for role in ROLES}
    )
    for role in filter(config.replica_spans_nodes, ROLES):  # a gang's ranks fill one node after the other
        nodes = [worker["node"] for worker in workers if worker["role"] == role]
        assert len([*groupby(nodes)]) == len(set(nodes))
    ports = [tuple(worker["rendezvous"]) for worker in workers if worker["rendezvous"]]
    assert len(set(ports)) == len(ports) == sum(config.parallel_size(role, "data") > 1 for role in ROLES[1:])


def test_a_gang_that_finds_no_room_holds_no_device_and_gets_them_when_another_leaves(cluster):
    args = {"model": "m", "device": "cuda", "decode": {"span_nodes": True, "engine": {"data_parallel_size": 20}}}
    driver = [sys.executable, "-m", "tests.clusters.place", cluster.address, json.dumps(args), "compete"]
    meanwhile = json.loads(subprocess.check_output(driver, env=cluster.environment).splitlines()[-1])
    assert meanwhile == {"waits": True, "free": 32 - 20 - 1}


def test_options_that_ray_refuses_fail_a_start_and_not_the_fleet(cluster):
    args = {"model": "m", "device": "cuda", "decode": {"resources": {"x": 0.00001}}}
    driver = [sys.executable, "-m", "tests.clusters.place", cluster.address, json.dumps(args)]
    errors = subprocess.run(driver, env=cluster.environment, capture_output=True, text=True, check=False).stderr
    assert "DeploymentError: decode-0-test: Ray refuses its options" in errors
