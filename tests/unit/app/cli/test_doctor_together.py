"""What the doctor says about a file with several applications, on a simulated machine."""

from types import SimpleNamespace

import msgspec
import pytest

from ray_epd.actors.engine.dry_run import Outcome
from ray_epd.app.cli import doctor, doctor_config
from ray_epd.configs.errors import DeploymentError
from tests.unit.configs.test_applications import gateway, model, written

GIB = 1 << 30
CANARY = {"engine": {"served_model_name": "vlm"}}


@pytest.fixture
def examine(tmp_path, monkeypatch):
    """The machine has 4 GPUs, 32 GiB of memory and a disk of 100 GiB."""

    def examine(*applications, name=None, cache_gib=1, mistakes=()):
        outcome = Outcome(
            mistakes=dict.fromkeys(mistakes, "anywhere"),
            cache_bytes={"decode": cache_gib * GIB},
            on_device=True,
            knows_memory=True,
            found_model=True,
            sized_cache=True,
        )
        monkeypatch.setattr(doctor_config, "python", lambda *_: (True, msgspec.json.encode(outcome)))
        found = doctor.findings(written(tmp_path, *applications), name)
        return [f"{f.level} {f.seen}" for f in found if f.level != "ok" and f.topic != "address"]

    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.setattr(doctor, "python", lambda _: (True, "4"))
    monkeypatch.setattr(doctor, "_rdma", lambda *_: ())
    monkeypatch.setattr(doctor, "_cuda_kernels", tuple)
    monkeypatch.setattr(doctor.shutil, "disk_usage", lambda _: SimpleNamespace(free=50 * GIB, total=100 * GIB))
    monkeypatch.setattr(doctor.psutil, "virtual_memory", lambda: SimpleNamespace(available=32 * GIB, total=32 * GIB))
    monkeypatch.setattr(doctor.os, "sched_getaffinity", lambda _: range(16))
    return examine


@pytest.mark.parametrize(
    ("args", "cache_gib", "expected"),
    [
        ({"device": "cuda"}, 1, "PROBLEM on this machine, for vlm and ocr together, the workers need 6 GPU"),
        (
            {"decode": {"replicas": 7}},
            1,
            "PROBLEM on this machine, for vlm and ocr together, the workers need 36.0 GiB",
        ),
        ({"transfer": {"pool_size": "12GiB"}}, 1, "warning the pools take up to 24.0 GiB"),
        ({"disk_cache": {"path": "/no/such", "size": "60GiB"}}, 1, "warning the disk caches take up to 120.0 GiB"),
        ({}, 20, "PROBLEM the KV caches of vlm and ocr take 40.0 GiB together"),
    ],
)
def test_two_applications_that_each_fit_may_not_fit_together(examine, args, cache_gib, expected):
    applications = [model(name, **{"device": "cpu"} | args) for name in ("vlm", "ocr")]
    assert examine(*applications, name="ocr", cache_gib=cache_gib) == []
    (finding,) = examine(*applications, cache_gib=cache_gib)
    assert finding.startswith(expected)


def test_what_vllm_refuses_is_told_for_each_application_by_name(examine):
    found = examine(model("vlm", device="cpu"), model("ocr", device="cpu"), mistakes=["engine.dtype: no"])
    assert found == ["PROBLEM vlm: engine.dtype: no", "PROBLEM ocr: engine.dtype: no"]


@pytest.mark.parametrize(
    ("args", "shares", "expected"),
    [
        ({}, ["vlm", "next"], None),
        (CANARY, {"vlm": 9, "next": 1}, None),
        ({}, {"vlm": 9, "next": 1}, "warning vlm has a share of 9, but no other application of gateway serves"),
        (CANARY | {"api": {"api_key": "secret"}}, ["vlm", "next"], "warning vlm and next share a model's traffic but"),
        ({}, ["vlm", "nxt"], "PROBLEM gateway: applications: 'nxt' is no ray-epd application"),
    ],
)
def test_the_sides_of_a_canary_need_one_name_and_the_same_keys(examine, args, shares, expected):
    found = examine(model("vlm", device="cpu"), model("next", device="cpu", **args), gateway(shares))
    assert [finding.startswith(expected) for finding in found] == [True] if expected else found == []


def test_a_repeated_name_is_told_once_although_serve_finds_it_too(examine):
    (finding,) = examine(model("vlm", device="cpu"), model("ocr", device="cpu") | {"name": "vlm"})
    assert "2 are named 'vlm'" in finding


def test_an_unknown_name_checks_nothing(examine):
    with pytest.raises(DeploymentError, match="no ray-epd application named 'ocr'"):
        examine(model("vlm"), name="ocr")
