"""What the fleet, a worker and a connector settle before any engine starts."""

import os

import pytest
from ray._private.accelerators import NPUAcceleratorManager

from ray_epd.actors.connector import Connector
from ray_epd.actors.transport_choice import (
    HAND_OFF_FAILED,
    Choice,
    Obstacles,
    after_failure,
    after_trial,
    choose,
    trial_pair,
)
from ray_epd.actors.worker import actor
from ray_epd.actors.worker.spec import WorkerSpec
from ray_epd.configs import digests
from ray_epd.configs.errors import DeploymentError
from ray_epd.configs.schema import TransferConfig, parse
from ray_epd.connectors.messages import Member
from ray_epd.connectors.rpc.own_address import own_address
from ray_epd.connectors.transports.trial import TimedRead
from tests.support.fake_mooncake import Network

FINE, NO_RDMA, NO_MOONCAKE = Obstacles(), Obstacles(to_rdma="no card"), Obstacles(to_mooncake="no library")


def choice(device, obstacles, wanted):
    return choose(parse({"model": "m", "transfer": wanted}), device, {"prefill-0": FINE, "decode-0": obstacles})


@pytest.mark.parametrize(
    ("device", "obstacles", "wanted", "expected", "warns"),
    [
        ("cuda", FINE, {}, "mooncake rdma", False),
        ("cuda", NO_RDMA, {}, "p2p", True),
        ("cuda", NO_RDMA, {"backend": "mooncake"}, "mooncake tcp", True),
        ("cuda", NO_RDMA, {"protocol": "tcp"}, "mooncake tcp", False),
        ("cuda", NO_RDMA, {"backend": "p2p"}, "p2p", False),
        ("cuda", NO_RDMA, {"backend": "vllm", "connector": {"kv_connector": "NixlConnector"}}, "vllm tcp", False),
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


RDMA, NVLINK, FAILED = TimedRead(1 / 40e9), TimedRead(1 / 100e9), TimedRead(error="no route")
ON_ONE_DEVICE = {"prefill": {"device_fraction": 0.5}, "decode": {"device_fraction": 0.5}}


@pytest.mark.parametrize(
    ("rdma", "p2p", "args", "expected", "said"),
    [
        (RDMA, NVLINK, {}, "p2p rdma", "100 GB/s between a and b, and RDMA 40"),
        (RDMA, TimedRead(1 / 45e9), {}, "mooncake rdma", ""),
        (RDMA, FAILED, {}, "mooncake rdma", ""),
        (FAILED, RDMA, {}, "p2p tcp", "a and b: no route"),
        (RDMA, NVLINK, ON_ONE_DEVICE, "mooncake rdma", ""),
        (FAILED, NVLINK, ON_ONE_DEVICE, "mooncake tcp", "a and b: no route"),
        (RDMA, NVLINK, {"transfer": {"backend": "mooncake"}}, "mooncake rdma", ""),
        (FAILED, RDMA, {"transfer": {"backend": "mooncake"}}, "mooncake tcp", "a and b: no route"),
    ],
)
def test_a_timed_read_decides_between_rdma_and_p2p(rdma, p2p, args, expected, said):
    chosen = after_trial(parse({"model": "m", **args}), "cuda", "a and b", rdma, p2p)
    assert f"{chosen.backend} {chosen.protocol}" == expected
    assert said in chosen.warning if said else chosen.warning is None


def test_the_read_is_timed_across_nodes_if_the_fleet_has_several():
    places = ("x", "cuda:0"), ("x", "cuda:0"), ("x", "cuda:1"), ("y", "cuda:0")
    workers = [Member(id="w", role="decode", state="placing", node=n, devices=(d,)) for n, d in places]
    over_rdma = Choice("mooncake", "rdma")
    assert trial_pair(TransferConfig(), over_rdma, workers) == (workers[0], workers[3])
    assert trial_pair(TransferConfig(), over_rdma, workers[:3]) == (workers[0], workers[2])
    assert trial_pair(TransferConfig(protocol="rdma"), over_rdma, workers) is None
    assert trial_pair(TransferConfig(), Choice("mooncake", "tcp"), workers) is None


@pytest.mark.parametrize(
    ("transfer", "error", "falls_back"),
    [
        ({}, "Mooncake could not register 60,000 MiB", True),
        ({}, "Mooncake would copy too many pieces", True),
        ({}, "CUDA out of memory", False),
        ({"backend": "mooncake"}, "Mooncake could not read", False),
        ({"protocol": "rdma"}, "Mooncake could not read", False),
    ],
)
def test_p2p_stands_in_only_for_a_mooncake_that_we_chose(transfer, error, falls_back):
    other = after_failure(parse({"model": "m", "transfer": transfer}), Choice("mooncake", "rdma"), error)
    assert (other and other.backend) == ("p2p" if falls_back else None)


def test_mooncake_comes_back_if_p2p_has_won_the_timed_read_and_fails_a_hand_off():
    config = parse({"model": "m"})
    quicker, error = after_trial(config, "cuda", "a and b", RDMA, NVLINK), f"decode-0: {HAND_OFF_FAILED}: NCCL error"
    other = after_failure(config, quicker, error)
    assert quicker.pools_use_mooncake and (other.backend, other.protocol) == ("mooncake", "rdma")
    assert after_failure(config, quicker, "CUDA out of memory") is None
    assert after_failure(config, after_failure(config, other, "Mooncake could not read"), error) is None


def test_a_change_that_chooses_the_transport_anew_replaces_both_ends_of_a_hand_off():
    apart, together = parse({"model": "m", "prefill": {"device_fraction": 0.5}}), parse({"model": "m", **ON_ONE_DEVICE})
    assert digests.transport(apart) != digests.transport(together)
    assert digests.settings(apart, "prefill", {}) != digests.settings(together, "prefill", {})
    assert digests.handoff(apart, {}) != digests.handoff(together, {})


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


def test_a_pool_opens_no_mooncake_port_when_kv_moves_by_p2p(environment):
    config = parse({"model": "m", "transfer": {"pool_size": "1MiB"}})
    with Network().process(lambda: None):
        assert (
            Connector("c", "epd", config, "cuda", Choice("mooncake", "rdma"))._pool("127.0.0.1")._mooncake is not None
        )
        assert Connector("c", "epd", config, "cuda", Choice("p2p", "rdma"))._pool("127.0.0.1")._mooncake is None


def test_a_pool_that_cannot_be_registered_still_serves(environment, caplog):
    config = parse({"model": "m", "transfer": {"pool_size": "1MiB"}})
    with Network(locked_bytes=64 << 10).process(lambda: None):
        assert Connector("c", "epd", config, "cuda", Choice("mooncake", "rdma"))._pool("127.0.0.1")._mooncake is None
    assert "over plain TCP. Mooncake could not register 1 MiB" in caplog.text


def test_a_rank_that_was_given_no_address_takes_the_one_that_leads_to_its_worker(environment):
    assert own_address("127.0.0.1") == "127.0.0.1"
    environment["VLLM_HOST_IP"] = "127.0.0.2"
    assert own_address("127.0.0.1") == "127.0.0.2"
