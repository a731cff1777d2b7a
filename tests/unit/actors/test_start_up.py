"""What the fleet, a worker and a connector settle before any engine starts."""

import os

import pytest
from ray._private.accelerators import NPUAcceleratorManager

from ray_epd.actors.connector import Connector
from ray_epd.actors.transport_choice import Choice, Obstacles, choose
from ray_epd.actors.worker import actor
from ray_epd.actors.worker.spec import WorkerSpec
from ray_epd.configs.errors import DeploymentError
from ray_epd.configs.schema import TransferConfig, parse
from ray_epd.connectors.rpc.own_address import own_address
from tests.support.fake_mooncake import Network

FINE, NO_RDMA, NO_MOONCAKE = Obstacles(), Obstacles(to_rdma="no card"), Obstacles(to_mooncake="no library")


def choice(device, obstacles, wanted):
    return choose(TransferConfig(**wanted), device, {"prefill-0": FINE, "decode-0": obstacles})


@pytest.mark.parametrize(
    ("device", "obstacles", "wanted", "expected", "warns"),
    [
        ("cuda", FINE, {}, "mooncake rdma", False),
        ("cuda", NO_RDMA, {}, "p2p", True),
        ("cuda", NO_RDMA, {"backend": "mooncake"}, "mooncake tcp", True),
        ("cuda", NO_RDMA, {"protocol": "tcp"}, "mooncake tcp", False),
        ("cuda", NO_RDMA, {"backend": "p2p"}, "p2p", False),
        ("cuda", NO_RDMA, {"backend": "vllm"}, "vllm tcp", False),
        ("cpu", NO_RDMA, {}, "mooncake tcp", False),
        ("cpu", FINE, {}, "mooncake rdma", False),
        ("cpu", NO_MOONCAKE, {}, "p2p", True),
        ("npu", NO_RDMA, {}, "mooncake ascend", False),
    ],
)
def test_one_workers_obstacle_decides_for_all(device, obstacles, wanted, expected, warns):
    chosen = choice(device, obstacles, wanted)
    assert f"{chosen.backend} {chosen.protocol}".startswith(expected)
    assert ("decode-0: no " in (chosen.warning or "")) == warns


@pytest.mark.parametrize(
    ("obstacles", "wanted", "expected"),
    [
        (NO_RDMA, {"protocol": "rdma"}, "transfer.protocol: RDMA does not work on decode-0: no card"),
        (NO_MOONCAKE, {"backend": "mooncake"}, "transfer.backend: decode-0: no library"),
    ],
)
def test_what_the_config_names_is_never_replaced(obstacles, wanted, expected):
    with pytest.raises(DeploymentError, match=expected):
        choice("cuda", obstacles, wanted)


@pytest.fixture
def environment(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    return os.environ


def test_a_worker_lists_its_npus_in_ascending_order(environment, monkeypatch):
    monkeypatch.setattr(actor.ray.util, "get_node_ip_address", lambda: "127.0.0.1")
    NPUAcceleratorManager.set_current_process_visible_accelerator_ids(list({8, 9, 10, 7}))
    assert environment["ASCEND_RT_VISIBLE_DEVICES"] == "8,9,10,7"
    actor.Worker(WorkerSpec("decode-0", "decode", 0, parse({"model": "m"}), "npu", 1))
    assert environment["ASCEND_RT_VISIBLE_DEVICES"] == "7,8,9,10"


def test_a_pool_that_cannot_be_registered_still_serves(environment, caplog):
    config = parse({"model": "m", "transfer": {"pool_size": "1MiB"}})
    with Network(locked_bytes=64 << 10).process(lambda: None):
        assert Connector("c", config, "cuda", Choice("mooncake", "rdma"))._pool("127.0.0.1")._mooncake is None
    assert "over plain TCP. Mooncake could not register 1 MiB" in caplog.text


def test_a_rank_that_was_given_no_address_takes_the_one_that_leads_to_its_worker(environment):
    assert own_address("127.0.0.1") == "127.0.0.1"
    environment["VLLM_HOST_IP"] = "127.0.0.2"
    assert own_address("127.0.0.1") == "127.0.0.2"
