"""What the proxy costs, with a model that costs nothing: against vLLM's own front end on the same double."""

import asyncio
import time
from itertools import count

import numpy as np

from benchmarks.figures import spread
from benchmarks.load import session, stream
from tests.support.checkpoints import checkpoint
from tests.support.media import ask
from tests.support.servers import CPU_FLAGS, ROOT, Cluster, plain

STREAMS, TOKENS, ROUNDS = 64, 400, 5
FLAGS = CPU_FLAGS | {"worker_extension_cls": "benchmarks.free_model.Extension"}
_serials = count()


def run():
    model, environment = checkpoint("llama"), {"PYTHONPATH": str(ROOT)}
    with (
        plain(model, FLAGS | {"distributed_executor_backend": "uni"}, environment=environment) as theirs,
        Cluster() as cluster,
        cluster.split(model, engine=FLAGS) as ours,
    ):
        return asyncio.run(compare(ours, theirs.wait()))


async def compare(ours, theirs):
    def ask_for(server, tokens):
        messages = ask(f"{next(_serials)}: tell a long story about the colours of the sea.")
        return stream(client, server.url, {"model": server.model, "messages": messages, "max_tokens": tokens})

    async def speed(server):
        began = time.perf_counter()
        assert all(await asyncio.gather(*(ask_for(server, TOKENS) for _ in range(STREAMS))))
        return STREAMS * TOKENS / (time.perf_counter() - began)

    async def first_token(server):
        await asyncio.sleep(0.05)
        return 1000 * (await ask_for(server, 1))[0]

    async with session() as client:
        speeds = np.array([(await speed(ours), await speed(theirs)) for _ in range(ROUNDS + 1)])[1:].T
        firsts = np.array([(await first_token(ours), await first_token(theirs)) for _ in range(10 * ROUNDS)]).T
    return {
        "tokens_per_s": {"ray-epd": spread(speeds[0]), "vllm": spread(speeds[1]), "ratio": spread(np.divide(*speeds))},
        "first_token_ms": {
            "ray-epd": spread(firsts[0]),
            "vllm": spread(firsts[1]),
            "added": spread(np.subtract(*firsts)),
        },
    }
