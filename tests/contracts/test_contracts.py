"""Checks what docs/internals.md says that we rely on, against the real libraries and with no engine.

The entries of connectors/upstream are checked against the libraries' source, and the `of_*.py` files check behaviour.
"""

import re
import subprocess
import sys

import pytest

from tests.contracts import internals_page, interpreter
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


def test_the_page_is_drawn_from_the_registry_and_each_file_that_it_names_exists():
    page = internals_page.PAGE.read_text()
    assert page == internals_page.redrawn(page), "run `python -m tests.contracts.internals_page`"
    assert not [path for path in re.findall(r"`(\w+/[\w/]+\.py)`", page) if not (ROOT / path).exists()]
