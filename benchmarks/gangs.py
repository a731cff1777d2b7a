"""Simulates DeepSeek-V3 with 32 decode ranks on H200s: `python -m benchmarks.gangs CONVERSATIONS AGENTS`.

It compares our choice of ranks with vLLM's own balancing among them. See docs/expert-parallelism.md.
"""

import json
import sys
import tempfile
from collections import defaultdict
from contextlib import nullcontext
from dataclasses import replace
from functools import cache, partial
from multiprocessing import Pool
from unittest import mock

from benchmarks import agents, results
from benchmarks.emulated import model_folder, models
from ray_epd.app.planner.load import OfferedLoad
from ray_epd.app.planner.logs import reader
from ray_epd.app.planner.simulator import workload
from ray_epd.app.planner.simulator.simulator import simulate
from ray_epd.app.planner.simulator.timed.router import vllm_load
from ray_epd.app.planner.sources import Estimate
from ray_epd.app.proxy.routing.load import FleetView
from ray_epd.configs.schema import parse

RANKS, TARGETS, GOOD_SHARE = 32, {"first_token": 30.0, "token_gap": 0.1}, 0.9
REQUESTS = 4000  # from the start of the trace of conversations
PLAIN_CHUNK = 80  # the largest `max_num_batched_tokens` with which a step deep in a prompt keeps the ITL target
ENOUGH = 1000  # sessions, past which a search stops, since each simulation then takes minutes
_RESOLUTION, _STRIDE, _PROXY_CORES = 1.05, 1.2, 64


@cache
def _conversations(path):
    return reader.read(path).arrivals[:REQUESTS]


def conversations(path, rate):
    return OfferedLoad(workload.at_rate(_conversations(path), rate))


def sessions(path, count):
    return agents.first_sessions(path, round(count))


def _gang(backend):
    engine = {"data_parallel_size": RANKS, "enable_expert_parallel": True, "all2all_backend": backend}
    return {"span_nodes": True, "engine": engine}


def fleet(model, load, *, prefill, plain_chunk=None):
    """`prefill` is the number of prefill gangs."""
    roles = {"encoder": {"replicas": 0}, "decode": _gang("deepep_low_latency")}
    roles["prefill"] = _gang("deepep_high_throughput") | {"replicas": prefill}
    engine = {"kv_cache_dtype": "fp8"} | ({"max_num_batched_tokens": plain_chunk} if plain_chunk else {})
    config = parse({"model": model, "engine": engine, "targets": TARGETS, **roles})
    ours = _estimate(model).simulation_config(config, load)
    ours = replace(ours, proxies=replace(ours.proxies, cores=_PROXY_CORES))
    return replace(ours, split="plain") if plain_chunk else ours


@cache
def _estimate(model):
    return Estimate("H200", parse({"model": model}))


def _as_vllm_balances(view, *args, snapshot=FleetView.snapshot):
    """Lets routing see only that rank of each gang which vLLM would choose. All else of our stack stays."""

    def load(rank):
        # A rank's prompts are its bookings that are no streams. vLLM counts all but the first as waiting.
        prompts = view._ours[rank.member.id] - rank.jobs
        return vllm_load(max(0, prompts - 1), rank.jobs + min(1, prompts), rank.cache_used), rank.recent

    whole = snapshot(view, *args)
    gangs = {role: dict.fromkeys(rank.gang for rank in ranks) for role, ranks in whole.workers.items()}
    return replace(whole, workers={role: [min(gang.ranks, key=load) for gang in gangs[role]] for role in gangs})


def serve(model, offered, size, *, balanced_by_vllm=False, least=GOOD_SHARE, **settings):
    load = offered(size)
    with mock.patch.object(FleetView, "snapshot", _as_vllm_balances) if balanced_by_vllm else nullcontext():
        return simulate(fleet(model, load, **settings), load.arrivals, give_up_below=least)


def goodput(serving, guess):
    """Returns the largest load that is within targets, with its figures. A load below an eighth of the guess is 0."""
    low, high, size, best = 0.0, None, guess, {"goodput": 0}
    while high is None or (high > _RESOLUTION * low and high > guess / 8):
        if low > ENOUGH:
            return best | {"at_least": True}
        found = serving(size)
        if found.within_targets >= GOOD_SHARE:
            low, best = size, {"goodput": round(size, 1), "hits": round(found.cached_share, 2)}
        else:
            high = size
        size = (
            low * _STRIDE if high is None else (low * high) ** 0.5 if low else high / (2 if high < guess else _STRIDE)
        )
    return best


def _search(model, offered, guess, settings):
    return goodput(partial(serve, model, offered, **settings), guess)


def run(conversation_trace, agent_trace):
    chats, turns = partial(conversations, conversation_trace), partial(sessions, agent_trace)
    by_vllm, plain = {"balanced_by_vllm": True}, {"prefill": 0, "plain_chunk": PLAIN_CHUNK}
    cases = {  # each with a guess, which only shortens the search
        ("conversations", "plain"): (chats, 2, plain),
        ("conversations", "vllm's balancing"): (chats, 6, {"prefill": 0} | by_vllm),
        ("conversations", "ours"): (chats, 8, {"prefill": 0}),
        ("conversations with prefill", "vllm's balancing"): (chats, 14, {"prefill": 1} | by_vllm),
        ("conversations with prefill", "ours"): (chats, 16, {"prefill": 1}),
        ("agents", "plain"): (turns, 8, plain),
        ("agents", "vllm's balancing"): (turns, 8, {"prefill": 0} | by_vllm),
        ("agents", "ours"): (turns, 256, {"prefill": 0}),
    }
    with tempfile.TemporaryDirectory() as folder, Pool() as pool:
        model = model_folder.write_config(models.DEEPSEEK_V3, folder)
        found = pool.starmap(partial(_search, model), cases.values(), 1)
    figures = defaultdict(dict)
    for (load, stack), one in zip(cases, found, strict=True):
        figures[load][stack] = one
    return dict(figures)


if __name__ == "__main__":
    figures = run(*sys.argv[1:])
    print(f"{results.save('gangs', figures)}: {json.dumps(figures)}")
