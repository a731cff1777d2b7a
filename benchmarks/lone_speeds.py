"""The step-time model of a server that has all cores, from requests that are sent with nothing beside them."""

import asyncio
import random

import numpy as np

from benchmarks.load import session, stream
from tests.support.media import ask, image

ROUNDS, STREAMS, TOKENS = 3, 8, 16
EMBEDDINGS = 64  # of an image, in SmolVLM with one tile


def measure(server):
    """Returns the `speeds` for `fidelity.py`, and the seconds that a request costs beside them."""

    def question(*media, words):
        return ask(*media, f"{random.getrandbits(32)}: " + "sea " * words)

    def length(messages):
        return server.http.post("/tokenize", json={"messages": messages}).raise_for_status().json()["count"]

    async def times(*conversations):
        """The first one's seconds to its first token, and its median gap."""
        async with session() as client:
            bodies = ({"model": server.model, "messages": messages, "max_tokens": TOKENS} for messages in conversations)
            first, *_ = await asyncio.gather(*(stream(client, server.url, body) for body in bodies))
        return first[0], np.median(np.diff(first))

    def median_of(make):
        return np.median([asyncio.run(times(*make())) for _ in range(ROUNDS)], axis=0)

    def photo():
        return image([random.getrandbits(32)], (512, 512))

    short, step = median_of(lambda: [question(words=8)])
    long, _ = median_of(lambda: [question(words=208)])
    _, crowded = median_of(lambda: [question(words=8) for _ in range(STREAMS)])
    with_image, _ = median_of(lambda: [question(photo(), words=8)])
    token, few = (long - short) / 200, length(question(words=8))
    per_stream = (crowded - step) / (STREAMS - 1)
    speeds = {
        "token": token,
        "step": step - per_stream,
        "stream": per_stream,
        "embedding": (with_image - short - token * (length(question(photo(), words=8)) - few)) / EMBEDDINGS,
    }
    rounded = {name: float(f"{seconds:.4g}") for name, seconds in speeds.items()}
    return {"speeds": rounded, "request": round(max(0, short - speeds["step"] - token * few), 4), "text_tokens": few}
