"""Resizing under load. No request may fail, and none may be computed twice."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from ray_epd.app import DeploymentError
from tests.driving.conftest import KEY
from tests.support.faults import replicas
from tests.support.media import ask, image
from tests.support.sabotage import sabotage
from tests.support.servers import eventually
from tests.support.traffic import go_on, steady
from tests.support.verify import failures, verify

pytestmark = pytest.mark.ci
START = {"encoder": 1, "prefill": 2, "decode": 1}


@pytest.fixture(autouse=True)
def back_to_the_start(epd):
    yield
    assert epd.scale(**START) == START


@pytest.fixture
def traffic(epd):
    """Yields the traces so far."""

    def send(n):
        answer = epd.chat(ask(image([n, 77]), f"Question {n}"), max_tokens=24, ignore_eos=True)
        assert answer.response["usage"]["completion_tokens"] == 24
        return epd.trace(answer)

    with steady(send) as traces:
        go_on(traces)
        yield traces
    for trace in traces:
        assert (trace["recomputes"], trace["attempts"], trace["transport"]) == (0, 1, "mooncake"), trace


def command(split, *words):
    line = [Path(sys.executable).parent / "epd", *words, "--url", split.url]
    return subprocess.run(line, env=os.environ | {"VLLM_API_KEY": KEY}, capture_output=True, text=True, check=False)


def ids(split, role):
    return {worker["id"] for worker in split.workers(role)}


def test_a_worker_moves_from_prefill_to_decode_in_the_same_processes(epd, split, cluster, traffic):
    def processes():
        return {w["pid"] for w in split.status()["workers"]}, {p for p in cluster.processes() if "VLLM" in p.name()}

    before, prefills = processes(), ids(split, "prefill")
    assert epd.scale(prefill=1, decode=2) == {"encoder": 1, "prefill": 1, "decode": 2}
    (moved,) = prefills & ids(split, "decode")
    go_on(traffic)
    since = len(traffic)
    eventually(lambda: {trace["route"]["decode"] for trace in traffic[since:]} == ids(split, "decode"), 60)
    assert moved not in {trace["route"]["prefill"] for trace in traffic[since:]}
    epd.scale(prefill=2, decode=1)
    go_on(traffic)
    assert processes() == before and len(before[1]) == 4


def test_an_encoder_comes_and_goes(epd, split, traffic):
    (first,) = ids(split, "encoder")
    assert command(split, "scale", "--encoder", "2").stdout == "Ready: 2 encoder, 2 prefill, 1 decode\n"
    (second,) = ids(split, "encoder") - {first}
    eventually(lambda: any(trace["route"]["encode"] == [second] for trace in traffic), 60)
    epd.scale(encoder=1)
    go_on(traffic)
    assert ids(split, "encoder") == {first}


def test_a_leaving_worker_finishes_its_streams_and_a_new_fleet_keeps_the_numbers(epd, split, cluster):
    epd.scale(prefill=1, decode=2)
    with sabotage(cluster, "slow"):
        streams = [epd.stream(f"Story {n}", max_tokens=200, ignore_eos=True) for n in range(4)]
        pieces = [next(stream) for stream in streams]
        with sabotage(cluster, "stall-decode"):
            epd.scale(decode=1, wait=False)
            os.kill(fleet := replicas(cluster, "Fleet")[0], signal.SIGKILL)
            eventually(lambda: set(replicas(cluster, "Fleet")) - {fleet}, 120, 0.5)
            (leaving,) = (worker for worker in split.workers("decode") if worker["state"] == "draining")
    assert [list(stream)[-1].finish_reason for stream in streams] == ["length"] * 4
    traces = list(map(epd.trace, pieces))
    assert leaving["id"] in {trace["route"]["decode"] for trace in traces}
    assert [trace["attempts"] for trace in traces] == [1] * 4
    assert epd.scale() == {"encoder": 1, "prefill": 1, "decode": 1}
    assert not [name for name in cluster.leftovers() if name.startswith("epd/") and leaving["id"] in name]


def test_scaling_back_ends_workers_that_are_still_starting(epd, split, cluster):
    before = ids(split, "decode")
    epd.scale(decode=3, wait=False)
    epd.scale(decode=1)
    assert ids(split, "decode") == before
    eventually(lambda: sum(name.startswith("epd/") for name in cluster.leftovers()) == 4 + 4 + 1 + 1)


@pytest.mark.full
def test_more_workers_than_fit_is_an_error_that_harms_nobody(epd, traffic):
    with pytest.raises(DeploymentError, match="the cluster is too small"):
        epd.scale(encoder=7)
    epd.scale(encoder=1)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ('{"decode": 0}', "decode: Input should be greater than or equal to 1"),
        ('{"decoder": 2}', "decoder: unknown key; the nearest valid one is 'decode'"),
        ('{"prefill": true}', "prefill: Input should be a valid integer"),
        ('{"encoder": 99999}', "encoder: Input should be less than or equal to 1024"),
        ("[", "body: Invalid JSON"),
    ],
)
def test_a_bad_request_changes_nothing(split, body, expected):
    refusal = split.http.post("/epd/scale", content=body, headers={"Content-Type": "application/json"})
    assert refusal.status_code == 400 and refusal.json()["error"]["message"].startswith(expected)
    assert split.status()["replicas"] == START


@pytest.mark.parametrize("route", ["/epd/scale", "/epd/verify"])
def test_scaling_and_verifying_need_the_key_and_json(split, route):
    assert split.http.post(route, json={"decode": 2}, headers={"Authorization": ""}).status_code == 401
    assert split.http.post(route, data={"decode": 2}).status_code == 415


def test_verify_passes_beside_traffic_and_its_report_has_no_key(split, traffic):
    report = verify(split.url, KEY)
    assert report["ok"], failures(report)
    assert {w for check in report["checks"] for w in check["workers"]} == {w["id"] for w in split.status()["workers"]}
    assert KEY not in json.dumps(report) and report["workers"][0]["environment"]["VLLM_API_KEY"] == "<hidden>"


def test_epd_status_lists_the_workers(split):
    lines = [line.split()[:3] for line in command(split, "status").stdout.splitlines()]
    assert all([w["id"], w["role"], "ready"] in lines for w in split.status()["workers"])
    assert json.loads(command(split, "status", "--json").stdout)["replicas"] == START
