"""Media URLs that are slow or fail, through the proxy. They all lead to a site of the test's own, on loopback."""

import base64
import socket
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest

from tests.support.media import ask, image, item
from tests.support.servers import eventually

pytestmark = pytest.mark.ci

CHAT = "/v1/chat/completions"
IMAGE = base64.b64decode(image(0)["image_url"]["url"].partition(",")[2])
SIGNATURE = "signature-that-no-log-may-hold"


class Handler(BaseHTTPRequestHandler):
    """A path lists the answer to each attempt, as in /503/200. The last one repeats."""

    def do_GET(self):
        path = self.path.partition("?")[0]
        self.server.hits[path] += 1
        answer = path.split("/")[1:][: self.server.hits[path]][-1]
        if answer == "stall":
            self.server.stalled.add(self)
            with suppress(OSError):
                self.rfile.read()
            self.server.stalled.remove(self)
        elif answer != "hang-up":
            self.send_response(int(answer))
            self.end_headers()
            self.wfile.write(IMAGE)

    def log_message(self, *_):
        pass


class Site(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.hits, self.stalled = Counter(), set()

    def chat(self, *paths):
        urls = (f"http://127.0.0.1:{self.server_port}{path}?{SIGNATURE}" for path in paths)
        return {"messages": ask(*(item("image", url) for url in urls)), "max_tokens": 1}


@pytest.fixture
def site():
    with Site() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_a_url_is_tried_as_often_as_vllm_tries_it_and_never_logged(lone, site):
    cases = {
        "/503/200": (200, 2, ""),
        "/502/500/200": (200, 3, ""),
        "/hang-up/200": (200, 2, ""),
        "/503": (422, 3, "image 1 of the request: its URL answers with HTTP 503"),
        "/404/200": (422, 1, "its URL answers with HTTP 404"),
    }
    with ThreadPoolExecutor(len(cases) + 1) as threads:
        *replies, silent = threads.map(lambda path: lone.http.post(CHAT, json=site.chat(path)), [*cases, "/hang-up"])
    for reply, (path, (status, hits, words)) in zip(replies, cases.items(), strict=True):
        assert (reply.status_code, site.hits[path]) == (status, hits) and words in reply.text, path
    assert silent.status_code == 422 and "its URL cannot be fetched" in silent.text
    assert "attempt 1/3" in lone.log.read_text()
    assert SIGNATURE not in lone.log.read_text() + "".join(reply.text for reply in [*replies, silent])


def test_slow_urls_hold_up_nobody_else_and_end_with_their_client(lone, site):
    body = httpx.Request("POST", lone.url, json=site.chat(*["/stall"] * 100)).read()
    head = f"POST {CHAT} HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
    clients = [socket.create_connection(("127.0.0.1", httpx.URL(lone.url).port)) for _ in range(14)]
    for client in clients:
        client.sendall(head.encode() + body)
    eventually(lambda: len(site.stalled) == 8 * len(clients))  # more than the 100 connections that aiohttp allows
    assert lone.http.post(CHAT, json=site.chat(*["/200"] * 20)).status_code == 200
    assert site.hits["/200"] == 20
    for client in clients:
        client.close()
    eventually(lambda: not site.stalled)


def test_an_item_that_fails_ends_the_other_downloads(lone, site):
    reply = lone.http.post(CHAT, json=site.chat("/stall", "/404", *["/stall"] * 20))
    assert reply.status_code == 422 and "image 2 of the request" in reply.text
    assert site.hits["/stall"] <= 9
    eventually(lambda: not site.stalled)
