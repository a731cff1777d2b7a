"""Runs the real `epd verify` against a running application."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path


def epd_verify(url, *options, key=None, folder):
    environment = os.environ | ({"VLLM_API_KEY": key} if key else {})
    command = [Path(sys.executable).with_name("epd"), "verify", "--url", url, *options]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)


def verify(url, key=None):
    """Returns the report, which must be the one that was saved, and fit the exit status."""
    with tempfile.TemporaryDirectory() as folder:
        ran = epd_verify(url, "--json", key=key, folder=folder)
        assert ran.stdout, ran.stderr
        report = json.loads(ran.stdout)
        (saved,) = Path(folder).iterdir()
        assert json.loads(saved.read_text()) == report and saved.name in ran.stderr
    assert ran.returncode == (0 if report["ok"] else 1)
    return report


def failures(report):
    return [check for check in report["checks"] if not check["ok"]]


def assert_verified(split, key=None):
    """Returns the names of the checks that passed, and of those that were skipped."""
    report = verify(split.url, key)
    assert report["ok"], failures(report)
    split.wait_until_idle()
    return tuple({check["name"] for check in report[part]} for part in ("checks", "skipped"))
