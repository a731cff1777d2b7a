"""Checks what docs/internals.md says that we rely on, against the real libraries and with no engine.

The entries of connectors/upstream are checked against the libraries' source, and the `of_*.py` files check behaviour.
"""

import re
import subprocess
import sys

import pytest

from tests.contracts import interpreter
from tests.contracts.interpreter import CONTRACTS
from tests.support.next_vllm import gpu_runners
from tests.support.servers import ROOT


@pytest.fixture(params=["0.32", "0.35", "0.36"])
def environment(request, tmp_path):
    release = request.param
    return interpreter.environment(release, tmp_path, {} if release == "0.32" else gpu_runners(release))


@pytest.mark.ci
def test_the_libraries_source_is_as_our_entries_say(environment):
    run = interpreter.check_source(environment)
    assert (run.returncode, run.stdout) == (0, ""), run.stdout + run.stderr


@pytest.mark.ci
def test_the_libraries_have_the_internals_that_we_rely_on(environment, tmp_path):
    command = [sys.executable, "-m", "pytest", *interpreter.arguments(tmp_path)]
    run = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stdout + run.stderr


def test_each_private_name_on_the_page_is_in_a_contract_and_each_file_exists():
    page, contracts = (ROOT / "docs/internals.md").read_text(), "".join(path.read_text() for path in CONTRACTS)
    quoted = " ".join(re.findall(r"`([^`]+)`", page))
    assert not [name for name in re.findall(r"\b_\w+", quoted) if name not in contracts]
    assert not [path for path in re.findall(r"\w+/[\w/]+\.py", quoted) if not (ROOT / path).exists()]
