"""Memory while ten times the pool in new images, then ten times the admission limit in clients, pass through."""

import asyncio
from collections import Counter
from itertools import count
from typing import Any

import httpx

from tests.support.checkpoints import checkpoint
from tests.support.media import ask, image
from tests.support.servers import CPU_FLAGS, Cluster, Split

POOL, LIMIT, ROUNDS = 16 << 20, 16, 5
EMBEDDING_BYTES = 196 * 256 * 4  # of an image of 448 by 448
_images = count()


def run() -> dict[str, Any]:
    engine = CPU_FLAGS | {"mm_processor_cache_gb": 0.05}  # vLLM's own cache of pixels would take up to 4 GiB first
    args = {"engine": engine, "transfer": {"pool_size": POOL}, "limits": {"requests": LIMIT}}
    with Cluster() as cluster, cluster.split(checkpoint("qwen_vl"), **args) as split:
        each = -(-10 * POOL // EMBEDDING_BYTES // ROUNDS // 8)
        return {
            "images": _soak(cluster, split, clients=8, requests=each, images=True),
            "overload": _soak(cluster, split, clients=10 * LIMIT, requests=4, images=False),
        }


def _soak(cluster: Cluster, split: Split, clients: int, requests: int, images: bool) -> dict[str, Any]:
    statuses: Counter[int] = Counter()

    async def client(http: httpx.AsyncClient) -> None:
        for _ in range(requests):
            messages = ask("Well?", *([image(next(_images), (448, 448))] if images else []))
            reply = await http.post(
                "/v1/chat/completions", json={"messages": messages, "max_tokens": 2 if images else 32}
            )
            statuses[reply.status_code] += 1

    async def one_round() -> None:
        limits = httpx.Limits(max_connections=None)
        async with httpx.AsyncClient(base_url=split.url, timeout=300, limits=limits, trust_env=False) as http:
            await asyncio.gather(*(client(http) for _ in range(clients)))

    memory = []
    for _ in range(ROUNDS):
        asyncio.run(one_round())
        split.wait_until_idle()
        memory.append(round(sum(process.memory_full_info().pss for process in cluster.processes()) / 1e6))
    return {"statuses": dict(statuses), "pss_mb_after_each_round": memory}
