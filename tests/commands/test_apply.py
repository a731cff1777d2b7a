"""`epd apply`, against a scripted server."""

import re
import signal
import subprocess

import pytest
import yaml

from ray_epd.app.cli import apply
from tests.commands.answers import event, status, update, worker
from tests.commands.test_commands import BIN, in_foreground

OURS = {"name": "epd", "import_path": "ray_epd.app:build", "args": {"model": "m", "api": {"api_key": "new"}}}
PLAN = {"changes": [{"key": "limits.requests", "old": "8", "new": "9"}], "costs": ["No engine restarts."]}
SHOWN = "Changes:\n  limits.requests: 8 -> 9\nCosts:\n  No engine restarts.\n"
DONE = status(update=update(3, "done"))


@pytest.fixture
def config(tmp_path, scripted, monkeypatch):
    monkeypatch.setattr(apply, "_POLL_S", 0)
    scripted.answers["/epd/apply"] = [PLAN | {"update": number, "last_event": 5} for number in (None, 3)]
    (tmp_path / "config.yaml").write_text(yaml.safe_dump({"applications": [{"import_path": "other:app"}, OURS]}))
    return tmp_path / "config.yaml"


def test_a_dry_run_shows_the_plan_and_asks_for_nothing_else(epd, scripted, config, monkeypatch):
    monkeypatch.setenv("EPD_ADMIN_KEY", "admin")
    assert epd("apply", config, "--dry-run") == (0, SHOWN, "")
    (call,) = scripted.seen
    assert (call.body, call.headers["X-Admin-Key"]) == ({"application": OURS, "dry_run": True}, "admin")


def test_each_new_event_and_step_is_shown_once_until_the_update_is_done(epd, scripted, config):
    events, running = [event(5, "old news"), event(6, "is ready", worker="decode-1")], update(3, "running", "decode")
    scripted.answers["/epd/status"] = [
        *(
            status(update=running, events=events[:1], workers=[worker("decode-1", "loading", **step)])
            for step in ({"step": "weights", "step_seconds": seconds} for seconds in (1, 2, 31, 32))
        ),
        status(update=running, events=events),
        DONE | {"events": events},
    ]
    code, out, _ = epd("apply", config)
    assert code == 0 and out.startswith(SHOWN)
    assert re.findall(r" s\] (.*)", out) == [
        "Updating: decode",
        "decode-1 loading: weights",
        "decode-1 loading: weights, for 31 s now",
        "decode-1: is ready",
        "The update is done.",
    ]


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        (status(update=update(3, "failed", error="out of memory")), "epd: the update failed: out of memory"),
        (status(update=update(4, "done")), "epd: a later update has superseded this one"),
        (status(update=update(2, "done")), "epd: no word of the update .* does not know of it"),
        (None, "epd: no word of the update .* no answer from"),
    ],
)
def test_any_other_end_is_an_error(epd, scripted, config, monkeypatch, answer, expected):
    monkeypatch.setattr(apply, "_PATIENCE_S", 0.05)
    scripted.answers["/epd/status"] = [answer]
    code, _, err = epd("apply", config)
    assert code == 1 and re.match(expected, err)


def test_it_rides_out_new_proxies_and_a_new_key(epd, scripted, config, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "old")
    scripted.key = "old"
    lagging = status(update=update(2, "failed", error="an earlier one"))
    scripted.answers["/epd/status"] = [None, (503, "no"), lagging, lambda: setattr(scripted, "key", "new"), DONE]
    assert epd("apply", config)[0] == 0
    assert scripted.seen[-1].headers["Authorization"] == "Bearer new"


@pytest.mark.parametrize(("latest", "code"), [([DONE], 0), ([status(update=update(3, "running"))], 1)])
def test_with_nothing_to_change_it_follows_only_an_update_that_still_runs(epd, scripted, config, latest, code):
    scripted.answers["/epd/apply"] = [{"changes": [], "costs": [], "update": None, "last_event": 5}]
    scripted.answers["/epd/status"] = [*latest, status(update=update(3, "failed", error="no"))]
    assert epd("apply", config)[:2] == (code, "The config has no changes.\n")


@pytest.mark.parametrize(
    ("answers", "expected"),
    [
        ([(400, {"error": {"message": "max_model_len is too large"}})], "^epd: max_model_len is too large$"),
        ([], "has no /epd/apply"),
        (["a page"], "does not answer as ray-epd does"),
        ([PLAN, None], "The update may have begun"),
    ],
)
def test_a_refusal_is_shown_in_words(epd, scripted, config, answers, expected):
    scripted.answers["/epd/apply"] = answers
    code, _, err = epd("apply", config)
    assert code == 1 and re.search(expected, err)


def test_ctrl_c_says_that_the_update_goes_on(scripted, config):
    scripted.answers["/epd/status"] = [status(update=update(3, "running", "decode"))]
    command = [BIN / "epd", "apply", config, "--url", scripted.url]
    with in_foreground(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stdout if "Updating" in line)
        process.send_signal(signal.SIGINT)
        assert (process.wait(), process.stderr.read()) == (1, "Stopped. The update goes on; `epd status` shows it.\n")
