"""What must hold whether Serve's HTTP proxy or HAProxy takes the requests. `make test-haproxy` runs the second."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from signal import SIGKILL

import httpx
import psutil
import pytest

from ray_epd.configs import haproxy
from tests.support.checkpoints import checkpoint
from tests.support.faults import replicas
from tests.support.listeners import assert_only_on_loopback
from tests.support.media import ask, image
from tests.support.parity import assert_split
from tests.support.sabotage import ENGINE, sabotage
from tests.support.servers import CPU_FLAGS, eventually
from tests.support.updating import Operator

pytestmark = pytest.mark.full
KEY, ORIGIN = "sk-ingress", "https://a.test"
LONG = {"prompt": "Once upon a time", "max_tokens": 900, "ignore_eos": True, "stream": True}


@pytest.fixture(scope="module")
def split(cluster):
    args = {"engine": CPU_FLAGS | ENGINE, "api": {"allowed_origins": [ORIGIN]}, "limits": {"body_size": "1MiB"}}
    with cluster.split(checkpoint("qwen_vl"), {"VLLM_API_KEY": KEY}, **args) as split:
        yield split


@pytest.fixture(autouse=True)
def still_serves_and_holds_nothing(split):
    yield
    split.wait_until_idle(timeout=20)
    answer = split.http.post("/v1/completions", json={"prompt": "Once upon a time", "max_tokens": 2})
    assert_split(split.trace(answer.json()["id"]))


def test_the_clients_connection_ends_where_the_mode_says(split, cluster):
    def takes_it(process):
        return any(end.laddr.port == cluster.port and end.raddr for end in process.net_connections("tcp"))

    with split.http.stream("POST", "/v1/completions", json=LONG) as response:
        next(lines := response.iter_lines())
        takers = {process.name() for process in cluster.processes() if takes_it(process)}
        lines.close()
    assert takers == {"haproxy" if haproxy.is_on(cluster.environment) else "ray::ProxyActor"}


def test_nothing_listens_for_other_hosts(split, cluster):
    assert_only_on_loopback(cluster)


def test_answers_and_refusals_carry_the_cors_headers(split):
    headers = {"Origin": ORIGIN}
    preflight = httpx.options(
        f"{split.url}/v1/completions", headers=headers | {"Access-Control-Request-Method": "POST"}
    )
    unauthorized = httpx.post(f"{split.url}/v1/completions", headers=headers)
    too_large = split.http.post("/v1/completions", json={"prompt": "a" * (8 << 20)}, headers=headers)
    answered = split.http.post("/v1/completions", json=LONG | {"max_tokens": 2}, headers=headers)
    responses = preflight, unauthorized, too_large, answered
    assert [response.status_code for response in responses] == [200, 401, 413, 200]
    assert {response.headers["access-control-allow-origin"] for response in responses} == {ORIGIN}


def test_a_replicas_death_ends_its_streams_and_frees_their_jobs(split, cluster):
    (pid,) = replicas(cluster, "EPDProxy")
    with sabotage(cluster, "slow"), split.http.stream("POST", "/v1/completions", json=LONG) as response:
        next(lines := response.iter_lines())
        os.kill(pid, SIGKILL)
        with suppress(httpx.RemoteProtocolError, httpx.ReadError):
            assert "data: [DONE]" not in list(lines)
    eventually(lambda: set(replicas(cluster, "EPDProxy")) - {pid} and split.healthy(), 120, 0.5)


def test_an_update_that_replaces_the_proxies_fails_no_request(split, cluster):
    operator, (old,) = Operator(cluster, split, KEY), replicas(cluster, "EPDProxy")
    with operator.under_load():
        assert operator.apply({"proxy": {"max_replicas": 2}}).returncode == 0
    eventually(lambda: not psutil.pid_exists(old), 60)


def test_a_busy_proxy_is_named_and_gets_a_second_replica(split, cluster):
    """It needs the bounds that the test before it has set."""
    done, body = threading.Event(), {"messages": ask(image(1, (4000, 3000)))}

    def flood():
        while not done.is_set():
            split.http.post("/tokenize", json=body).raise_for_status()

    with ThreadPoolExecutor(2) as threads:
        floods = [threads.submit(flood) for _ in range(2)]
        try:
            eventually(lambda: (split.status()["bottleneck"] or {}).get("role") == "proxy", 60, 0.5)
            eventually(lambda: len(cluster.applications()["epd"]["deployments"]["EPDProxy"]["replicas"]) == 2, 60, 1)
        finally:
            done.set()
    assert [flood.result() for flood in floods] == [None, None]
    eventually(lambda: len(replicas(cluster, "EPDProxy")) == 2, 120, 1)


def test_a_connection_that_idles_while_two_proxies_are_replaced_is_answered(split, cluster):
    operator, old = Operator(cluster, split, KEY), replicas(cluster, "EPDProxy")
    assert len(old) == 2, "the test before it leaves two"
    limits = httpx.Limits(keepalive_expiry=None)
    with httpx.Client(base_url=split.url, headers=split.http.headers, limits=limits, timeout=60) as idle:
        assert idle.get("/v1/models").status_code == 200
        assert operator.apply({"proxy": {"max_replicas": 1}}).returncode == 0
        eventually(lambda: not any(map(psutil.pid_exists, old)), 60)
        assert idle.get("/v1/models").status_code == 200
