import json
import re
import subprocess
import sys
from collections import Counter
from types import SimpleNamespace

import pytest

from ray_epd.app import cli
from ray_epd.app.planner import disk_saving, reports, search, trials
from ray_epd.app.planner.allocations import Allocation, Allocations
from ray_epd.app.planner.load import OfferedLoad
from ray_epd.app.planner.simulator.simulation_config import Disk
from ray_epd.app.planner.simulator.workload import Arrival
from ray_epd.app.planner.sources import Estimate
from ray_epd.configs import file
from ray_epd.configs.errors import DeploymentError
from ray_epd.configs.schema import parse
from tests.support.model_shapes import folder_of, replicas, serve_file
from tests.unit.app.planner.simulator.test_sessions import sessions
from tests.unit.app.planner.simulator.test_simulator import fleet
from tests.unit.configs.test_applications import gateway, model, written

TARGETS = {"first_token": "2s", "token_gap": "100ms"}
SIZES = ["--input-length", "1000", "--output-length", "101"]
# As `epd profile` saved it in format 1. It must open in every later release.
STORED = """{"format": 1, "model": "m", "takes_media": true, "cpu_cores": null, "token_bytes": 1000,
"start_seconds": 30, "proxy": {"request": 0, "picture": 0, "token": 0},
"roles": {"decode": {"ranks": 1, "device_fraction": 1,
"kv_tokens": 100000, "batch_tokens": 8192, "streams": 256, "longest": 4096, "speeds": {"token": 1e-4, "step": 0.01,
"copy": 1e-10, "link": 1e-10, "stream": 0, "context": 0, "pair": 0, "embedding": 1e-3, "guessed": ["media"]}}}}"""


@pytest.fixture
def epd(capsys):
    def run(*words):
        options = cli._parser().parse_args(map(str, words))
        options.run(options)
        return capsys.readouterr().out

    return run


class InThisProcess:
    def __init__(self):
        self.replayed = Counter()  # the requests in the parts of a load that have run, by what they ran on

    def __call__(self, step, trial, cases):
        return [trial(*case) for case in cases]

    def one_by_one(self, step, trial, cases):
        for case in cases:
            self.replayed[step] += len(case[1])
            yield trial(*case)


@pytest.fixture
def plan(tmp_path, monkeypatch):
    """With small samples."""
    monkeypatch.setattr(trials, "SAMPLE", 60)
    monkeypatch.setattr(search, "SAMPLE", 60)
    monkeypatch.setattr(trials, "_RESOLUTION", 0.2)

    def run(name, load, devices, runner=None, **args):
        args = {"model": folder_of(name, tmp_path), "targets": TARGETS} | args
        source = Estimate("H100", parse(args))
        found = search.plan(args, source, load, devices, runner or InThisProcess())
        return found, "\n".join(reports.recommendation(found, source, load))

    return run


def test_a_stored_profile_gives_its_own_speeds_back(epd, tmp_path):
    (stored := tmp_path / "profile.json").write_text(STORED, "utf-8-sig")
    words = "simulate", serve_file(tmp_path, model="m", **replicas(0, 0, 1)), "--profile", stored, "--concurrency", 1
    found = json.loads(epd(*words, *SIZES, "--json"))
    assert found["first_token_ms"] == dict.fromkeys(("mean", "p50", "p90", "p99"), 110 + 1)  # the call takes 1 ms
    assert (found["token_gap_ms"]["mean"], found["within_targets"], found["bottleneck"]) == (10, 1, "decode")
    assert found["device_seconds"] == pytest.approx(1.111 * found["requests"], abs=0.1)
    assert "profile.json" in found["source"] and "100.0% of 101 requests" in epd(*words, *SIZES)
    with pytest.raises(DeploymentError, match="had encoded none"):
        epd(*words, *SIZES, "--images", 1)
    stored.write_text(STORED.replace('"format": 1', '"format": 2'))
    with pytest.raises(DeploymentError, match="needs a newer ray-epd"):
        epd(*words, *SIZES)


def test_a_report_begins_with_what_was_read_and_gives_a_range(epd, tmp_path):
    rows = "".join(f"{second},a,1000,{second % 5}\n" for second in range(20))
    (log := tmp_path / "log.csv").write_text(f"Timestamp,Model,Request tokens,Response tokens\n{rows}")
    config = serve_file(tmp_path, model=folder_of("Llama-3.1-8B", tmp_path))
    words = "simulate", config, "--accelerator", "H100", "--trace", log
    said, found = epd(*words), json.loads(epd(*words, "--rate", 2, "--json"))
    assert said.startswith("Load:  16 requests in 18 s, 0.889 a second, from a BurstGPT trace.")
    assert "Model: 8.03B parameters, 16.06 GB of weights, and 131,072 bytes of KV" in said and "Likely: " in said
    low, high = found["likely"]["token_gap_ms"]
    assert found["load"]["rate"] == 2 and low < found["token_gap_ms"]["mean"] < high


