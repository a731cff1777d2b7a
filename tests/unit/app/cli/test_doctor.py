"""The machine's answers are simulated here. tests/commands runs the real command."""

from types import SimpleNamespace

import pytest
import yaml

from ray_epd.app.cli import doctor


@pytest.fixture
def examine(tmp_path, monkeypatch):
    def examine(
        args=None, broken=None, gpus=0, shared_memory=8 << 30, no_rdma=None, port=True, limit=None, kernels=True
    ):
        def python(code):
            return next(((False, said) for word, said in (broken or {}).items() if word in code), (True, str(gpus)))

        monkeypatch.delenv("RAY_ADDRESS", raising=False)
        monkeypatch.setattr(doctor, "python", python)
        monkeypatch.setattr(doctor, "by_vllm", lambda *_, **__: ())
        monkeypatch.setattr(doctor.rdma, "trial", lambda *_: no_rdma)
        monkeypatch.setattr(doctor.rdma, "has_port", lambda: port)
        monkeypatch.setattr(
            doctor.rdma.resource, "getrlimit", lambda _: (limit or doctor.rdma.resource.RLIM_INFINITY, 0)
        )
        monkeypatch.setattr(doctor.shutil, "which", lambda tool, **_: tool)
        monkeypatch.setattr(doctor, "_installed", lambda _: kernels)
        monkeypatch.setattr(doctor.shutil, "disk_usage", lambda _: SimpleNamespace(free=shared_memory))
        monkeypatch.setattr(doctor.psutil, "virtual_memory", lambda: SimpleNamespace(available=16 << 30))
        monkeypatch.setattr(doctor.os, "sched_getaffinity", lambda _: range(4))
        application = {"import_path": "ray_epd.app:build", "args": {"model": "m", "device": "cpu"} | (args or {})}
        (path := tmp_path / "config.yaml").write_text(yaml.safe_dump({"applications": [application]}))
        return [
            f"{f.level} {f.seen}: {f.remedy}" for f in doctor.findings(path) if f.level != "ok" and f.topic != "address"
        ]

    return examine


GPUS = {"args": {"device": "cuda"}, "gpus": 3}
NO_VERBS = {"mooncake": "TransferError: Mooncake cannot load: libibverbs.so.1: no such file"}


@pytest.mark.parametrize(
    ("machine", "expected"),
    [
        (
            {"broken": NO_VERBS},
            "warning Mooncake cannot load: libibverbs.so.1: no such file: sudo apt-get install libibverbs1",
        ),
        ({"broken": NO_VERBS, "args": {"transfer": {"backend": "mooncake"}}}, "PROBLEM Mooncake cannot load"),
        ({"broken": {"torchvision": "operator torchvision::nms does not exist"}}, "does not load beside a +cpu torch"),
        ({"broken": {"mooncake": "libcurl.so.4: no such file"}}, "ibverbs-providers libcurl4"),
        (GPUS | {"no_rdma": "no DMA-BUF"}, "warning KV will move by p2p, because no DMA-BUF"),
        ({"no_rdma": "no card", "args": {"transfer": {"protocol": "rdma"}}}, "PROBLEM no card"),
        ({"limit": 8 << 20}, "`ulimit -l` is 8192 KiB"),
        (GPUS | {"kernels": False}, "vllm download-kernels"),
        ({"shared_memory": 64 << 20}, "only 64 MiB free, of the 1,024 needed: docker run --shm-size"),
        ({"args": {"device": "cuda"}, "gpus": 2}, "the workers need 3 GPU and the cluster has 2 GPU: add nodes"),
        ({"args": {"decode": {"replicas": 7}}}, "need 18.0 GiB of memory and the cluster has 16.0 GiB"),
        ({"args": {"engine": {"dtyp": "half"}}}, "the nearest valid one is 'dtype'"),
    ],
)
def test_each_fault_is_one_finding_with_its_remedy(examine, machine, expected):
    (finding,) = examine(**machine)
    assert expected in finding


def test_a_sound_machine_has_no_finding_and_a_missing_device_has(examine):
    assert examine() == examine({"device": "cuda"}, gpus=3) == examine(**GPUS, no_rdma="no port", port=False) == []
    assert examine({"device": "cuda"})[0].startswith("PROBLEM torch finds no cuda device: install the driver")
