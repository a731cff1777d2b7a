"""Clients that leave, flood, or send what they should not."""

import asyncio
import io
import json
import random
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import numpy as np
import pytest
from PIL import Image

from tests.support.checkpoints import checkpoint
from tests.support.media import ask, data_url, image, video
from tests.support.parity import assert_split
from tests.support.sabotage import ENGINE, sabotage
from tests.support.servers import CPU_FLAGS

pytestmark = pytest.mark.ci
KEY, SECRET = "sk-not-for-logs", "xylophone-in-a-prompt"
CHAT = "/v1/chat/completions"
LIMITS = {"requests": 24, "items": 12, "frames": 16, "pixels": 150_000_000, "body_size": "128MiB"}


@pytest.fixture(scope="module")
def split(cluster):
    engine = CPU_FLAGS | ENGINE | {"max_model_len": 4096}
    with cluster.split(checkpoint("qwen_vl"), engine=engine, api={"api_key": KEY}, limits=LIMITS) as split:
        yield split


@pytest.fixture(autouse=True)
def others_are_unharmed_and_nothing_stays_held(split):
    yield
    split.wait_until_idle(timeout=5)
    assert_split(split.trace(split.http.post(CHAT, json={"messages": ask(SECRET), "max_tokens": 2}).json()["id"]))


def concurrently(split, clients):
    async def main():
        options = {"base_url": split.url, "headers": split.http.headers, "timeout": 300, "trust_env": False}
        async with httpx.AsyncClient(**options, limits=httpx.Limits(max_connections=None)) as http:
            return await asyncio.gather(*(client(http) for client in clients))

    return asyncio.run(main())


def test_200_clients_leave_at_random_moments(split, cluster):
    rng, left = random.Random(0), []

    async def client(http):
        for _ in range(20):
            messages = ask(str(rng.random()), image(rng.randrange(150), (256, 256)))
            body = {
                "messages": messages,
                "max_tokens": 3000,
                "ignore_eos": True,
                "stream": rng.random() < 0.5,
                "n": rng.choice([1, 2]),
            }
            try:
                async with asyncio.timeout(rng.random() ** 2 * 2):
                    await http.post(CHAT, json=body)
            except TimeoutError:
                left.append(True)

    with sabotage(cluster, "slow"):
        concurrently(split, [client] * 10)
        assert len(left) == 200
        split.wait_until_idle(timeout=5)


def test_overload_gets_429_before_any_stream_begins(split, cluster):
    def client(http):
        return http.post(CHAT, json={"messages": ask("Busy?"), "max_tokens": 100, "ignore_eos": True, "stream": True})

    with sabotage(cluster, "slow"):
        replies = concurrently(split, [client] * 80)
    refused = [reply for reply in replies if reply.status_code == 429]
    assert refused and all(reply.headers["Retry-After"] == "1" for reply in refused)
    served = [reply for reply in replies if reply not in refused]
    assert len(served) >= LIMITS["requests"] and all(reply.text.endswith("[DONE]\n\n") for reply in served)


def test_the_key_guards_every_route_but_health(split):
    routes = {*split.http.get("/openapi.json").json()["paths"], "/epd/status", "/epd/requests/x", "/metrics", "/docs"}
    assert "/invocations" in routes
    for headers in ({}, {"Authorization": "Bearer wrong"}):
        with httpx.Client(base_url=split.url, headers=headers, trust_env=False) as stranger:
            assert {
                route
                for route in routes
                for method in ("GET", "POST", "OPTIONS")
                if stranger.request(method, route).status_code != 401
            } == {"/health"}


