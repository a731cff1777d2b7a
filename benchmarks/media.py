"""What repeated screenshots cost in CPU time, and a long video in memory, against vLLM's own server."""

import asyncio
import io
import threading
import time
from contextlib import contextmanager
from itertools import count

import aiohttp
import numpy as np
import psutil
from PIL import Image, ImageDraw

from benchmarks import images
from benchmarks.figures import spread
from benchmarks.free_stacks import side_by_side
from benchmarks.load import stream
from benchmarks.processes import cpu_seconds
from tests.support.media import as_image, ask, film, item

TURNS, SCREENSHOTS, ROUNDS = 10, 10, 3
FRAMES, VIDEO_S, VIDEO_FPS = (100, 1000), 3600, 2
FLAGS = images.FLAGS | {
    "limit_mm_per_prompt": {"image": SCREENSHOTS, "video": 1},
    "mm_processor_kwargs": {
        "images_kwargs": images.FLAGS["mm_processor_kwargs"],
        "videos_kwargs": {"size": {"shortest_edge": 4096, "longest_edge": 25_165_824}},  # as Qwen3-VL's checkpoints
    },
}
_serials = count()


def run():
    with side_by_side("qwen_vl", FLAGS, api={"trust_request_mm_kwargs": True}, routing={}) as (ours, theirs):
        return asyncio.run(compare(ours, theirs))


async def compare(ours, theirs):
    # A server may close an idle connection just as it is used again.
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(force_close=True), raise_for_status=True) as client:
        for server in (ours, theirs):
            await _turns(client, server, 2)
        runs = [[await _turns(client, server, TURNS) for server in (ours, theirs)] for _ in range(ROUNDS)]
        video = film(VIDEO_S * VIDEO_FPS, (640, 360), fps=VIDEO_FPS, gop=60)
        peaks = {name: await _peaks(client, server, video) for name, server in (("ray-epd", ours), ("vllm", theirs))}
    return {
        "screenshots": {
            "ray-epd": spread(a for a, _ in runs),
            "vllm": spread(b for _, b in runs),
            "ratio": spread(a / b for a, b in runs),
            "file_kb": round(len(_screenshot()) / 1000),
        },
        "video": {"file_mb": round(len(video) / 1e6, 1), "peak_mb": peaks},
    }


async def _turns(client, server, turns):
    """Returns the CPU seconds of a chat that sends its screenshots again at each turn."""
    messages = ask(*(as_image(_screenshot()) for _ in range(SCREENSHOTS)), "What next?")
    with cpu_seconds(server.processes()) as used:
        for turn in range(turns):
            body = {"model": server.model, "messages": messages, "max_tokens": 1}
            assert await stream(client, server.url, body), (type(server).__name__, turn)
            messages += [{"role": "assistant", "content": f"Click button {turn}."}, *ask("Done. What next?")]
    return used.total()


async def _peaks(client, server, video):
    """Returns how far the machine's memory in use rose with each number of frames, from before the first."""
    peaks, before = {}, psutil.virtual_memory().available
    async with images.served([video]) as (url,):
        for frames in FRAMES:
            options = {"media_io_kwargs": {"video": {"video_backend": "opencv", "num_frames": frames}}}
            body = {"model": server.model, "messages": ask(item("video", url), "What happens?"), "max_tokens": 1}
            with _available_memory() as samples:
                assert await stream(client, server.url, body | options)
            peaks[frames] = round((before - min(samples)) / 1e6)
    return peaks


@contextmanager
def _available_memory():
    samples, stop = [], threading.Event()

    def sample():
        while not stop.is_set():
            samples.append(psutil.virtual_memory().available)
            time.sleep(0.01)

    (sampling := threading.Thread(target=sample)).start()
    try:
        yield samples
    finally:
        stop.set()
        sampling.join()


def _screenshot():
    """A 1080p PNG of windows with text."""
    rng, screen = np.random.default_rng(next(_serials)), Image.new("RGB", (1920, 1080), "white")
    draw = ImageDraw.Draw(screen)
    for _ in range(12):
        x, y = rng.integers(0, (1500, 800)).tolist()
        draw.rectangle((x, y, x + 600, y + 400), tuple(rng.integers(180, 256, 3).tolist()), "black")
        lines = ("".join(map(chr, rng.integers(97, 123, 70))) for _ in range(20))
        draw.multiline_text((x + 10, y + 10), "\n".join(lines), "black", font_size=14)
    screen.save(encoded := io.BytesIO(), "PNG")
    return encoded.getvalue()
