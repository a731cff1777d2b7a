"""What `epd apply` is told, and what later workers inherit from earlier ones."""

import asyncio
from types import SimpleNamespace

import pytest

from ray_epd.actors.control import changes, rollout
from ray_epd.actors.control.startup import Startup
from ray_epd.actors.control.state import Roster, Survey
from ray_epd.actors.fleet import preview, serve_config
from ray_epd.actors.transport_choice import Choice
from ray_epd.actors.worker.spec import Configured, WorkerSpec
from ray_epd.configs.errors import DeploymentError
from ray_epd.configs.schema import parse
from ray_epd.connectors import messages as m

GPU = {"CPU": 8, "GPU": 1}


def version(current=None, **args):
    made = changes.version_of(parse({"model": "m", "device": "cuda"} | args), "", {}, Roster(current=current))
    made.choice = Choice("p2p", "tcp")
    return made


def checked_on(nodes, new, commit=None):
    asked = {}

    async def check(role, _, node):
        asked[role] = node
        return Configured("bfloat16", b"front end", commit)

    asyncio.run(Startup(Roster(survey=Survey(nodes)), SimpleNamespace(check=check)).check(new))
    return asked


def test_a_config_is_checked_only_on_the_kind_of_node_that_it_asks_for():
    nodes = {"head": {"CPU": 8}, "t4": GPU | {"accelerator_type:T4": 1}, "h100": GPU | {"accelerator_type:H100": 1}}
    new = version(decode={"accelerator_type": "H100"}, prefill={"accelerator_type": "B200"})
    assert checked_on(nodes, new) == {"decode": "h100", "encoder": "t4"}


def test_a_branch_stays_at_its_first_commit_even_after_another_model():
    checked_on({"n": GPU}, first := version(), "a" * 40)
    checked_on({"n": GPU}, other := version(first, model="other"), "b" * 40)
    again = version(other)
    assert again.commits[again.revision] == "a" * 40
    with pytest.raises(DeploymentError, match="revision: the workers disagree"):
        checked_on({"n": GPU}, again, "c" * 40)


@pytest.mark.parametrize(
    ("engine", "expected"),
    [
        ({}, {"revision": "abc"}),
        ({"tokenizer": "t", "revision": "v2"}, {"tokenizer": "t", "revision": "abc", "tokenizer_revision": "v2"}),
        ({"hf_config_path": "other"}, {"hf_config_path": "other"}),
    ],
)
def test_a_commit_pins_only_the_models_own_repository(engine, expected):
    spec = WorkerSpec("decode-0", "decode", 0, parse({"model": "m", "engine": engine}), "cuda", 1, commit="abc")
    assert spec.pinned_config.engine_of("decode") == expected


def test_a_workers_errors_hold_no_secret():
    config = parse({"model": "m", "engine": {"hf_token": "SECRET-1"}})
    error = 'SECRET-1 at https://u:SECRET-2@h/x: {"s3_secret_access_key":"SECRET-3","size":"7",} cannot be converted'
    shown = WorkerSpec("decode-0", "decode", 0, config, "cuda", 1).without_secrets(error)
    assert "SECRET" not in shown and '"size":"7",} cannot be converted' in shown


def test_a_plan_shows_numbers_and_hides_secrets():
    extra = {"headers": {"Authorization": "Bearer SECRET"}, "url": "https://u:SECRET@h/x?sig=SECRET"}
    new = version(engine={"max_num_batched_tokens": 512, "model_loader_extra_config": extra}, api={"api_key": "SECRET"})
    shown = str(preview.differences(version(), new))
    assert "512" in shown and "SECRET" not in shown


def test_what_only_serve_deploy_changes_is_named():
    file = {"name": "epd", "args": {"model": "m"}, "runtime_env": {"env_vars": {"A": "1"}}}
    running = serve_config.with_args(
        file | {"route_prefix": "/", "logging_config": {"log_level": "INFO"}},
        {"model": "n"},
        new_proxies=False,
        proxies=3,
    )
    assert serve_config.other_differences(running, file) == []
    other = {"name": "epd", "deployments": [{"name": "EPDProxy", "max_queued_requests": 5}]}
    assert serve_config.other_differences(running, other) == ["deployments", "runtime_env"]


def test_a_proxy_shows_the_status_at_once_while_no_worker_is_ready():
    current = version()
    proxy = m.ProxyReport(id="p", version=current.id, api=current.api, model=current.model)
    assert rollout.verdict(Roster(current=current), proxy) == m.Admitted()
