"""Our MPS daemon, on a real GPU."""

import os
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager

import pytest

from ray_epd.connectors.device import mps
from tests.device.rig import real_devices

CLIENT = """
import os, torch
from ray_epd.connectors.device import mps
assert mps.join()
ones = torch.ones(4096, 4096, device="cuda")
while True:
    sums = [(ones @ ones).sum() for _ in range(20)]
    print(all(total.item() == 4096**3 for total in sums), flush=True)
"""


def test_workers_share_one_daemon_that_outlives_any_of_them_and_ends_with_the_last(tmp_path):
    if not (real_devices() and shutil.which(mps.CONTROL)):
        pytest.skip("needs a GPU and MPS")
    pipes = {"CUDA_MPS_PIPE_DIRECTORY": str(tmp_path / f"ray-epd-{os.geteuid()}-mps")}

    def ask(command):
        options = {"text": True, "env": os.environ | pipes, "capture_output": True}
        return subprocess.run([mps.CONTROL], input=command, check=False, **options)

    @contextmanager
    def client():
        command, environment = [sys.executable, "-c", CLIENT], os.environ | {"TMPDIR": str(tmp_path)}
        with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
            try:
                yield process
            finally:
                process.kill()

    with client() as first, client() as second:
        assert first.stdout.readline() == second.stdout.readline() == "True\n"
        (server,) = ask("get_server_list\n").stdout.split()
        assert len(ask(f"get_client_list {server}\n").stdout.split()) == 2
        first.kill()  # in the middle of its kernels
        with client() as replacement:
            assert replacement.stdout.readline() == "True\n"
            assert second.poll() is None
            second.kill()
            assert set(second.stdout) == {"True\n"}

    deadline = time.monotonic() + 60
    while ask("get_server_list\n").returncode == 0:
        assert time.monotonic() < deadline
        time.sleep(0.2)
