"""What the gateway adds to a token and to a request: one stub application, asked directly and through the gateway."""

import asyncio
import json
import os
import time
from statistics import median

import httpx

from benchmarks import results
from benchmarks.figures import spread
from benchmarks.load import session
from benchmarks.processes import cpu_seconds
from ray_epd.app.client import deploy
from ray_epd.app.client.local_cluster import HOST
from ray_epd.configs.platform.gateway import GATEWAY_IMPORT_PATH
from tests.support.servers import Cluster, Server, eventually

STREAMS, TOKENS, GAP_S, ROUNDS = 8, 150, 0.025, 3  # few enough that two cores keep up, so tokens travel one by one


def run():
    with Cluster("--num-cpus=2", environment={"RAY_enable_worker_prestart": "0"}) as cluster:
        stub = {"import_path": "tests.support.stub_model:build", "args": {"name": "stub", "models": ["stub"]}}
        gateway = {"import_path": GATEWAY_IMPORT_PATH, "args": {"applications": ["stub"]}}
        applications = [{"name": "stub", "route_prefix": "/stub", **stub}, {"name": "gateway", **gateway}]
        cluster.deploy(deploy.serve_config({}, cluster.port) | {"applications": applications})
        url = f"http://{HOST}:{cluster.port}"
        eventually(Server(url, "stub").healthy, 180, 0.5)
        return measure(cluster, url) | {"load_average": round(os.getloadavg()[0], 1)}


def measure(cluster, url):
    urls = {"direct": f"{url}/stub", "relayed": url}
    for address in urls.values():  # the first request to a replica is slow
        httpx.post(f"{address}/v1/chat/completions", json={"tokens": 1}, trust_env=False).raise_for_status()
    rounds = [{way: asyncio.run(_round(cluster, address)) for way, address in urls.items()} for _ in range(ROUNDS)]
    return {
        name: {way: spread(found[way][name] for found in rounds) for way in urls}
        | {"added": spread(found["relayed"][name] - found["direct"][name] for found in rounds)}
        for name in rounds[0]["direct"]
    }


async def _round(cluster, url):
    async def stream(tokens):
        """Returns how long each token took from the application to us. Both read the same clock."""
        body = {"model": "stub", "tokens": tokens, "gap_s": GAP_S if tokens > 1 else 0}
        async with client.post(f"{url}/v1/chat/completions", json=body) as response:
            delays = [time.monotonic() - float(line[6:]) async for line in response.content if line[6:7].isdigit()]
        assert len(delays) == tokens
        return delays

    async def request():
        began = time.monotonic()
        await stream(1)
        return time.monotonic() - began

    titles = cluster.titles()
    gateways = [process for process, title in titles.items() if title.startswith("ray::ServeReplica:gateway:")]
    assert gateways
    async with session() as client:
        with cpu_seconds(list(titles)) as everything, cpu_seconds(gateways) as gateway:
            streams = await asyncio.gather(*(stream(TOKENS) for _ in range(STREAMS)))
        requests = [await request() for _ in range(20)]
    per_token = 1e6 / STREAMS / TOKENS
    return {
        "gateway_cpu_us": gateway.total() * per_token,
        "ingress_cpu_us": everything["ingress"] * per_token,
        "token_delay_ms": 1000 * median(delay for delays in streams for delay in delays),
        "request_ms": 1000 * median(requests),
    }


if __name__ == "__main__":
    figures = run()
    print(f"{results.save('gateway', figures)}: {json.dumps(figures)}")