def test_headers_in_latin_1_pass_through_serve(split):
    reply = split.http.post(CHAT, json={"messages": ask("Hi"), "max_tokens": 1}, headers={"X-Request-Id": b"caf\xe9"})
    assert reply.json()["id"] == "chatcmpl-caf\xe9" and (b"x-request-id", b"caf\xe9") in reply.headers.raw
    assert_split(split.trace(reply.json()["id"]))
    for name in ("Authorization", "Origin", "X-Session-Id", "X-Request-Timeout-Seconds", "traceparent"):
        status = split.http.get("/v1/models", headers={name: b"Bearer \xff"}).status_code
        assert status == (401 if name == "Authorization" else 200)


def encoded(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def item(kind, url):
    return {"type": f"{kind}_url", f"{kind}_url": {"url": url}}


NOISE = encoded(Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)))


@pytest.fixture(scope="module")
def site():
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.server.hits.append(self.path)
            self.send_response({"/image": 200, "/moved": 302}.get(self.path, 404))
            self.send_header("Location", "/image")
            self.end_headers()
            self.wfile.write(NOISE)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.hits, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_a_url_is_fetched_once(split, site):
    reply = split.http.post(CHAT, json={"messages": ask(item("image", f"{site.url}/moved")), "max_tokens": 1, "n": 2})
    assert reply.status_code == 200 and site.hits == ["/moved", "/image"]


@pytest.mark.parametrize(
    ("kind", "url", "status", "words"),
    [
        ("image", data_url("image/png", NOISE[:500]), 400, "image 2"),
        ("image", data_url("image/png", b""), 400, "image 2"),
        ("image", "data:image/png;base64,%%%", 400, "image 2"),
        ("image", "data:image/png,plain", 400, "image 2"),
        ("image", "file:///nowhere.png", 400, "image 2"),
        ("image", video(0)["video_url"]["url"], 400, "image 2"),
        ("video", data_url("video/mp4", b"not a video"), 400, "video 1"),
        ("image", "/gone", 422, "image 2 of the request: its URL answers with HTTP 404"),
        ("image", data_url("image/png", encoded(Image.new("1", (13_000, 13_000)))), 413, "limits.pixels"),
        ("video", video(0, frames=40)["video_url"]["url"], 413, "limits.frames"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_bad_media_is_named(split, site, kind, url, status, words):
    messages = ask(SECRET, image(0), item(kind, site.url + url if url.startswith("/") else url))
    reply = split.http.post(CHAT, json={"messages": messages, "stream": True})
    assert reply.status_code == status and words in reply.json()["error"]["message"]


@pytest.mark.parametrize(
    ("body", "limit"),
    [
        (lambda: json.dumps({"messages": ask(*map(image, range(13)))}), "items"),
        (lambda: '{"messages": ' + "[" * 100_000 + "]" * 100_000 + "}", "json_depth"),
        (lambda: b" " * (129 << 20), "body_size"),
    ],
)
def test_past_a_limit_the_limit_is_named(split, body, limit):
    reply = split.http.post(CHAT, content=body(), headers={"Content-Type": "application/json"})
    assert reply.status_code == 413 and f"limits.{limit}" in reply.text


def test_ten_phone_photos_pass(split):
    grain = Image.fromarray(np.random.default_rng(0).integers(0, 256, (1512, 2016, 3), np.uint8)).resize((4032, 3024))
    photos = [encoded(grain, "JPEG", quality=75 + n) for n in range(10)]
    assert min(map(len, photos)) > 3_000_000
    messages = ask(*(item("image", data_url("image/jpeg", photo)) for photo in photos))
    assert_split(
        split.trace(split.http.post(CHAT, json={"messages": messages, "max_tokens": 1}).json()["id"]), encoded=10
    )


def test_no_prompt_or_key_is_in_the_logs_or_the_status(split, cluster):
    split.http.post(CHAT, json={"messages": ask(SECRET), "temperature": -1})
    texts = {"status": split.http.get("/epd/status").text}
    for path in cluster.logs.rglob("*"):
        with suppress(OSError):
            texts[path.name] = path.read_text(errors="replace")
    assert [name for name, text in texts.items() if KEY in text or SECRET in text] == []
