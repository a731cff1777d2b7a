"""The speed and memory of `epd batch` and of `as_completed`, against a server that answers at once."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.sizing import EPD

SIZES = (10_000, 100_000)
DRIVER = """
import sys
from ray_epd.app import Answer, connect
questions = (f"Question {n}" for n in range(int(sys.argv[2])))
assert all(isinstance(answer, Answer) for _, answer in connect(sys.argv[1]).as_completed(questions))
"""


def run():
    command = [sys.executable, "-m", "tests.support.stand_in_server"]
    with (
        subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server,
        tempfile.TemporaryDirectory() as folder,
    ):
        try:
            url = server.stdout.readline().strip()
            return {
                "epd batch": [_measure(n, EPD, "batch", *_files(folder, n), "--url", url) for n in SIZES],
                "as_completed": [_measure(n, sys.executable, "-c", DRIVER, url, str(n)) for n in SIZES],
            }
        finally:
            server.kill()


def _files(folder, requests):
    with (source := Path(folder, f"{requests}.jsonl")).open("w") as lines:
        for n in range(requests):
            body = {"messages": [{"role": "user", "content": f"Question {n}"}]}
            print(json.dumps({"custom_id": f"request-{n}", "url": "/v1/chat/completions", "body": body}), file=lines)
    return source, source.with_suffix(".out")


def _measure(requests, *command):
    """The time includes the process's start."""
    began = time.monotonic()
    _, status, usage = os.wait4(os.posix_spawn(command[0], command, os.environ), 0)
    assert status == 0
    return {
        "requests": requests,
        "per_s": round(requests / (time.monotonic() - began)),
        "peak_mib": usage.ru_maxrss >> 10,
    }
