"""What `epd serve` tells its terminal and keeps, with a scripted server in the place of Ray and the application."""

import re
import shutil
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import yaml

from ray_epd.app.cli import _parser, serve
from ray_epd.app.client import deploy, progress_printer
from ray_epd.app.client.local_cluster import LocalCluster
from ray_epd.configs.errors import DeploymentError
from tests.commands.answers import event, status, worker

SERVE = "/api/serve/applications/"
AWAY = (503, "no replica")


def serve_says(state, message="", **entry):
    return {"applications": {"epd": {"status": state, "message": message, "deployments": {}, **entry}}}


@pytest.fixture
def run(scripted, tmp_path, monkeypatch, capsys):
    """Runs until Ctrl-C, which comes once the scripts are used up. Returns the lines, and whether the logs remain."""
    cluster = LocalCluster()
    cluster.address, cluster.dashboard, cluster.deploy = "address", scripted.url, lambda _: None
    cluster.logs.mkdir(parents=True)

    def pause(_):
        if all(len(answers) <= 1 for answers in scripted.answers.values()):
            raise KeyboardInterrupt

    monkeypatch.setattr(LocalCluster, "__enter__", lambda self: self)
    monkeypatch.setattr(serve, "LocalCluster", lambda environment: cluster)
    monkeypatch.setattr(serve, "free_port", lambda port: port)
    for module in (serve, deploy):
        monkeypatch.setattr(module, "time", SimpleNamespace(sleep=pause, monotonic=lambda: 0))
    application = {"name": "epd", "import_path": "ray_epd.app:build", "args": {"model": "m"}}
    config = {"http_options": {"port": scripted.server_port}, "applications": [application]}
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    scripted.answers |= {"/health": [{}], "/v1/models": [{"data": [{"id": "m"}]}], SERVE: [serve_says("RUNNING")]}

    def run(*statuses):
        scripted.answers["/epd/status"] = list(statuses)
        with pytest.raises(KeyboardInterrupt):
            serve.run(tmp_path / "config.yaml")
        lines = re.findall(r" s\] (.*)", capsys.readouterr().out)[3:]
        assert lines[-1].endswith(f"logs stay in {cluster.logs}") == cluster.logs.exists()
        return ["Ready" if line.startswith("Ready.") else line for line in lines], cluster.logs.exists()

    yield run
    shutil.rmtree(cluster.home, ignore_errors=True)


def test_a_good_run_shows_steps_and_events_and_leaves_no_logs(run, scripted):
    scripted.answers[SERVE][:0] = [serve_says("DEPLOYING")] * 2
    loading = status(workers=[worker("decode-0", "loading", step="weights", step_seconds=1)])
    events = [event(1, "decode-0 is ready"), event(2, "resized")]
    lines = ["decode-0 loading: weights", "decode-0 is ready", "Ready", "resized"]
    assert run(AWAY, loading, status(events=events[:1]), AWAY, status(events=events)) == (lines, False)


def test_a_failure_just_before_ctrl_c_keeps_the_logs(run):
    lines, kept = run(status(), status(), status(events=[event(1, "decode-0 died", failure=True)], error="died"))
    assert lines[:-1] == ["Ready", "FAILURE decode-0 died"] and kept


def test_ctrl_c_during_a_failed_start_keeps_the_logs(run, scripted):
    scripted.answers[SERVE] = [serve_says("DEPLOYING")]
    lines, kept = run(status(state="failed", serving=False, error="no room"))
    assert lines[:-1] == ["FAILURE no room"] and kept


def test_a_failed_serve_deploy_is_told_once_and_ends_nothing(run, scripted):
    scripted.answers[SERVE] += [serve_says("DEPLOY_FAILED", "Traceback\nDeploymentError: a typo")] * 3
    lines, kept = run(*[status()] * 4, status(events=[event(1, "resized")]))
    assert lines[:-1] == ["Ready", "FAILURE Ray Serve: a typo", "resized"] and kept


def test_a_new_key_is_learnt_from_serve(run, scripted, monkeypatch):
    said = serve_says("RUNNING", deployed_app_config={"args": {"api": {"api-key": "new"}}})
    monkeypatch.setattr(LocalCluster, "applications", lambda *_, **__: said["applications"])
    updated = status(events=[event(1, "updated")])
    assert run(status(), lambda: setattr(scripted, "key", "new"), updated) == (["Ready", "updated"], False)


def test_a_long_silence_is_told_once(run, monkeypatch):
    monkeypatch.setattr(progress_printer, "_SILENCE_S", 0)
    lines, kept = run(status(), AWAY, AWAY, AWAY)
    assert lines[:-1] == ["Ready", "No news can be shown here, since /epd/status does not answer"] and kept


class RayStartsError(Exception):
    pass


def ours(variable=None, **api):
    environment = {} if variable is None else {"runtime_env": {"env_vars": {"VLLM_API_KEY": variable}}}
    return {"import_path": "ray_epd.app:build", "args": {"model": "m", "api": api}, **environment}


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Runs `epd serve` up to where it would start Ray."""
    monkeypatch.setattr(serve, "LocalCluster", Mock(side_effect=RayStartsError))
    monkeypatch.setattr(serve, "free_port", lambda port: port)

    def start(host, applications, variable="", flags=()):
        monkeypatch.setenv("VLLM_API_KEY", variable)
        config = {"http_options": {"host": host} if host else {}, "applications": applications}
        (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
        options = _parser().parse_args(["serve", *flags, str(tmp_path / "config.yaml")])
        options.run(options)

    return start


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "192.0.2.1", "gpu-box"])
@pytest.mark.parametrize(
    ("applications", "variable"),
    [
        ([ours()], ""),
        ([ours(variable="")], "key"),
        ([ours(api_key="key"), ours() | {"name": "other", "route_prefix": "/other"}], ""),
    ],
    ids=["no key", "emptied by the file", "a second application"],
)
def test_a_host_that_others_reach_needs_a_key_or_the_users_word(start, host, applications, variable):
    with pytest.raises(DeploymentError, match=r"no API key.*VLLM_API_KEY.*--without-key"):
        start(host, applications, variable)
    with pytest.raises(RayStartsError):
        start(host, applications, variable, ["--without-key"])


@pytest.mark.parametrize(
    ("host", "application", "variable"),
    [
        *[(host, ours(), "") for host in (None, "127.0.0.1", "localhost", "::1")],
        ("0.0.0.0", ours(), "key"),
        ("0.0.0.0", ours(variable="key"), ""),
        ("0.0.0.0", ours(api_key=["one", "two"]), ""),
    ],
)
def test_loopback_or_a_key_from_anywhere_is_enough(start, host, application, variable):
    with pytest.raises(RayStartsError):
        start(host, [application], variable)
