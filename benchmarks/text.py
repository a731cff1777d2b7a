"""Text only, one request at a time and by turns: ray-epd, and one vLLM server with the same cores."""

import asyncio

import numpy as np

from benchmarks.figures import spread
from benchmarks.load import session, stream
from benchmarks.stacks import both
from tests.support.media import ask

ROUNDS, TOKENS = 12, 16
PROMPTS = {"short": "tell a story.", "long": "tell a long story about the colours of the sea. " * 20}


def run():
    with both() as (ours, theirs):
        return compare(ours, theirs)


def compare(ours, theirs):
    return {name: asyncio.run(_compare(ours, theirs, prompt)) for name, prompt in PROMPTS.items()}


async def _compare(ours, theirs, prompt):
    async def times(server, n):
        body = {"model": server.model, "messages": ask(f"{n}: {prompt}"), "max_tokens": TOKENS}
        arrivals = await stream(client, server.url, body)
        return arrivals[0], np.median(np.diff(arrivals))

    async with session() as client:
        rounds = np.array([(await times(ours, n), await times(theirs, n)) for n in range(ROUNDS + 1)])[1:]
    return {
        name: {"ray-epd": spread(our), "vllm": spread(their), "ratio": spread(our / their)}
        for name, (our, their) in zip(("first_token_s", "gap_s"), rounds.T, strict=True)
    }
