"""Kills each part of the control plane under steady streams, alone and in the middle of an update.

The head node has Ray's GCS, Serve's controller, the fleet and the janitor. The proxy and the workers are on another.
"""

import os
import signal
import time
from contextlib import suppress

import pytest

from ray_epd.app.client.connection import RequestError
from ray_epd.app.client.local_cluster import HOST
from tests.support.checkpoints import checkpoint
from tests.support.durable_cluster import DurableCluster
from tests.support.faults import replicas
from tests.support.parity import assert_split
from tests.support.sabotage import ENGINE
from tests.support.servers import CPU_FLAGS, Split, eventually
from tests.support.updating import Operator

pytestmark = [pytest.mark.full, pytest.mark.timeout(1800)]
ELSEWHERE = {"resources": {"east": 1}}
PARTS = ("controller", "fleet", "janitor", "GCS", "head node")


@pytest.fixture(scope="module")
def operator(request):
    places = {"EPDProxy": ELSEWHERE, "Fleet": {"resources": {"node:__internal_head__": 0.001}}}
    deployments = [{"name": name, "ray_actor_options": {"num_cpus": 0} | place} for name, place in places.items()]
    args = {"engine": CPU_FLAGS | ENGINE, "canary_timeout_s": 2} | dict.fromkeys(
        ("encoder", "prefill", "decode"), ELSEWHERE
    )
    with DurableCluster(request.session) as cluster:
        cluster.add_node(resources={"east": 20})
        with cluster.split(checkpoint("qwen_vl"), deployments=deployments, **args) as on_head:
            split = Split(f"http://{HOST}:{cluster.worker_port}", on_head.model)
            split.serve_config = on_head.serve_config
            eventually(split.healthy)
            yield Operator(cluster, split)


def actor_pid(cluster, name):
    with suppress(RequestError):
        return next((a["pid"] for a in cluster.listing("actors") if (a["name"], a["state"]) == (name, "ALIVE")), None)
    return None


def fleets(cluster):
    """The ids of the fleet's replicas, in any state. Serve lists none while it builds the application."""
    found = cluster.applications()["epd"]["deployments"].get("Fleet", {})
    return {replica["replica_id"] for replica in found.get("replicas", ())}


def kill(operator, part):
    """Returns once Ray has brought the part back."""
    cluster = operator.cluster
    if part == "fleet":
        os.kill(pid := replicas(cluster, "Fleet")[0], signal.SIGKILL)
        eventually(lambda: set(replicas(cluster, "Fleet")) - {pid}, 120, 0.5)
    elif part == "GCS":
        cluster.restart_gcs(after_s=15)
    elif part == "head node":
        cluster.restart_head(after_s=15)
    else:
        name = {"controller": "SERVE_CONTROLLER_ACTOR", "janitor": "epd/janitor"}[part]
        os.kill(pid := eventually(lambda: actor_pid(cluster, name), 120, 0.5), signal.SIGKILL)
        eventually(lambda: actor_pid(cluster, name) not in (None, pid), 120, 0.5)


def settled(operator):
    """The pids of the proxies, the connectors and the workers other than decode, once all is well."""
    operator.wait_for_serve("RUNNING")
    operator.wait_until_ready()
    connectors = {connector["pid"] for connector in operator.split.status()["connectors"]}
    return {*replicas(operator.cluster, "EPDProxy"), *connectors, *operator.pids("encoder", "prefill")}


@pytest.mark.parametrize("part", PARTS)
def test_its_death_costs_no_stream_and_restarts_nothing_else(operator, part):
    before, decode = settled(operator), operator.pids("decode")
    with operator.under_load() as answers:
        kill(operator, part)
        time.sleep(5)  # for Serve's health checks, which would stop a replica only now
        assert (settled(operator), operator.pids("decode")) == (before, decode)
        last = answers[-20:]
    assert {operator.epd.trace(answer)["attempts"] for answer in last} == {1}
    assert not [event for event in operator.split.status()["events"] if event["kind"] == "death"]


@pytest.mark.parametrize("part", PARTS)
def test_an_update_goes_on_through_its_death_with_the_worker_that_it_has_begun(operator, part):
    before, old, serial = settled(operator), operator.pids("decode"), 20 + PARTS.index(part)
    with operator.under_load(), operator.applying({"decode": {"engine": {"max_num_seqs": serial}}}) as result:
        (new,) = eventually(lambda: operator.pids("decode") - old - {None}, 300)
        kill(operator, part)
        assert result().returncode == 0
    assert (settled(operator), operator.pids("decode")) == (before, {new})
    assert_split(operator.epd.trace(operator.stream(serial)[1]), encoded=1)
    assert not [event for event in operator.split.status()["events"] if event["failure"]]


@pytest.mark.parametrize("part", ["controller", "head node"])
def test_so_does_an_update_that_replaces_the_proxy_and_the_fleet(operator, part):
    before, workers = settled(operator), operator.pids()
    (old,), old_fleet = replicas(operator.cluster, "EPDProxy"), fleets(operator.cluster)
    with operator.under_load(), operator.applying({"api": {"response_role": part}}) as result:
        eventually(lambda: fleets(operator.cluster) - old_fleet, 300, 0.5)
        kill(operator, part)
        assert result().returncode == 0
    assert before - settled(operator) == {old} and operator.pids() == workers
