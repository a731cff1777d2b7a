"""Checks what docs/internals.md says that we rely on, against the real libraries and with no engine.

The checks are in the `of_*.py` files. Each version of vLLM gets one interpreter, which they leave patched.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from ray_epd.app.client.local_cluster import private_environment
from tests.support.checkpoints import checkpoint
from tests.support.next_vllm import gpu_runners
from tests.support.servers import ROOT

CONTRACTS = sorted(Path(__file__).parent.glob("of_*.py"))


@pytest.mark.ci
@pytest.mark.parametrize("version", ["0.32", "0.35"])
def test_the_libraries_have_the_internals_that_we_rely_on(version, tmp_path):
    environment = private_environment(tmp_path) | (gpu_runners() if version == "0.35" else {})
    folders = [environment.get("PYTHONPATH"), os.environ.get("PYTHONPATH")]
    environment |= {
        "PYTHONPATH": os.pathsep.join(filter(None, folders)),
        "EXPECTED_VLLM": version,
        "TINY_QWEN_VL": str(checkpoint("qwen_vl")),
        "HF_HUB_OFFLINE": "1",
        "OMP_NUM_THREADS": "1",
    }
    options = ["-q", "--tb=short", "--show-capture=no", "--disable-warnings", "-p", "no:cacheprovider"]
    command = [sys.executable, "-m", "pytest", *CONTRACTS, *options, f"--basetemp={tmp_path / 'inner'}"]
    run = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stdout + run.stderr


def test_each_private_name_on_the_page_is_in_a_contract_and_each_file_exists():
    page, contracts = (ROOT / "docs/internals.md").read_text(), "".join(path.read_text() for path in CONTRACTS)
    quoted = " ".join(re.findall(r"`([^`]+)`", page))
    assert not [name for name in re.findall(r"\b_\w+", quoted) if name not in contracts]
    assert not [path for path in re.findall(r"\w+/[\w/]+\.py", quoted) if not (ROOT / path).exists()]
