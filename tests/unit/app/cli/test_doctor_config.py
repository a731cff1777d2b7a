"""What the doctor makes of Serve's and vLLM's verdicts. Only the last tests ask the real vLLM."""

import os
import re

import msgspec
import pytest
import yaml

from ray_epd.actors.engine.dry_run import Outcome
from ray_epd.app.cli import doctor, doctor_config
from ray_epd.configs import file

HEALTHY = {"mistakes": {}, "cache_bytes": {}, "on_device": True, "knows_memory": True, "found_model": True}


@pytest.fixture
def written(tmp_path):
    def written(args=None, top=None, **application):
        application |= {"import_path": file.IMPORT_PATH, "args": {"model": "m"} | (args or {})}
        (path := tmp_path / "config.yaml").write_text(yaml.safe_dump({"applications": [application]} | (top or {})))
        return path

    return written


def test_serve_judges_the_values_and_nothing_is_said_twice(written):
    top = {"proxy_location": "Evrywhere", "http_options": {"port": "x"}, "logging_config": {"log_levl": "INFO"}}
    applications, mistakes, _ = file.examine(written(top=top, route_prefix="epd", deployments=[{"name": "Proxy"}]))
    places = [finding.seen.partition(":")[0] for finding in doctor_config.by_serve(applications, mistakes)]
    assert len(mistakes) == 3 and "route_prefix" in mistakes[-1] and places == ["proxy_location", "deployments"]


@pytest.mark.parametrize(
    ("outcome", "is_local", "environment", "levels"),
    [
        ({}, True, {}, ["ok"]),
        ({"mistakes": {"a": "anywhere", "b": "node", "c": "device"}}, True, {"env_vars": {}}, ["PROBLEM"] * 3),
        ({"mistakes": {"a": "anywhere", "b": "node"}}, False, {}, ["PROBLEM", "warning"]),
        ({"mistakes": {"b": "node"}}, True, {"pip": ["x"]}, ["warning"]),
        ({"mistakes": {"c": "device"}, "on_device": False}, True, {}, ["warning", "warning"]),
        ({"knows_memory": False}, True, {}, ["ok", "warning"]),
        ({"cache_bytes": {"decode": 1 << 50}}, True, {}, ["ok", "PROBLEM"]),
        ({"cache_bytes": {"decode": 1 << 50}}, False, {}, ["ok"]),
    ],
)
def test_a_mistake_is_a_problem_only_where_the_workers_would_meet_it(
    written, monkeypatch, outcome, is_local, environment, levels
):
    monkeypatch.setattr(doctor_config, "python", lambda *_: (True, msgspec.json.encode(Outcome(**HEALTHY | outcome))))
    served = file.read(written(runtime_env=environment))
    assert [finding.level for finding in doctor._engines([served], ["cpu"], is_local)] == levels


def test_a_vllm_that_crashes_does_not_pass_for_sound(written, monkeypatch):
    monkeypatch.setattr(doctor_config, "_DRY_RUN", "raise ImportError('\x1b[31mno kernels')")
    (finding,) = doctor_config.by_vllm(file.read(written()), "cpu", True, True, {})
    assert finding.level == "PROBLEM" and finding.seen.endswith("(ImportError: no kernels)")


@pytest.mark.full
def test_one_run_finds_every_mistake(written, monkeypatch, capsys):
    from tests.support.checkpoints import checkpoint

    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    engine = {"max_model_len": 32768, "kv_cache_memory_bytes": "900TiB", "load_format": "safetensor", "dtyp": "half"}
    api = {"tool_call_parser": "hermez", "lora_modules": ["a=/no/such"], "middleware": ["no.Such"]}
    transfer = {"backend": "vllm", "connector": {"kv_connector": "NixelConnector"}}
    args = {"model": str(checkpoint("llama")), "engine": engine, "api": api, "transfer": transfer}
    assert not doctor.run(written(args, {"http_option": {}}, transfer={}))
    output = capsys.readouterr().out
    keys = [key.rpartition(".")[2] for key in re.findall(r"^PROBLEM +\w+: +([\w.]+):", output, re.M)]
    assert sorted(keys) == sorted([*engine, *api, "lora_modules", "connector", "http_option", "transfer"])
    assert "\x1b" not in output and "Traceback" not in output


@pytest.mark.full
def test_without_the_gpu_it_checks_what_it_can_and_names_the_rest(written, monkeypatch):
    from tests.support.checkpoints import checkpoint
    from tests.support.next_vllm import overlay

    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(overlay()), *filter(None, [os.environ.get("PYTHONPATH")])]))
    engine = {"max_model_len": 32768, "kv_cache_memory_bytes": "70GiB", "kv_cache_dtype": "fp8", "tp": 3}
    args = {"model": str(checkpoint("llama")), "device": "cuda", "engine": engine, "api": {"tool_call_parser": "x"}}
    served = file.read(written(args, runtime_env={"env_vars": {"VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1"}}))
    *problems, gap = doctor_config.by_vllm(served, "cuda", False, True, {})
    assert [p.seen.partition(":")[0] for p in problems] == ["api.tool_call_parser", "engine.tensor_parallel_size"]
    assert gap.topic == "not checked" and "no cuda device" in gap.seen
