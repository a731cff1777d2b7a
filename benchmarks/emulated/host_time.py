"""An engine's host time for a step of streams, ours against plain vLLM's: `python -m benchmarks.emulated.host_time`.

One emulated H100 each, with no slowdown. Both stacks stay up, and take turns. See docs/emulator.md.
"""

import asyncio
import json
import time
from collections import defaultdict
from pathlib import Path

import aiohttp
import psutil

from benchmarks import results
from benchmarks.emulated import model_folder, models, stacks
from benchmarks.emulated.device import Timeline
from benchmarks.figures import spread
from ray_epd.app.client.local_cluster import descendants

# Streams, and the tokens in each HTTP chunk. The first case fills two cores, and that slows the engines' loops too.
CASES, ROUNDS = ((256, 1), (256, 32), (24, 1)), 3
_IDLE_PERCENT = 30
_UNSAVED_S = 10.0  # no answer is saved to the pool so early, so measuring begins after it
_SECONDS = 15.0  # the mean time between two saves of an answer


async def _measure(server, engine, device, streams, chunk):
    """The loop is the engine's main thread. Its other threads encode outputs, and in ours also call the worker.

    Steps are counted on the device, since clients may lag behind it.
    """
    begun = set()

    async def stream(session, number):
        prompt = [1000 + number, 1000 + time.monotonic_ns() % 100_000] * 8
        body = {"model": server.model, "prompt": prompt, "max_tokens": 8000, "ignore_eos": True, "stream": True}
        body["stream_interval"] = chunk
        async with session.post(f"{server.url}/v1/completions", json=body, raise_for_status=True) as response:
            async for _ in response.content.iter_any():
                begun.add(number)
        raise AssertionError("a stream has ended early")

    def look():
        loop = next(thread for thread in engine.threads() if thread.id == engine.pid)
        return time.perf_counter(), device.count, loop.user_time + loop.system_time, sum(engine.cpu_times()[:2])

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session, asyncio.TaskGroup() as group:
        tasks = [group.create_task(stream(session, number)) for number in range(streams)]
        while len(begun) < streams:
            await asyncio.sleep(0.1)
        await asyncio.sleep(_UNSAVED_S)
        before, _ = look(), psutil.cpu_percent()
        await asyncio.sleep(_SECONDS)
        seconds, steps, loop, whole = (new - old for new, old in zip(look(), before, strict=True))
        host_load = psutil.cpu_percent() / 100
        for task in tasks:
            task.cancel()
    return {
        "loop_ms": 1e3 * loop / steps,
        "process_ms": 1e3 * whole / steps,
        "tokens_per_s": steps * streams / seconds,
        "host_load": host_load,
    }


def _engine(processes):
    (engine,) = (process for process in processes if "EngineCore" in " ".join(process.cmdline()))
    return engine


def run():
    found = defaultdict(list)
    with stacks.emulating("H100", 1) as emulation:
        model = model_folder.write_config(models.QWEN3_8B, emulation.folder)
        args = {"model": model, "encoder": {"replicas": 0}, "routing": {"split": "always"}}
        with stacks.replicas(emulation, model, 1, {}) as plain, stacks.ray_epd(emulation, args) as ours:
            (decode,) = ours.workers("decode")
            sides = {
                "ray-epd": (ours, psutil.Process(decode["pid"]).children(), decode["devices"][0].removeprefix("cuda:")),
                "plain": (plain, descendants(plain.home), stacks.FIRST_PLAIN_DEVICE),
            }
            for case in CASES * ROUNDS:
                for name, (server, processes, number) in sides.items():
                    device = Timeline(Path(emulation.folder, f"{number}.model"))
                    found[*case, name].append(asyncio.run(_measure(server, _engine(processes), device, *case)))
                    while psutil.cpu_percent(1) > _IDLE_PERCENT:  # tokens that were under way, and the aborts
                        pass
    return [
        {"streams": streams, "chunk": chunk, "stack": name}
        | {key: spread(one[key] for one in rounds) for key in rounds[0]}
        for (streams, chunk, name), rounds in found.items()
    ]


if __name__ == "__main__":
    figures = run()
    print(f"{results.save('host_time', figures)}: {json.dumps(figures)}")
