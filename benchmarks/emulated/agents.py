"""A small case of `benchmarks/agents.py` on two emulated H100s: `python -m benchmarks.emulated.agents TRACE`.

Each stack serves the same sessions, and the simulator predicts each. To fit two cores and a few minutes, prompts are an
eighth as long as recorded, answers and pauses are shorter, and the caches are small. See docs/sessions.md.
"""

import asyncio
import json
import sys
import time
from collections import defaultdict
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from statistics import fmean, median

import aiohttp
import psutil

from benchmarks import results
from benchmarks.agents import first_sessions
from benchmarks.emulated import loads, model_folder, models, stacks
from ray_epd.app.planner.load import OfferedLoad
from ray_epd.app.planner.simulator.simulator import simulate
from ray_epd.app.planner.simulator.workload import BLOCK
from ray_epd.app.planner.sources import Estimate
from ray_epd.configs.schema import parse

SESSIONS, SECONDS, SHRINK, SLOWDOWN = 64, 40, 8, 2
TARGETS = {"first_token": 0.75, "token_gap": 0.1}
HOST_BYTES, CHUNK = 32 << 30, 2048
ENGINE = {"max_model_len": 32_768, "block_size": 64, "num_gpu_blocks_override": 1563}  # 100,000 tokens
DISK_BYTES_PER_S = 24e9
STACKS = "plain", "ray-epd", "ray-epd with a disk"


def shrunk(path):
    """The turns that the sessions would send in their first `SECONDS`, if answers took no time."""
    arrivals, clocks = [], {}
    for arrival in first_sessions(path, SESSIONS).arrivals:
        delay, hashes = (arrival.delay or 0) / SHRINK, arrival.hashes[SHRINK - 1 :: SHRINK]
        session = arrival.session
        clocks[session] = at = clocks[session] + delay + 1 if session in clocks else SECONDS * session / SESSIONS / 2
        if at < SECONDS:
            text = max(arrival.text // SHRINK, BLOCK * len(hashes) + 1)
            answer = max(2, min(arrival.answer // SHRINK, 100))
            arrivals.append(arrival._replace(at=at, text=text, answer=answer, hashes=hashes, delay=delay))
    return OfferedLoad(sorted(arrivals, key=lambda arrival: arrival.at))


def prompts(arrivals):
    """Each ends with the start of its session's next block, so that the next turn extends it, as an agent's does."""
    texts, later = [], {}
    for number, arrival in reversed(list(enumerate(arrivals))):
        blocks, known = len(arrival.hashes), later.get(arrival.session, ())
        is_extended = len(known) > blocks and known[:blocks] == arrival.hashes
        hashes = later[arrival.session] = (*arrival.hashes, known[blocks] if is_extended else f"end of {number}")
        texts.append(" ".join(loads.text(arrival._replace(hashes=hashes), number).split()[: arrival.text]))
    return texts[::-1]


def args_of(stack, model, folder):
    args = {"model": model, "targets": TARGETS, "engine": ENGINE, "encoder": {"replicas": 0}}
    if stack == "plain":
        engine = ENGINE | {"max_num_batched_tokens": CHUNK}
        return args | {"engine": engine, "prefill": {"replicas": 0}, "decode": {"replicas": 2}}
    disk = {"path": str(Path(folder, "disk")), "size": "1TiB"} if "disk" in stack else None
    return args | {"transfer": {"pool_size": HOST_BYTES}, "disk_cache": disk}


def predict(stack, args, load):
    source = Estimate("H100", config := parse(args))
    source.disk_bytes_per_s = DISK_BYTES_PER_S
    fleet = source.simulation_config(config, load)
    costs = {name: getattr(fleet.proxies, name) / SLOWDOWN for name in ("request", "token", "text_token")}
    fleet = replace(fleet, proxies=replace(fleet.proxies, cores=2, **costs), call_s=fleet.call_s / SLOWDOWN)
    fleet = replace(fleet, split="plain", offload_bytes=HOST_BYTES // 2) if stack == "plain" else fleet
    found = simulate(fleet, load.arrivals)
    return {"within_targets": found.within_targets, "hits": found.cached_share, "median_ttft_s": found.first_token.p50}


async def measure(server, load):
    sessions, answers = defaultdict(list), []
    for arrival, prompt in zip(load.arrivals, prompts(load.arrivals), strict=True):
        body = {"model": server.model, "prompt": prompt, "max_tokens": arrival.answer}
        body |= {"ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
        sessions[arrival.session].append((arrival, json.dumps(body).encode()))

    async def session(http, turns):
        for number, (arrival, body) in enumerate(turns):
            await asyncio.sleep(
                SLOWDOWN * arrival.delay if number else began + SLOWDOWN * arrival.at - time.perf_counter()
            )
            times = [time.perf_counter()]
            async with http.post(f"{server.url}/v1/completions", data=body, raise_for_status=True) as response:
                async for line in response.content:
                    if b'"prompt_tokens"' in line:
                        usage = json.loads(line.removeprefix(b"data: "))["usage"]
                    elif line.startswith(b"data: {"):
                        times.append(time.perf_counter())
            assert usage["completion_tokens"] == arrival.answer
            ttft, *itls = ((later - earlier) / SLOWDOWN for earlier, later in pairwise(times))
            is_good = ttft <= TARGETS["first_token"] and max(itls, default=0) <= TARGETS["token_gap"]
            answers.append((is_good, ttft, (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)))

    psutil.cpu_percent()
    began = time.perf_counter() + 1
    headers, limitless = {"Content-Type": "application/json"}, aiohttp.TCPConnector(limit=0, force_close=True)
    async with aiohttp.ClientSession(connector=limitless, headers=headers) as http:
        await asyncio.gather(*(session(http, turns) for turns in sessions.values()))
    good, ttfts, cached = zip(*answers, strict=True)
    hits = sum(cached) / sum(arrival.prompt for arrival in load.arrivals)
    figures = {"within_targets": fmean(good), "hits": hits, "median_ttft_s": median(ttfts)}
    return figures | {"host_load": psutil.cpu_percent() / 100}


def run_one(stack, load):
    with stacks.emulating("H100", SLOWDOWN, DISK_BYTES_PER_S) as emulation:
        args = args_of(stack, model := model_folder.write_config(models.QWEN3_8B, emulation.folder), emulation.folder)
        simulated, usage = predict(stack, args, load), {"enable_prompt_tokens_details": True}
        if stack == "plain":
            extra = {"cpu_bytes_to_use": HOST_BYTES // 2, "spec_name": "TimedOffloadingSpec"}
            extra["spec_module_path"] = "benchmarks.emulated.offloading"
            connector = {
                "kv_connector": "OffloadingConnector",
                "kv_role": "kv_both",
                "kv_connector_extra_config": extra,
            }
            serving = stacks.replicas(emulation, model, 2, args["engine"] | usage | {"kv_transfer_config": connector})
        else:
            serving = stacks.ray_epd(emulation, args | {"api": usage})
        with serving as server:
            emulated = asyncio.run(measure(server, load))
    return {"stack": stack, "requests": len(load.arrivals), "emulated": emulated, "simulated": simulated}


if __name__ == "__main__":
    offered, runs = shrunk(sys.argv[1]), []
    for name in STACKS:
        runs.append(run_one(name, offered))
        print(json.dumps(runs[-1]), flush=True)
    print(results.save("agents_emulated", runs))
