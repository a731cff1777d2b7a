"""The driver's blocking HTTP call, against a small server on loopback."""

import asyncio
import json
import socket
import threading
from datetime import date
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from ray_epd.app.cli.serve import _host_in_url
from ray_epd.app.client import deploy
from ray_epd.app.client.connection import RequestError, fetch
from ray_epd.app.client.local_cluster import HOST, LocalCluster
from ray_epd.app.client.progress_printer import ProgressPrinter
from ray_epd.configs.errors import DeploymentError

REFUSAL = "a long reason " * 100


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        echo = json.dumps([self.command, self.path, self.headers["Authorization"], body])
        answers = {"/empty": (200, ""), "/unhealthy": (503, ""), "/api/serve/applications/": (400, REFUSAL)}
        status, answer = answers.get(self.path, (200, echo))
        self.send_response(status)
        self.end_headers()
        self.wfile.write(answer.encode())

    do_PUT = do_GET


@pytest.fixture
def url():
    with HTTPServer((HOST, 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://{HOST}:{server.server_port}"
        server.shutdown()


@pytest.fixture
def closed_url():
    with socket.socket() as bound:
        bound.bind((HOST, 0))
        yield f"http://{HOST}:{bound.getsockname()[1]}"


def test_json_goes_both_ways_with_the_key(url):
    sent = {"yaml reads this as a date": date(2020, 1, 2)}
    method, path, key, body = fetch(f"{url}/a?b=1&c=2", sent, method="PUT", key="k")
    assert (method, path, key) == ("PUT", "/a?b=1&c=2", "Bearer k")
    assert json.loads(body) == {"yaml reads this as a date": "2020-01-02"}


def test_an_empty_answer_is_none_unless_its_status_is_an_error(url):
    assert fetch(f"{url}/empty") is None
    with pytest.raises(RequestError, match="HTTP 503"):
        fetch(f"{url}/unhealthy")


def test_proxy_variables_are_ignored(url, closed_url, monkeypatch):
    for name in ("http_proxy", "all_proxy", "HTTP_PROXY", "ALL_PROXY"):
        monkeypatch.setenv(name, closed_url)
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    assert fetch(f"{url}/a") == ["GET", "/a", None, ""]


def test_it_may_be_called_from_a_running_event_loop(url):
    async def call():
        return fetch(f"{url}/empty")

    assert asyncio.run(call()) is None


def test_a_silent_server_times_out():
    with socket.create_server((HOST, 0)) as silent, pytest.raises(RequestError, match="no answer"):
        fetch(f"http://{HOST}:{silent.getsockname()[1]}", timeout=0.1)


def test_only_a_refusal_is_blamed_on_the_config_and_it_is_shown_whole(url, closed_url, monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", "token")
    cluster = LocalCluster()
    try:
        cluster.dashboard = url
        with pytest.raises(DeploymentError, match=f"^Ray Serve refuses the config: {REFUSAL}$"):
            deploy.deploy(cluster, {"applications": []}, url, ProgressPrinter(url, print))
        cluster.dashboard = closed_url
        with pytest.raises(RequestError, match="no answer"):
            deploy.deploy(cluster, {"applications": []}, url, ProgressPrinter(url, print))
    finally:
        cluster.__exit__()


@pytest.mark.parametrize(("host", "named"), [("0.0.0.0", HOST), ("localhost", "localhost"), ("::1", "[::1]")])
def test_a_listening_address_becomes_a_valid_host_of_a_url(host, named):
    assert _host_in_url(host) == named
