"""What the path of a token costs, against vLLM's own server: speed, CPU time, the first token, and idling."""

import asyncio
import time
from collections import Counter
from itertools import count

import numpy as np

from benchmarks.figures import spread
from benchmarks.free_stacks import side_by_side
from benchmarks.load import session, stream
from benchmarks.processes import OURS, cpu_seconds
from tests.support.media import ask

FEW, MANY, TOKENS, ROUNDS, IDLE_S = 64, 1000, 400, 5, 20
STEP_MS = 15  # about what a step takes on a GPU
FLAGS = {"max_num_seqs": 1024, "kv_cache_memory_bytes": 2 << 30}  # room for all streams at once
_serials = count()


def run():
    with side_by_side("llama", FLAGS) as (ours, theirs):
        return compare(ours, theirs)


def compare(ours, theirs):
    return {
        "few": asyncio.run(streams(ours, theirs, FEW, ROUNDS)),
        "paced": asyncio.run(streams(ours, theirs, FEW, 3, STEP_MS)),
        "many": asyncio.run(streams(ours, theirs, MANY, 1)),
        "first_token_ms": asyncio.run(first_tokens(ours, theirs)),
        "idle": idle(ours, theirs),
    }


def _ask(client, server, tokens, step_ms=None):
    messages = ask(f"{next(_serials)}: tell a long story about the colours of the sea.")
    body = {"model": server.model, "messages": messages, "max_tokens": tokens, "seed": step_ms}
    return stream(client, server.url, body)


async def streams(ours, theirs, number, rounds, step_ms=None):
    """A server that falls behind its engine merges tokens into one chunk, which is cheaper. So chunks are counted."""

    async def measure(server, tokens=TOKENS):
        with cpu_seconds(server.processes()) as used:
            began = time.perf_counter()
            answers = await asyncio.gather(*(_ask(client, server, tokens, step_ms) for _ in range(number)))
            seconds = time.perf_counter() - began
        assert all(answers), f"{answers.count(None)} of {number} streams failed"
        micros = Counter({kind: 1e6 * spent / number / tokens for kind, spent in used.items()})
        return {
            "tokens_per_s": number * tokens / seconds,
            "tokens_per_chunk": number * tokens / sum(map(len, answers)),
            "cpu_us": micros.total(),
            **{f"cpu_us {kind}": micros[kind] for kind in (*OURS, "ingress", "rest of Ray")},
        }

    async with session() as client:
        await measure(ours, 8), await measure(theirs, 8)
        runs = [(await measure(ours), await measure(theirs)) for _ in range(rounds)]
    return {
        name: {"ray-epd": spread(a[name] for a, _ in runs), "vllm": spread(b[name] for _, b in runs)}
        | ({"ratio": spread(a[name] / b[name] for a, b in runs)} if name in ("tokens_per_s", "cpu_us") else {})
        for name in runs[0][0]
    }


async def first_tokens(ours, theirs):
    async def first_token(server):
        await asyncio.sleep(0.05)
        return 1000 * (await _ask(client, server, 1))[0]

    async with session() as client:
        our, their = np.array([(await first_token(ours), await first_token(theirs)) for _ in range(10 * ROUNDS)]).T
    return {"ray-epd": spread(our), "vllm": spread(their), "added": spread(our - their)}


def idle(ours, theirs):
    """In per cent of a core."""
    time.sleep(3)
    with cpu_seconds(ours.processes()) as used, cpu_seconds(theirs.processes()) as plain:
        time.sleep(IDLE_S)
    totals = {"ours": sum(used[kind] for kind in OURS), "vllm": plain.total()}
    return {kind: round(100 * seconds / IDLE_S, 1) for kind, seconds in {**used, **totals}.items()}
