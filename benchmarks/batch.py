"""`epd batch` on real engines: alone against all its requests sent at once, and then beside interactive requests."""

import json
import random
import signal
import subprocess
import tempfile
import time
from pathlib import Path

from benchmarks.load import Load, measure
from benchmarks.mixed import ALL_AT_ONCE
from benchmarks.sizing import EPD
from benchmarks.stacks import ray_epd
from tests.support.media import ask, image

JOB = Load(requests=48, tokens=32)  # every second one has an image
RATE, INTERACTIVE = 0.25, Load(requests=24)


def run():
    targets = {"first_token": JOB.first_token_s, "token_gap": JOB.gap_s}
    with ray_epd(targets=targets) as server, tempfile.TemporaryDirectory() as folder:
        return compare(server, Path(folder))


def compare(server, folder):
    def job(name, requests):
        _write(source := folder / f"{name}.jsonl", requests)
        return subprocess.Popen([EPD, "batch", source, folder / f"{name}.out", "--url", server.url])

    measure(server.url, server.model, ALL_AT_ONCE, Load(requests=4, tokens=8))
    saturated = measure(server.url, server.model, ALL_AT_ONCE, JOB)["tokens_per_s"]
    with job("alone", JOB.requests) as alone:
        began = time.monotonic()
        assert alone.wait() == 0
        batch = JOB.requests * JOB.tokens / (time.monotonic() - began)
    with job("beside", 5 * JOB.requests) as beside:
        began = time.monotonic()
        time.sleep(10)
        interactive = measure(server.url, server.model, RATE, INTERACTIVE)
        assert beside.poll() is None, "the job ended before the interactive requests did"
        beside.send_signal(signal.SIGINT)
    done = len((folder / "beside.out").read_text().splitlines())
    return {
        "saturated_tokens_per_s": saturated,
        "batch_tokens_per_s": round(batch, 1),
        "interactive": interactive,
        "batch_beside_tokens_per_s": round(done * JOB.tokens / (time.monotonic() - began), 1),
    }


def _write(path, requests):
    fresh = random.getrandbits(32)
    with path.open("w") as lines:
        for n in range(requests):
            media = [image([fresh, n], (JOB.image_size,) * 2)] if n % JOB.image_every == 0 else []
            messages = ask(*media, f"{fresh + n}: tell a long story about the colours of the sea.")
            body = {"messages": messages, "max_tokens": JOB.tokens, "ignore_eos": True, "temperature": 0}
            print(json.dumps({"custom_id": str(n), "url": "/v1/chat/completions", "body": body}), file=lines)
