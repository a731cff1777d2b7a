"""What private clusters that start at the same time must not share. None of this starts Ray."""

import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from ray_epd.app.driver import deploy, local_cluster
from ray_epd.app.driver.local_cluster import HOST, LocalCluster
from ray_epd.configs.errors import DeploymentError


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
        process = threads.submit(local_cluster._start_for_life, command).result()
    assert process.wait() == 3
