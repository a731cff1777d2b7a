"""Sends streamed chats at random times to any OpenAI-compatible server, and reports goodput against offered load."""

import argparse
import asyncio
import json
import os
import random
import time
from dataclasses import dataclass, fields

import aiohttp
import numpy as np

from ray_epd.app.proxy.observe.percentiles import percentiles
from tests.support.media import ask, image

GOOD_SHARE = 0.9


@dataclass(frozen=True)
class Load:
    requests: int = 40
    tokens: int = 48
    image_every: int = 2  # 0: text only
    image_size: int = 512
    first_token_s: float = 15.0
    gap_s: float = 1.0


async def stream(session, url, body):
    """Seconds from sending to each chunk of the answer. None unless the whole answer came."""
    began, arrivals, tokens = time.perf_counter(), [], 0
    options = {"stream": True, "stream_options": {"include_usage": True}, "ignore_eos": True, "temperature": 0}
    try:
        async with session.post(f"{url}/v1/chat/completions", json=body | options) as response:
            async for line in response.content:
                chunk = json.loads(line[5:]) if line.startswith(b"data: {") else {}
                tokens = (chunk.get("usage") or {}).get("completion_tokens", tokens)
                if any(_has_token(choice) for choice in chunk.get("choices", ())):
                    arrivals.append(time.perf_counter() - began)
    except (aiohttp.ClientError, TimeoutError):
        return None
    return arrivals if tokens == body["max_tokens"] else None


def _has_token(choice):
    return bool(choice["delta"].get("content")) or not choice["delta"].get("role")


def session(key=None):
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    timeout = aiohttp.ClientTimeout(sock_read=600)
    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), headers=headers, timeout=timeout)


def measure(url, model, rate, load, seed=0, key=None):
    """The seed fixes the times of arrival. Prompts and images are new to the server each time."""
    rng, fresh, size = random.Random(seed), random.getrandbits(32), (load.image_size,) * 2
    times = np.cumsum([rng.expovariate(1) for _ in range(load.requests)])
    times *= load.requests / rate / times[-1]

    def body(n):
        media = [image([fresh, n], size)] if load.image_every and n % load.image_every == 0 else []
        question = f"{fresh + n}: tell a long story about the colours of the sea."
        return {"model": model, "messages": ask(*media, question), "max_tokens": load.tokens}

    async def send(client, at, body):
        await asyncio.sleep(at - times[0])
        return await stream(client, url, body)

    async def send_all(bodies):
        async with session(key) as client:
            return await asyncio.gather(*(send(client, *request) for request in zip(times, bodies, strict=True)))

    return {"rate": rate} | summary(asyncio.run(send_all([body(n) for n in range(load.requests)])), times, load)


def summary(answers, sent_at, load):
    whole = [(at, arrivals) for at, arrivals in zip(sent_at, answers, strict=True) if arrivals]
    figures = {"requests": len(answers), "failed": len(answers) - len(whole), "within_targets": 0}
    if not whole:
        return figures
    firsts, gaps = [arrivals[0] for _, arrivals in whole], [np.diff(arrivals) for _, arrivals in whole]
    good = [a <= load.first_token_s and g.max(initial=0) <= load.gap_s for a, g in zip(firsts, gaps, strict=True)]
    seconds = max(at + arrivals[-1] for at, arrivals in whole) - sent_at[0]
    return figures | {
        "within_targets": int(sum(good)),
        "first_token_s": percentiles(firsts).rounded(4, "p50", "p90"),
        "gap_s": percentiles(np.concatenate(gaps)).rounded(4, "p50", "p99"),
        "tokens_per_s": round(len(whole) * load.tokens / seconds, 1),
    }


def goodput(runs):
    """The highest rate at which, all its runs taken together, 90% of the requests were within targets."""

    def holds(rate):
        same = [run for run in runs if run["rate"] == rate]
        return sum(run["within_targets"] for run in same) >= GOOD_SHARE * sum(run["requests"] for run in same)

    return max(filter(holds, {run["rate"] for run in runs}), default=0)


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="The key, if one is needed, is OPENAI_API_KEY.")
    parser.add_argument("url", help="without /v1")
    parser.add_argument("model")
    parser.add_argument("--rates", type=float, nargs="+", required=True, help="requests a second")
    parser.add_argument("--repeats", type=int, default=1)
    for field in fields(Load):
        flag = f"--{field.name.replace('_', '-')}"
        parser.add_argument(flag, type=field.type, default=field.default, help="default: %(default)s")
    options = parser.parse_args()
    if min(*options.rates, options.repeats, options.requests, options.tokens) <= 0:
        parser.error("rates, repeats, requests and tokens must be above 0")
    load = Load(*(getattr(options, field.name) for field in fields(Load)))
    url, key = options.url.rstrip("/").removesuffix("/v1"), os.environ.get("OPENAI_API_KEY")
    runs = []
    for rate in options.rates:
        runs += (measure(url, options.model, rate, load, seed, key) for seed in range(options.repeats))
        if all(run["failed"] == run["requests"] for run in runs):
            parser.exit(1, f"No request was answered in full. Check {url}, the model's name and the key.\n")
    print(json.dumps({"runs": runs, "goodput": goodput(runs)}, indent=2))


if __name__ == "__main__":
    main()
