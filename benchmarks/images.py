"""What the path of an image costs, against vLLM's own server: download, decode, resize, hash and send.

The processor has the settings of Qwen3-VL's published checkpoints, which shrink neither size of image.
"""

import asyncio
import io
import time
from contextlib import asynccontextmanager
from itertools import count

import numpy as np
from aiohttp import web
from PIL import Image

from benchmarks.figures import spread
from benchmarks.free_stacks import side_by_side
from benchmarks.load import session, stream
from benchmarks.processes import cpu_seconds
from benchmarks.relay import STEP_MS
from ray_epd.app.client.local_cluster import HOST, free_port
from tests.support.media import ask

SIZES = {"1080p": ((1920, 1080), 24), "12 megapixels": ((4000, 3000), 6)}  # each with the images of a round
AT_ONCE, ROUNDS, PROBE_TOKENS = 4, 3, 200
FLAGS = {
    "dtype": "bfloat16",
    "max_model_len": 32768,
    "max_num_batched_tokens": 16384,
    "kv_cache_memory_bytes": 512 << 20,
    "mm_processor_kwargs": {"size": {"shortest_edge": 65536, "longest_edge": 16777216}},
    "limit_mm_per_prompt": {"image": 1, "video": 0},
    "mm_processor_cache_gb": 1,
    "hf_overrides": {"text_config": {"max_position_embeddings": 32768}},
}
_serials = count()


def run():
    with side_by_side("qwen_vl", FLAGS, routing={}) as (ours, theirs):
        return compare(ours, theirs)


def compare(ours, theirs, sizes=SIZES, rounds=ROUNDS):
    return {name: asyncio.run(_compare(ours, theirs, *sizes[name], rounds)) for name in sizes}


async def _compare(ours, theirs, size, number, rounds):
    async with session() as client:

        async def measure(server, number, beside=False):
            async with served([_photo(size) for _ in range(number)]) as urls:
                return await (_gaps if beside else _speed)(client, server, urls)

        await measure(ours, 2), await measure(theirs, 2)
        runs = [(await measure(ours, number), await measure(theirs, number)) for _ in range(rounds)]
        gaps = {name: await measure(s, 3 * number, beside=True) for name, s in (("ray-epd", ours), ("vllm", theirs))}
    return {
        name: {
            "ray-epd": spread(a[name] for a, _ in runs),
            "vllm": spread(b[name] for _, b in runs),
            "ratio": spread(a[name] / b[name] for a, b in runs),
        }
        for name in runs[0][0]
    } | {"gap_ms": gaps}


async def _flood(client, server, urls, step_ms=None):
    async def send(left):
        for url in left:
            messages = ask({"type": "image_url", "image_url": {"url": url}}, "What is it?")
            body = {"model": server.model, "messages": messages, "max_tokens": 1, "seed": step_ms}
            assert await stream(client, server.url, body)

    left = iter(urls)
    await asyncio.gather(*(send(left) for _ in range(AT_ONCE)))


async def _speed(client, server, urls):
    with cpu_seconds(server.processes()) as used:
        began = time.perf_counter()
        await _flood(client, server, urls)
        seconds = time.perf_counter() - began
    cpu_ms = {"cpu_ms": 1000 * used.total() / len(urls), "proxy_cpu_ms": 1000 * used["proxy"] / len(urls)}
    return {"images_per_s": len(urls) / seconds} | cpu_ms


async def _gaps(client, server, urls):
    """Of one text stream after the other, for as long as the images come. Steps take as long as on a GPU."""
    flood, gaps = asyncio.create_task(_flood(client, server, urls, STEP_MS)), []
    while not flood.done():
        body = {"model": server.model, "messages": ask(f"{next(_serials)}: go on."), "max_tokens": PROBE_TOKENS}
        gaps.extend(np.diff(await stream(client, server.url, body | {"seed": STEP_MS})))
    await flood
    return {name: round(1000 * np.percentile(gaps, p), 1) for name, p in (("p99", 99), ("max", 100))}


def _photo(size):
    """Smooth colours with fine grain, which take about as many bytes as a photograph does."""
    rng = np.random.default_rng(next(_serials))
    colours = Image.fromarray(rng.integers(0, 224, (9, 16, 3), np.uint8)).resize(size, Image.Resampling.BILINEAR)
    grainy, encoded = np.asarray(colours) + rng.integers(0, 16, (*size[::-1], 1), np.uint8), io.BytesIO()
    Image.fromarray(grainy).save(encoded, "JPEG", quality=90)
    return encoded.getvalue()


@asynccontextmanager
async def served(files):
    async def answer(request):
        return web.Response(body=files[int(request.match_info["number"])], content_type="image/jpeg")

    app, port = web.Application(), free_port()
    app.router.add_get("/{number}", answer)
    await (runner := web.AppRunner(app, access_log=None)).setup()
    await web.TCPSite(runner, HOST, port).start()
    try:
        yield [f"http://{HOST}:{port}/{number}" for number in range(len(files))]
    finally:
        await runner.cleanup()