def test_every_allocation_fits_its_devices_and_is_a_valid_config(tmp_path):
    args = {"model": folder_of("Qwen2.5-VL-7B", tmp_path), "engine": {"tp": 2}, "targets": TARGETS}
    allocations = Allocations(args, Estimate("H100", parse(args)), OfferedLoad([Arrival(0, 500, 100, (1000,))]))
    for devices in (1, 2, 5, 16):
        shortlist = allocations.shortlist(devices)
        assert any(one.is_plain for one in shortlist) and any(one.shares for one in shortlist)
        for one in [*shortlist, *(other for near in shortlist for other in allocations.neighbours(near, devices))]:
            assert parse(one.applied(args)).devices(one.replicas) == allocations.devices(one) <= devices
    assert Allocation(2, 0, 2, None, 1, shares=0.2).applied(args)["decode"]["device_fraction"] == 0.8


def test_a_plan_says_what_a_disk_would_save():
    small = fleet("auto", kv_tokens=30 * 512, pool_bytes=3 << 30)
    lines = disk_saving.compared(small, OfferedLoad(sessions(12, 3, pause_s=30)), [Disk(1 << 40)], InThisProcess())
    _, without, with_disk = ([cell for cell in re.split(r"\s{2,}", row) if cell] for row in next(lines).splitlines())
    assert (without[0], with_disk[0], with_disk[2]) == ("none", "1,024 GiB", "64.7%") and float(without[2][:-1]) < 40
    assert "6 GB/s" in next(lines)


def test_a_plan_refuses_a_disk_size_without_a_unit(epd, tmp_path):
    config = serve_file(tmp_path, model=folder_of("Qwen3-30B-A3B", tmp_path))
    with pytest.raises(DeploymentError, match="--disk-size: 2 bytes are too few"):
        epd("plan", config, "--accelerator", "H100", "--rate", 1, *SIZES, "--disk-size", 2)


def test_a_plan_says_when_splitting_does_not_pay(plan):
    found, said = plan("Llama-3.1-8B", OfferedLoad.at_rate(Arrival(0, 20, 200), 1), 2)
    assert found.ranking[0].allocation.is_plain and any(rated.allocation.prefill for rated in found.ranking)
    assert "Splitting does not pay" in said and "Devices  Goodput" in said and "an estimate" in said


def test_a_plan_finds_the_fewest_devices_that_hold(plan):
    load = OfferedLoad.at_rate(Arrival(0, 4000, 10), 15, requests=150)  # a prompt takes a tenth of a second
    found, _ = plan(
        "Llama-3.1-8B",
        load,
        None,
        runner := InThisProcess(),
        autoscale={"max_devices": 3, "max_replicas": {"decode": 1}},
    )
    assert found.ranking[0].devices == 2 and found.ranking[0].within_targets >= 0.95
    assert parse(found.args).autoscale.max_devices == 3 and 150 <= max(runner.replayed.values()) < 200


def test_a_plan_goes_on_if_all_of_the_load_refutes_its_samples(plan, monkeypatch):
    calm = OfferedLoad.at_rate(Arrival(0, 4000, 10), 2, requests=200).arrivals
    load = OfferedLoad([*calm, *[Arrival(200, 4000, 10)] * 40])
    monkeypatch.setattr(OfferedLoad, "_peak", 0)
    found, _ = plan("Llama-3.1-8B", load, None, runner := InThisProcess())
    assert found.ranking[0].devices > 1 and found.ranking[0].within_targets >= 0.95 and len(runner.replayed) > 1


def test_a_plan_tries_the_configs_own_share_for_an_encoder_and_the_smallest_that_fits(tmp_path):
    args = {"model": folder_of("Qwen2.5-VL-7B", tmp_path), "encoder": {"device_fraction": 0.3}, "targets": TARGETS}
    allocations = Allocations(args, Estimate("H100", parse(args)), OfferedLoad([Arrival(0, 500, 100, (1000,))]))
    assert {one.shares for one in allocations.shortlist(2)} == {0, 0.1, 0.3}


def test_a_plan_says_that_it_has_changed_a_device_fraction(plan):
    load = OfferedLoad.at_rate(Arrival(0, 1000, 10), 1, requests=20)
    assert "`decode.device_fraction` is now 1." in plan("Llama-3.1-8B", load, 1, decode={"device_fraction": 0.5})[1]


