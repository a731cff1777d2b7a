"""What `epd doctor` reports, and how it runs a check that may crash."""

import os
import subprocess
import sys
from collections.abc import Mapping
from typing import NamedTuple

from ray_epd.configs.plain_text import plain

OK, WARNING, PROBLEM = "ok", "warning", "PROBLEM"


class Finding(NamedTuple):
    level: str
    topic: str
    seen: str
    remedy: str = ""


def python(
    code: str, stdin: str = "", variables: Mapping[str, str] | None = None, timeout_s: float = 60
) -> tuple[bool, str]:
    """Runs `code` in another process, since importing from a broken install may crash.

    Returns whether it succeeded, and the last line of its stdout if so, or else of its stderr.
    """
    command, environment = [sys.executable, "-c", code], {**os.environ, **(variables or {})}
    try:
        ran = subprocess.run(
            command, input=stdin, env=environment, capture_output=True, errors="replace", timeout=timeout_s, check=False
        )
    except subprocess.TimeoutExpired:
        return False, f"no answer in {timeout_s:g} s"
    if ran.returncode:
        return False, plain(ran.stderr).rpartition("\n")[2].strip() or f"exit code {ran.returncode}"
    return True, ran.stdout.strip().rpartition("\n")[2]
