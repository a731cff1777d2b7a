"""`epd status`, against a scripted server."""

import json
import re

import pytest

from tests.commands.answers import event, status, targets, update, worker
from tests.support.scripted_service import ready

CALM = "No stage is holding requests up."


@pytest.mark.parametrize("state", ["starting", "ready", "updating", "degraded", "failed"])
@pytest.mark.parametrize("serving", [True, False])
def test_it_fails_unless_the_fleet_serves_and_is_calm_only_when_ready(epd, scripted, state, serving):
    scripted.answers["/epd/status"] = [answer := status(state=state, serving=serving)]
    code, out, _ = epd("status")
    assert code == (not serving) and out.startswith(f"State: {state}, {'serving' if serving else 'NOT SERVING'}\n")
    assert (CALM in out) == (state == "ready" and serving)
    code, out, _ = epd("status", "--json")
    assert (code, json.loads(out)) == (not serving, answer)


def test_it_shows_a_disk_with_its_trouble_and_where_prompts_came_from(epd, scripted):
    answer = ready()
    answer["connectors"][0]["disk"] |= {"damaged": 2, "error": "a file on the disk is damaged"}
    scripted.answers["/epd/status"] = [status(connectors=answer["connectors"], prompt_from=answer["prompt_from"])]
    out = epd("status")[1]
    assert "ready, 3,072 of 2,097,152 MiB, 1,024 MiB read, 3,072 MiB written, 2 damaged; a file on" in out
    assert "came from: device 50% (31 MiB), pool 20% (12 MiB), disk 20% (12 MiB), computed 10% (6 MiB)" in out


def test_it_shows_the_error_the_steps_and_the_last_failure_among_recent_events(epd, scripted):
    events = [event(0, "out of memory", failure=True, worker="decode-9"), *(event(n, f"no. {n}") for n in range(1, 20))]
    workers = [worker(outdated=True), worker("decode-1", "probing", step="trial encode", step_seconds=181.2)]
    changed = {"state": "updating", "error": "it was undone", "update": update(1, "running", "replacing decode")}
    scripted.answers["/epd/status"] = [status(workers=workers, events=events, **changed)]
    out = epd("status")[1]
    assert "Update: replacing decode\nError: it was undone\n" in out and "ready (outdated)" in out
    assert "decode-1: trial encode, for 181 s\n" in out
    assert re.findall(r":\d\d  (.*)", out) == ["FAILURE decode-9: out of memory", *(f"no. {n}" for n in range(10, 20))]


def test_the_read_only_key_stands_in_for_the_api_key(epd, scripted, monkeypatch):
    scripted.key, scripted.answers["/epd/status"] = "read", [status()]
    assert epd("status") == (1, "", "epd: the API key is missing or wrong: set VLLM_API_KEY")
    monkeypatch.setenv("EPD_READ_KEY", "read")
    assert epd("status")[0] == 0


KEPT = targets(requests=200, share_within=0.935, first_token_ms=1234.5, predicted_first_token_ms=980.2)
MEDIANS = "Median TTFT: 1.23 s, predicted 980 ms"


@pytest.mark.parametrize(
    ("fields", "lines"),
    [
        ({"targets": KEPT}, ["Within targets: 94% of the last 200 requests", MEDIANS]),
        (
            {"targets": KEPT | {"share_within": 0.995, "partial": True}},
            ["Within targets: 99% of the last 200 requests of one proxy replica", MEDIANS],
        ),
        (
            {"targets": targets(requests=1, share_within=0)},
            ["Within targets: 0% of the last 1 requests"],
        ),
        ({"targets": targets()}, []),
    ],
)
def test_it_shows_how_well_the_targets_are_kept_once_a_request_has_ended(epd, scripted, fields, lines):
    scripted.answers["/epd/status"] = [status(**fields)]
    code, out, _ = epd("status")
    assert (code, re.findall(r"(?:Within|Median).*", out)) == (0, lines)


@pytest.mark.parametrize(("share", "calm"), [(None, True), (0.935, True), (0.8, False), (0.23, False), (0, False)])
def test_it_is_not_calm_while_many_requests_miss_their_targets(epd, scripted, share, calm):
    scripted.answers["/epd/status"] = [status(targets=KEPT | {"share_within": share, "why_missed": "3 failed"})]
    out = epd("status")[1]
    assert (CALM in out, "missed their targets" in out) == (calm, not calm) and "Missed: 3 failed" in out


def test_what_does_not_answer_is_not_shown_as_idle(epd, scripted):
    pool = {"state": "unreachable", "host": "node", "bytes_used": 0, "bytes_total": 0, "leases": 0, "disk": None}
    scripted.answers["/epd/status"] = [
        status(workers=[worker(state="unreachable", kv_blocks_total=0)], connectors=[pool])
    ]
    out = epd("status")[1]
    assert "Pool on node: unreachable" in out and "0%" not in out