def test_a_plan_has_caches_that_hold_max_model_len(plan):
    load = OfferedLoad.at_rate(Arrival(0, 1000, 10), 1, requests=20)
    found, said = plan("Qwen2.5-VL-32B", load, 1)
    assert 20_000 < found.args["engine"]["max_model_len"] < 30_000 and "To fit, `engine.max_model_len`" in said
    with pytest.raises(DeploymentError, match="at least 2"):
        plan("Qwen2.5-VL-32B", load, 1, engine={"max_model_len": 65536})


@pytest.mark.parametrize(
    ("name", "devices", "args", "reason"),
    [
        ("Llama-3.1-8B", 8, {"targets": {"token_gap": "1ms"}}, r"100% of the requests miss `token_gap`"),
        ("Llama-3.1-8B", None, {"targets": {"first_token": "1ms"}}, r"100% of the requests miss `first_token`"),
        ("Llama-3.1-8B", 8, {"engine": {"max_model_len": 512}}, "longer than the 512 tokens"),
        ("Llama-3.1-70B", 1, {}, "it takes at least 2"),
        ("DeepSeek-V3", 8, {}, "it takes at least 64"),
    ],
)
def test_a_plan_says_why_nothing_meets_the_targets(plan, name, devices, args, reason):
    with pytest.raises(DeploymentError, match=reason):
        plan(name, OfferedLoad.at_rate(Arrival(0, 1000, 10), 1, requests=20), devices, **args)


def test_a_model_with_experts_that_no_node_holds_is_planned_as_a_gang(plan):
    load, targets = OfferedLoad.at_rate(Arrival(0, 300, 10), 1, requests=20), {"first_token": 5, "token_gap": 0.2}
    found, report = plan("DeepSeek-V3", load, 16, targets=targets, engine={"quantization": "fp8"})
    config = parse(found.args)
    assert config.replica_spans_nodes("decode") and "1 plain (DP 16, EP)" in report
    wanted = {"data_parallel_size": 16, "enable_expert_parallel": True, "all2all_backend": "deepep_low_latency"}
    assert wanted.items() <= config.engine_of("decode").items()


@pytest.mark.ci
def test_simulate_needs_no_vllm_and_no_torch(tmp_path):
    config = serve_file(tmp_path, model=folder_of("Llama-3.1-8B", tmp_path), engine={"tensor_parallel_size": 2})
    script = "import sys; sys.modules.update(vllm=None, torch=None); from ray_epd.app.cli import main; main()"
    words = ["simulate", config, "--accelerator", "H100", "--concurrency", "2", *SIZES, "--json"]
    assert json.loads(subprocess.check_output([sys.executable, "-c", script, *words]))["most_devices"] == 4


@pytest.mark.full
def test_a_written_config_passes_the_doctor(epd, tmp_path):
    config, best = serve_file(tmp_path, model="HuggingFaceTB/SmolVLM-256M-Instruct"), tmp_path / "best.yaml"
    epd("plan", config, "--accelerator", "L4", "--rate", 1, *SIZES, "--devices", 1, "--output", best)
    assert file.read(best).config.targets.first_token and cli.doctor.run(best)


def test_a_search_ends_if_the_peak_holds_and_the_rest_of_the_load_never_does(plan, monkeypatch):
    monkeypatch.setattr(search.LoadReplay, "holds", lambda self: False)
    monkeypatch.setattr(search._Search, "rate", lambda *_: [])
    monkeypatch.setattr(search._Search, "_may_hold", lambda self, devices: ([Allocation(0, 0, devices, None, 1)], 1.0))
    with pytest.raises(DeploymentError, match="no config of up to 20 devices"):
        plan("Llama-3.1-8B", OfferedLoad([Arrival(at, 100, 2) for at in range(60)]), None)


def test_a_plan_says_that_it_has_changed_the_split(plan):
    load = OfferedLoad([Arrival(at, 100, 2) for at in range(60)])
    assert "`routing.split` is now auto." in plan("Llama-3.1-8B", load, 1, routing={"split": "never"})[1]


def test_a_plan_for_one_application_keeps_the_others_in_the_file(epd, tmp_path, monkeypatch):
    shape = folder_of("Llama-3.1-8B", tmp_path)
    config = written(tmp_path, model("vlm"), model("ocr") | {"args": {"model": shape}}, gateway(["vlm", "ocr"]))
    monkeypatch.setattr(search, "plan", lambda args, *_: SimpleNamespace(args=args | {"decode": {"replicas": 3}}))
    monkeypatch.setattr(reports, "recommendation", lambda *_: [])
    best = tmp_path / "best.yaml"
    epd("plan", config, "--app", "ocr", "--accelerator", "H100", "--rate", 1, *SIZES, "--output", best)
    planned = model("ocr") | {"args": {"model": shape, "decode": {"replicas": 3}}}
    assert file.read(best, "ocr").serve["applications"] == [model("vlm"), planned, gateway(["vlm", "ocr"])]
