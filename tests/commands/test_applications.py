"""The commands with a file of several applications, against a scripted server."""

import re
import shutil
from types import SimpleNamespace

import pytest

from ray_epd.app.cli import apply, serve
from ray_epd.app.client.local_cluster import LocalCluster
from ray_epd.configs.errors import DeploymentError
from tests.commands.answers import event, status
from tests.unit.configs.test_applications import gateway, model, written

SERVE = "/api/serve/applications/"
NO_CHANGE = {"changes": [], "costs": [], "update": None, "last_event": 0}


@pytest.fixture
def config(tmp_path, scripted):
    applications = model("vlm"), model("ocr"), gateway(["vlm", "ocr"])
    return written(tmp_path, *applications, http_options={"port": scripted.server_port})


@pytest.mark.parametrize(
    ("name", "given", "route", "asked"),
    [
        ("ocr", "", "/ocr", ["/ocr"]),
        ("ocr", "/ocr/v1", "/ocr", ["/ocr"]),
        (None, "/ocr/", "/ocr", ["/ocr"]),
        ("ocr", "", "", ["/ocr", ""]),
    ],
    ids=["by name", "by both", "by url", "behind an ingress that adds the prefix"],
)
def test_apply_sends_one_application_to_its_prefix(scripted, config, name, given, route, asked):
    scripted.answers[f"{route}/epd/apply"] = [NO_CHANGE]
    apply.apply(config, scripted.url + given, name, dry_run=True)
    assert [call.path.removesuffix("/epd/apply") for call in scripted.seen] == asked
    assert scripted.seen[-1].body["application"] == model("ocr")


@pytest.mark.parametrize(("flags", "expected"), [([], "--app vlm"), (["--app", "gateway"], "serve deploy")])
def test_apply_sends_nothing_unless_a_model_is_chosen(epd, scripted, config, flags, expected):
    code, _, err = epd("apply", config, *flags)
    assert code == 1 and expected in err and not scripted.seen


def test_apply_tries_a_tenants_key_from_the_applications_environment(epd, scripted, tmp_path, monkeypatch):
    entry = model("vlm") | {"runtime_env": {"env_vars": {"SEARCH": "secret"}}}
    entry["args"]["tenants"] = {"search": {"keys": ["env:SEARCH"]}}
    monkeypatch.setenv("SEARCH", "another")
    scripted.key, scripted.answers["/vlm/epd/apply"] = "secret", [NO_CHANGE]
    assert epd("apply", written(tmp_path, entry), "--dry-run") == (0, "The config has no changes.\n", "")


def test_a_url_without_its_prefix_gets_a_hint(epd):
    code, _, err = epd("status")
    assert code == 1 and "`route_prefix`, add it to --url" in err


def serve_says(**states):
    said = {name: {"status": state, "message": f"no {name}", "deployments": {}} for name, state in states.items()}
    return {"applications": said}


@pytest.fixture
def run(scripted, config, monkeypatch, capsys):
    """Runs `epd serve` until Serve has given all these answers, and then presses Ctrl-C. Returns what it printed."""
    cluster = LocalCluster()
    cluster.address, cluster.dashboard, cluster.deploy = "address", scripted.url, lambda _: None

    def pause(seconds):
        if seconds == serve._POLL_S and len(scripted.answers[SERVE]) == 1:
            raise KeyboardInterrupt

    monkeypatch.setattr(LocalCluster, "__enter__", lambda self: self)
    monkeypatch.setattr(serve, "LocalCluster", lambda environment: cluster)
    monkeypatch.setattr(serve, "free_port", lambda port: port)
    monkeypatch.setattr(serve, "time", SimpleNamespace(sleep=pause))
    for prefix in ("", "/vlm", "/ocr"):
        scripted.answers |= {f"{prefix}/health": [{}], f"{prefix}/v1/models": [{"data": [{"id": "m"}]}]}

    def run(*answers):
        scripted.answers[SERVE] = list(answers)
        with pytest.raises(KeyboardInterrupt):
            serve.run(config)
        out = capsys.readouterr().out.replace(scripted.url, "URL")
        return re.findall(r"(?: s\] |^curl )(.*?)(?: -H.*)?$", out, re.M)[3:]

    yield run
    shutil.rmtree(cluster.home, ignore_errors=True)


def test_serve_tells_of_each_application_as_soon_as_it_serves(run, scripted):
    scripted.answers["/ocr/epd/status"] = [status(), status(events=[event(1, "decode-0 is ready")])]
    starting = serve_says(vlm="RUNNING", ocr="DEPLOYING", gateway="RUNNING")
    assert run(starting, serve_says(vlm="RUNNING", ocr="RUNNING", gateway="RUNNING")) == [
        "vlm: serves at URL/vlm",
        "gateway: serves at URL",
        "ocr: decode-0 is ready",
        "ocr: serves at URL/ocr",
        "Ready. Ctrl-C stops everything. Watch it at URL/vlm/epd/ and URL/ocr/epd/ and try:",
        "URL/v1/chat/completions",
    ]


def test_serve_goes_on_without_an_application_that_fails_and_tells_when_it_is_mended(run):
    failed = serve_says(vlm="DEPLOY_FAILED", ocr="RUNNING", gateway="RUNNING")
    lines = run(failed, failed, serve_says(vlm="RUNNING", ocr="RUNNING", gateway="RUNNING"))
    assert lines[:3] == ["vlm: FAILURE Ray Serve: no vlm", "ocr: serves at URL/ocr", "gateway: serves at URL"]
    assert lines[3].startswith("FAILURE vlm did not start") and lines[4].startswith("Ready in part.")
    assert lines[6:] == ["vlm: serves at URL/vlm"]


def test_serve_ends_if_no_model_starts(run):
    with pytest.raises(DeploymentError, match=r"^vlm: no vlm\nocr: no ocr\nThe logs are in"):
        run(serve_says(vlm="DEPLOY_FAILED", ocr="DEPLOY_FAILED", gateway="RUNNING"))
