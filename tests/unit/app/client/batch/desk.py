"""A job's files beside a server with no model, and what to put into them."""

import io
import json
import subprocess
import sys
from pathlib import Path

from PIL import Image

from ray_epd.app import connect
from ray_epd.app.client.batch import inputs, job
from ray_epd.app.client.flow import Flow

EPD = Path(sys.executable).parent / "epd"


def line(name, text=None, **fields):
    body = {"messages": [{"role": "user", "content": text or f"about {name}"}]}
    return json.dumps({"custom_id": name, "method": "POST", "url": "/v1/chat/completions", "body": body} | fields)


def image(colour, kind="PNG", pages=1):
    first, *rest = (Image.new("RGB", (8, 8), (colour, 40 * n, 0)) for n in range(pages))
    first.save(data := io.BytesIO(), kind, save_all=bool(rest), append_images=rest)
    return data.getvalue()


def large_image(middle=0):
    """A PPM of 12 KiB. Two of them differ only in one byte, which is over 4 KiB from either end."""
    return b"P6 64 64 255\n" + bytes(6000) + bytes([middle]) + bytes(64 * 64 * 3 - 6001)


class Desk:
    def __init__(self, folder, server):
        self.input, self.output, self.server = folder / "in.jsonl", folder / "out.jsonl", server

    def write(self, *lines):
        self.input.write_text("".join(f"{text}\n" for text in lines))

    def fill_folder(self, files):
        self.input = self.output.with_name("images")
        for name, data in files.items():
            (self.input / name).parent.mkdir(parents=True, exist_ok=True)
            (self.input / name).write_bytes(data)

    def run(self, prompt=None, retry_failed=False, **flags):
        """Returns how many requests were sent."""
        before, source = len(self.server.bodies), inputs.of(self.input, prompt, flags)
        self.is_whole = job.run(
            source, self.output, connect(self.server.url), Flow(), priority=10, retry_failed=retry_failed
        )
        return len(self.server.bodies) - before

    def command(self, **options):
        return subprocess.Popen([EPD, "batch", self.input, self.output, "--url", self.server.url], **options)

    def results(self):
        records = [json.loads(text) for text in self.output.read_bytes().splitlines()]
        assert len({record["custom_id"] for record in records}) == len(records)
        return {record["custom_id"]: record for record in records}

    def errors(self):
        return {name: record["error"]["message"] for name, record in self.results().items() if record["error"]}
