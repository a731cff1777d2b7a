"""What the build, a worker, the doctor and the status do about a vLLM that we have not tested."""

import asyncio
import os

import pytest
import yaml

from ray_epd.actors.transport_choice import Choice
from ray_epd.actors.worker import actor
from ray_epd.actors.worker.spec import WorkerSpec
from ray_epd.app import build, deployments
from ray_epd.app.cli import doctor, report
from ray_epd.app.cli.findings import Finding
from ray_epd.app.client.status_diff import StatusDiff
from ray_epd.app.proxy.observe.metrics import Observer
from ray_epd.app.proxy.observe.status import status
from ray_epd.app.proxy.routing.membership import Membership
from ray_epd.configs.errors import DeploymentError, our_error
from ray_epd.configs.file import IMPORT_PATH
from ray_epd.configs.schema import parse
from ray_epd.connectors.upstream import registry
from ray_epd.connectors.upstream.entries import RecordContract
from tests.commands import answers
from tests.support.fake_vllm import fake_vllm

MODEL = {"model": "m", "device": "cpu"}
ALLOWED = MODEL | {"allow_untested_vllm": True}
REFUSAL = r"vLLM 0\.99\.0 is not supported: .*`allow_untested_vllm: true`"
CHANGE = "vllm.outputs:Step: the field `packed` is new"


@pytest.fixture
def newer(tmp_path, monkeypatch):
    """An untested vLLM, of which we rely on one record and patch nothing. The result is that record's file."""
    contract = RecordContract(target="vllm.outputs:Step", why="", fields={"sent": "tokens"})
    monkeypatch.setattr(registry, "entries", lambda *only_patches: [] if only_patches else [contract])
    with fake_vllm(tmp_path, "0.99.0") as package:
        (record := package / "outputs.py").write_text("class Step:\n    tokens: int\n")
        yield record


def add_a_field(record):
    record.write_text(record.read_text() + "    packed: bytes\n")


def test_the_build_refuses_it_unless_the_config_allows_it(newer, monkeypatch):
    warnings = []
    monkeypatch.setattr(deployments.logger, "warning", lambda text, *values: warnings.append(text % values))
    with pytest.raises(DeploymentError, match=REFUSAL):
        build(MODEL)
    build(ALLOWED)
    assert "vLLM 0.99.0 is untested" in warnings[0]


def test_the_build_names_what_has_changed_also_through_serves_traceback(newer):
    add_a_field(newer)
    with pytest.raises(DeploymentError) as raised:
        build(ALLOWED)
    assert our_error(f"Traceback:\nDeploymentError: {raised.value}\n").endswith(f"have changed:\n  {CHANGE}")


@pytest.fixture
def start_error(monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(actor.ray.util, "get_node_ip_address", lambda: "127.0.0.1")

    def start(config):
        worker = actor.Worker(WorkerSpec("decode-0", "decode", 0, config, "cuda", 1))
        with pytest.raises(DeploymentError) as raised:
            asyncio.run(worker.configure(Choice("p2p", "tcp")))
        return str(raised.value)

    return start


def test_a_worker_checks_its_own_node_before_it_imports_vllm(newer, start_error):
    assert "0.99.0 is not supported" in start_error(parse(MODEL))
    add_a_field(newer)
    assert start_error(parse(ALLOWED)).endswith(CHANGE)


def test_a_worker_refuses_a_supported_vllm_that_is_not_the_applications(tmp_path, start_error):
    with fake_vllm(tmp_path, "0.35.0"):
        config = parse(ALLOWED)
    with fake_vllm(tmp_path, "0.36.0"):
        assert "this node has vLLM 0.36.0, and the application was built with vLLM 0.35.0" in start_error(config)


@pytest.fixture
def examine(tmp_path, monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.setattr(doctor, "python", lambda _: (False, "not tried"))
    monkeypatch.setattr(doctor, "by_vllm", lambda *_, **__: [Finding("ok", "engines", "the dry run")])

    def examine(args):
        application = {"import_path": IMPORT_PATH, "args": args}
        (path := tmp_path / "config.yaml").write_text(yaml.safe_dump({"applications": [application]}))
        topics = ("vLLM", "changed", "config", "engines")
        return [f"{found.level} {found.seen}" for found in doctor.findings(path) if found.topic in topics]

    return examine


def test_the_doctor_refuses_it_once_and_before_the_keys_that_it_lacks(newer, examine):
    refusal, unknown = examine(MODEL | {"engine": {"block_size": 32}})
    assert refusal == "PROBLEM vLLM 0.99.0 is not supported" and "block_size: unknown key" in unknown


def test_the_doctor_warns_if_it_is_allowed_and_lists_each_change(newer, examine):
    warning, _, dry_run = examine(ALLOWED)
    assert warning.startswith("warning 0.99.0 is untested") and dry_run == "ok the dry run"
    add_a_field(newer)
    heading, change, _ = examine(ALLOWED)
    assert heading.startswith("PROBLEM") and change == f"PROBLEM {CHANGE}"


@pytest.mark.parametrize(("version", "is_tested"), [("0.36.0", True), ("0.99.0", False)])
def test_the_status_and_those_who_print_it_say_whether_it_is_tested(tmp_path, version, is_tested):
    async def ask():
        membership = Membership()
        return await status(membership, Observer(membership, "replica"))

    with fake_vllm(tmp_path, version):
        vllm = asyncio.run(ask())["vllm"]
    assert vllm == {"version": version, "tested": is_tested}
    answer, diff = answers.status(vllm=vllm), StatusDiff()
    assert ("is untested" in report.status(answer, None)) != is_tested
    assert ["is untested" in line for line in (*diff.lines(answer), *diff.lines(answer))] == [True] * (not is_tested)
