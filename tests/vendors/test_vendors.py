"""Runs checks.py on each vendor's code, in a process of its own: vLLM chooses its platform once, as it is imported."""

import json
import os
import subprocess
import sys

import pytest

from ray_epd.app.proxy.http.proxy import WITHOUT_A_DEVICE
from tests.support.checkpoints import checkpoint
from tests.support.servers import ROOT
from tests.vendors.install import environment, fake_package

pytestmark = pytest.mark.ci
DEVICES = ("cuda", "npu")


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("home")


@pytest.fixture(scope="module")
def checks(home):
    """Both at once, since most of their time goes into imports."""
    command = [sys.executable, "-m", "pytest", "tests/vendors/checks.py", "-q", "--tb=short", "--show-capture=no"]
    running, model = {}, {"TINY_QWEN_VL": str(checkpoint("qwen_vl"))}
    for device in DEVICES:
        with (home / f"{device}.log").open("w") as log:
            options = ["-p", "no:cacheprovider", "--disable-warnings", f"--basetemp={home / device}"]
            running[device] = subprocess.Popen(
                [*command, *options], cwd=ROOT, env=environment(device, home) | model, stdout=log, stderr=log
            )
    yield running
    for process in running.values():
        process.kill()
        process.wait()


@pytest.mark.parametrize("device", DEVICES)
def test_our_configs_and_plugins_fit_the_vendors_code(checks, home, device):
    assert checks[device].wait() == 0, (home / f"{device}.log").read_text()


@pytest.mark.parametrize("driver", [False, pytest.param(True, marks=pytest.mark.full)], ids=["no driver", "driver"])
def test_a_proxy_on_ascend_loads_plugins_and_takes_an_image(checks, home, tmp_path, driver):
    checks["npu"].wait()
    if not driver:
        fake_package(tmp_path, "torch_npu", "torch.backends", "raise ImportError('libascend_hal.so: no such file')")
    register = "ToolParserManager.register_lazy_module('from_plugin', 'parser', 'Parser')"
    plugin = f"from vllm.tool_parsers import ToolParserManager\ndef load(): {register}"
    fake_package(tmp_path, "a_plugin", "vllm.general_plugins", plugin)
    node = environment("npu", home) | WITHOUT_A_DEVICE
    node["PYTHONPATH"] += os.pathsep + str(tmp_path)
    node["VLLM_PLUGINS"] += ",a_plugin"
    proxy = [sys.executable, "-m", "tests.vendors.ascend_proxy", home / "npu.pickle", *["with-driver"] * driver]
    found = json.loads(next(line for line in subprocess.check_output(proxy, env=node).splitlines() if line[:1] == b"{"))
    embedding = 2 * 128 * 2  # the tower's output and one inner layer's, in float16
    assert found == {"token_bytes": embedding, "knows_other_plugins": True, "knows_ascends_plugins": driver}
