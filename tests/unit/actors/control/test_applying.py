"""What `epd apply` is told, and what later workers inherit from earlier ones."""

import asyncio
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from ray_epd.actors.control import preview, rollout, serve_sync
from ray_epd.actors.control.spec import Version
from ray_epd.actors.control.status import Survey
from ray_epd.actors.control.supervisor.startup import Startup
from ray_epd.actors.control.supervisor.writer import Writer
from ray_epd.actors.transport_choice import Choice
from ray_epd.actors.worker.spec import Configured, WorkerSpec
from ray_epd.configs.schema import parse
from ray_epd.connectors import messages as m
from tests.unit.actors.control.states import fleet

GPU = {"CPU": 8, "GPU": 1}


def version(**args):
    return replace(Version.of(parse({"model": "m", "device": "cuda"} | args), "", {}), choice=Choice("p2p", "tcp"))


def checked_on(nodes, new, commit=None, commits=None):
    """Returns the node on which each role was checked, and the state after the check."""
    asked, state = {}, fleet(version(), to=new, survey=Survey(nodes)).with_rollout(phase="checking")

    async def check(role, _, __, node):
        asked[role] = node
        return Configured("bfloat16", b"front end", commit)

    writer = Writer(state.with_spec(commits=commits or {}))
    asyncio.run(Startup(writer, None, SimpleNamespace(check=check)).check())
    return asked, writer.state


def test_a_config_is_checked_only_on_the_kind_of_node_that_it_asks_for():
    nodes = {"head": {"CPU": 8}, "t4": GPU | {"accelerator_type:T4": 1}, "h100": GPU | {"accelerator_type:H100": 1}}
    new = version(decode={"accelerator_type": "H100"}, prefill={"accelerator_type": "B200"})
    assert checked_on(nodes, new)[0] == {"decode": "h100", "encoder": "t4"}


def test_a_branch_stays_at_its_first_commit_even_after_another_model():
    commits = checked_on({"n": GPU}, version(), "a" * 40)[1].spec.commits
    commits = checked_on({"n": GPU}, version(model="other"), "b" * 40, commits)[1].spec.commits
    assert commits[version().revision] == "a" * 40
    assert "revision: the workers disagree" in checked_on({"n": GPU}, version(), "c" * 40, commits)[1].log.outcome.error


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
    running = serve_sync.with_args(
        file | {"route_prefix": "/", "logging_config": {"log_level": "INFO"}},
        {"model": "n"},
        new_proxies=False,
        proxies=3,
    )
    assert serve_sync.other_differences(running, file) == []
    other = {"name": "epd", "deployments": [{"name": "EPDProxy", "max_queued_requests": 5}]}
    assert serve_sync.other_differences(running, other) == ["deployments", "runtime_env"]


def test_a_proxy_shows_the_status_at_once_while_no_worker_is_ready():
    current = version()
    proxy = m.ProxyReport(id="p", version=current.id, api=current.api, model=current.model)
    assert rollout.verdict(fleet(current), proxy) == m.Admitted()
