"""The installed engine: what we rely on it to do, and that its fake does the same. Each start needs a new process."""

import inspect
import os
import re
import socket
import subprocess
import sys

import pytest

from ray_epd.connectors.transports import rdma
from ray_epd.connectors.transports.mooncake import load_engine
from tests.support import fake_mooncake

TWO_ENGINES = """
import asyncio, sys, numpy as np
from ray_epd.connectors.layout.copies import Copies
from ray_epd.connectors.transports.mooncake import Mooncake
source, target = np.full(4096, 7, np.uint8), np.zeros(4096, np.uint8)
there, here = Mooncake(sys.argv[1], "tcp"), Mooncake(sys.argv[1], "tcp")
there.register({source.ctypes.data: 4096})
asyncio.run(here.read(there.endpoint, Copies(*np.array([[source.ctypes.data], [target.ctypes.data], [4096]]))))
print(target.min())
"""
MISUSE = """
import contextlib, os, sys, numpy as np
from tests.support.fake_mooncake import Network
with Network("cpu", nics=0).process() if sys.argv[1] == "fake" else contextlib.nullcontext():
    from mooncake.engine import TransferEngine
    os.environ["MC_FORCE_TCP"] = "1"
    there, here = TransferEngine(), TransferEngine()
    codes = [engine.initialize("127.0.0.1", "P2PHANDSHAKE", "rdma", "") for engine in (there, here)]
memory, peer = np.zeros(1 << 16, np.uint8), f"127.0.0.1:{there.get_rpc_port()}"
at = memory.ctypes.data
codes += [there.batch_register_memory([at + start], [size]) for start, size in [(0, 4096), (4000, 200), (8192, 0)]]
for sources, sizes in [([at], [4096]), ([at + 4000], [200]), ([at + 8192], [8]), ([at], [8, 8])]:
    codes.append(here.batch_transfer_sync_read(peer, [at + 32768], sources, sizes))
print(codes)
"""
# Mooncake's CUDA build, as far as loading goes: it needs a library that only torch brings into the process.
CUDA_BUILD = """
import importlib.metadata, pathlib, sys
importlib.metadata.distributions = lambda **_: iter(())
sys.path.insert(0, sys.argv[1])
pathlib.Path(sys.argv[1], "mooncake").mkdir()
pathlib.Path(sys.argv[1], "mooncake/__init__.py").touch()
pathlib.Path(sys.argv[1], "mooncake/engine.py").write_text("import ctypes; TransferEngine = ctypes.CDLL('libc10.so')")
from ray_epd.connectors.transports.mooncake import load_engine
print(load_engine()._name)
"""


def python(code, *args):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("MC_")}
    command = [sys.executable, "-u", "-c", f"{code}\nimport os; os._exit(0)", *args]
    ran = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=120, check=False)
    assert ran.returncode == 0, ran.stderr[-2000:]
    return ran.stdout.strip()


def test_the_fake_has_the_real_methods_and_arguments():
    for name, method in inspect.getmembers(fake_mooncake.TransferEngine, inspect.isfunction):
        if not name.startswith("_"):
            real = re.findall(r"(\w+): ", getattr(load_engine(), name).__doc__.splitlines()[0])
            ours = enumerate(inspect.signature(method).parameters.values(), -1)
            names = [f"arg{i}" if p.kind is p.POSITIONAL_ONLY and i >= 0 else p.name for i, p in ours]
            assert [one for one in real if one != "nic_hint"] == names  # 0.3.14 adds that one, and it is optional


def test_the_fake_refuses_what_the_real_engine_refuses():
    assert python(MISUSE, "fake") == python(MISUSE, "real") == "[0, 0, 0, -7, -1, 0, -1, -1, -1]"


def test_an_ipv6_host_can_be_read_from():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    assert python(TWO_ENGINES, "::1") == "7"


@pytest.mark.skipif(rdma.has_port(), reason="this machine has RDMA")
def test_with_no_card_the_trial_fails_and_does_not_become_tcp(monkeypatch):
    monkeypatch.delenv("MC_FORCE_TCP", raising=False)
    monkeypatch.setattr(rdma, "missing", lambda: None)  # as if the port looked fine from outside
    assert rdma.trial("127.0.0.1", "cpu").startswith("Mooncake could not start with protocol rdma")


def test_a_build_that_needs_torchs_libraries_loads(tmp_path):
    assert python(CUDA_BUILD, str(tmp_path)) == "libc10.so"


@pytest.mark.ci
def test_the_trial_passes_where_the_fake_has_a_card(monkeypatch, tmp_path):
    fake = "from tests.support.fake_mooncake import Network; process = Network('cpu').process(); process.__enter__()"
    (tmp_path / "sitecustomize.py").write_text(fake)
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:.")
    monkeypatch.setattr(rdma, "missing", lambda: None)
    assert rdma.trial("127.0.0.1", "cpu") is None
