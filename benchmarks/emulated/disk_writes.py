"""What writing to the disk cache adds to the ITL: `python -m benchmarks.emulated.disk_writes`.

A prefill and a decode worker run on emulated H100s with no slowdown, and the disk is this machine's real one. Streams
run throughout, and new prompts arrive steadily. The disk cache is turned on and off by turns, which restarts no worker.
"""

import asyncio
import json
import random
import time
from itertools import count
from pathlib import Path
from statistics import fmean

import aiohttp
import numpy as np

from benchmarks import results
from benchmarks.emulated import model_folder, models, stacks
from benchmarks.figures import spread
from ray_epd.app import connect
from ray_epd.app.client.client import ask
from tests.support.servers import eventually

STREAMS, PROMPT_TOKENS, PROMPTS_PER_S, SECONDS, ROUNDS = 8, 1024, 2, 10, 3
_WARM_UP_S = 4
_serials = count()


def _written(server):
    disk = server.status()["connectors"][0]["disk"]
    return disk["bytes_written"] if disk else 0


async def _measure(server):
    gaps = []

    async def send(http, length, answer, record):
        prompt = random.Random(next(_serials)).choices(range(1000, 100_000), k=length)
        body = {"model": server.model, "prompt": prompt, "max_tokens": answer, "ignore_eos": True, "stream": True}
        async with http.post(f"{server.url}/v1/completions", json=body, raise_for_status=True) as response:
            last = None
            async for line in response.content:
                if record and line.startswith(b"data: {"):
                    now = time.perf_counter()
                    gaps.extend([now - last] if last else [])
                    last = now

    async def prompts(http, group):
        while True:
            tasks.append(group.create_task(send(http, PROMPT_TOKENS, 2, record=False)))
            await asyncio.sleep(1 / PROMPTS_PER_S)

    async with aiohttp.ClientSession() as http, asyncio.TaskGroup() as group:
        tasks = [group.create_task(send(http, 16, 8000, record=True)) for _ in range(STREAMS)]
        tasks.append(group.create_task(prompts(http, group)))
        await asyncio.sleep(_WARM_UP_S)
        before = await asyncio.to_thread(_written, server)
        gaps.clear()
        await asyncio.sleep(SECONDS)
        figures = {"mean_itl_ms": 1e3 * fmean(gaps), "p99_itl_ms": 1e3 * np.percentile(gaps, 99)}
        for task in tasks:
            task.cancel()
    return figures | {"written_mb_per_s": (_written(server) - before) / SECONDS / 1e6}


def run():
    found = {"off": [], "on": []}
    with stacks.emulating("H100", 1) as emulation:
        model = model_folder.write_config(models.QWEN3_8B, emulation.folder)
        args = {"model": model, "encoder": {"replicas": 0}, "routing": {"split": "always"}}
        disk = {"path": str(Path(emulation.folder, "disk")), "size": "32GiB"}
        with stacks.ray_epd(emulation, args) as server:
            for name in ("off", "on") * ROUNDS:
                entry = server.application | {
                    "args": server.application["args"] | {"disk_cache": disk if name == "on" else None}
                }
                ask(connect(server.url), "/epd/apply", "update", {"application": entry})
                eventually(lambda name=name: _is_ready(server.status(), name == "on"), 60, 0.5)
                found[name].append(asyncio.run(_measure(server)))
    return {name: {key: spread(one[key] for one in rounds) for key in rounds[0]} for name, rounds in found.items()}


def _is_ready(status, has_disk):
    return status["state"] == "ready" and [bool(pool["disk"]) for pool in status["connectors"]] == [has_disk]


if __name__ == "__main__":
    figures = run()
    print(f"{results.save('disk_writes', figures)}: {json.dumps(figures)}")
