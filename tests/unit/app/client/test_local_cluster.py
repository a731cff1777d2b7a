"""What private clusters that start at the same time must not share. None of this starts Ray."""

import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from unittest.mock import Mock

import pytest

from ray_epd.app.client import deploy, local_cluster
from ray_epd.app.client.local_cluster import HOST, LocalCluster
from ray_epd.configs.errors import DeploymentError
from ray_epd.connectors.layout.copies import TransferError
from ray_epd.connectors.transports.mooncake import load_engine


@pytest.fixture
def clusters():
    with ExitStack() as ends:
        yield [ends.push(LocalCluster()) for _ in range(2)]


def test_a_held_port_is_for_its_clusters_server_alone(clusters):
    ours, other = clusters
    port = ours.hold_port()
    assert ours.hold_port(port) == port != other.hold_port()
    with pytest.raises(DeploymentError, match=f"port {port} .*http_options.port"):
        other.deploy(deploy.serve_config({}, port))
    socket.create_server((HOST, port), reuse_port=True).close()  # as Serve binds it
    ours.__exit__()
    assert other.hold_port(port) == port


def test_a_port_on_which_another_serve_listens_is_refused(clusters):
    with socket.create_server((HOST, 0), reuse_port=True) as theirs, pytest.raises(DeploymentError, match="in use"):
        clusters[0].hold_port(theirs.getsockname()[1])


def test_first_starts_agree_on_one_token(tmp_path, monkeypatch):
    monkeypatch.delenv("RAY_AUTH_TOKEN", raising=False)
    for attempt in range(20):
        monkeypatch.setenv("RAY_AUTH_TOKEN_PATH", str(path := tmp_path / str(attempt) / "token"))
        with ThreadPoolExecutor(8) as threads:
            tokens = set(threads.map(lambda _: local_cluster._ray_token(), range(8)))
        assert tokens == {path.read_text()} != {""} and path.stat().st_mode & 0o777 == 0o600


def test_ray_outlives_the_thread_that_started_it():
    with ThreadPoolExecutor(1) as threads:
        command = [sys.executable, "-c", "import time; time.sleep(0.3); exit(3)"]
        process = threads.submit(local_cluster._start_with_death_signal, command).result()
    assert process.wait() == 3


def test_a_shell_that_is_set_up_for_many_nodes_does_not_open_a_private_cluster(tmp_path, monkeypatch):
    interfaces = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "HCCL_SOCKET_IFNAME", "UCX_NET_DEVICES")
    for name in (*interfaces, "HCCL_IF_IP", "VLLM_PLUGINS", "RAY_preload_python_modules"):
        monkeypatch.setenv(name, "theirs")
    environment = local_cluster.private_environment(tmp_path)
    assert {environment[name] for name in interfaces} == {"lo"} and environment["HCCL_IF_IP"] == HOST
    assert environment["RAY_preload_python_modules"] == "theirs,ray_epd.actors.loopback_servers"
    assert environment["VLLM_PLUGINS"] == "theirs,ray_epd_loopback"
    monkeypatch.delenv("VLLM_PLUGINS")
    assert "VLLM_PLUGINS" not in local_cluster.private_environment(tmp_path)  # a list would turn the others off


def test_mooncake_is_not_loaded_where_its_ports_could_not_be_closed(monkeypatch):
    """As before Linux 5.7. `auto` then chooses p2p, as for any Mooncake that does not load."""
    monkeypatch.setenv("RAY_EPD_CLUSTER", "home")
    monkeypatch.setattr(socket.socket, "setsockopt", Mock(side_effect=PermissionError(1, "Operation not permitted")))
    with pytest.raises(TransferError, match=r"needs Linux 5\.7"):
        load_engine()
