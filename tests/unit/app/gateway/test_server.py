import asyncio
import hashlib
import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import pairwise

import aiohttp
import httpx
import pytest

from ray_epd.app.gateway.server import RELAYED_ROUTES
from ray_epd.app.proxy.http import auth
from tests.support.servers import eventually
from tests.support.stub_model import StubModel

CHAT = "/v1/chat/completions"
ORIGIN = {"Origin": "https://a.test"}


@pytest.fixture
def site(serve):
    return serve(StubModel("vlm", ["v", "v-lora"]), StubModel("ocr", ["o"]))


@pytest.fixture
def guarded(serve):
    return serve(StubModel("vlm", ["v"], "vk"), StubModel("ocr", ["o"], "ok", origins=ORIGIN.values()))


@pytest.fixture
def canary(serve):
    return serve(StubModel("old", ["v"]), StubModel("new", ["v"]))


def sides(site, count=20):
    return [site.chat(model="v", session_id=f"s{number}").json()["by"] for number in range(count)]


def test_a_request_goes_to_the_application_that_has_its_model(site):
    assert [site.chat(model=model).json()["by"] for model in ("v", "v-lora", "o")] == ["vlm", "vlm", "ocr"]


def test_a_lora_is_served_as_soon_as_it_is_loaded(site):
    site.stubs["ocr"].models.append("fresh")
    assert site.chat(model="fresh").json()["by"] == "ocr"


def test_a_request_with_no_model_goes_to_the_first_application(site):
    assert site.chat().json()["by"] == "vlm"
    for body in (b"", b"{not json", b"[" * 5000, b'{"model": 0}'):
        assert site.http.post(CHAT, content=body).json()["by"] == "vlm"
    seen = site.http.get("/v1/responses/resp_1?stream=a%20b%26").json()
    assert (seen["by"], seen["path"], seen["query"]) == ("vlm", "/v1/responses/resp_1", "stream=a%20b%26")


@pytest.mark.parametrize("size", [10, 5 << 20])
def test_a_form_is_routed_by_its_model_and_arrives_unchanged(site, size):
    decoy = b'Content-Disposition: form-data; name="model"\r\n\r\nv\r\n'
    parts = [("file", ("a.wav", decoy + bytes(size))), ("model", (None, "o"))]
    request = site.http.build_request("POST", "/v1/audio/transcriptions", files=parts)
    sent, seen = hashlib.sha256(request.read()).hexdigest(), site.http.send(request).json()
    assert (seen["by"], seen["body"]) == ("ocr", sent)


def test_the_list_of_models_has_each_that_the_key_opens_once(serve):
    site = serve(StubModel("a", ["v"], "k"), StubModel("b", ["v", "w"], "k"), StubModel("c", ["secret"], "other"))
    listed = site.http.get("/v1/models", headers={"Authorization": "Bearer k"}).json()
    assert listed == {"object": "list", "data": [{"id": "v", "root": "a"}, {"id": "w", "root": "b"}]}
    assert site.http.get("/v1/models").status_code == 401


def test_an_unknown_model_gets_the_404_of_an_application_that_takes_the_key(guarded):
    response = guarded.chat("ok", model="other")
    assert (response.status_code, response.json()) == (404, {"error": "ocr has no such model"})


def test_without_a_key_all_names_get_the_same_answer(guarded):
    guarded.stubs["ocr"].health = 503
    guarded.wait_for("ocr", "down")
    answers = [guarded.chat("wrong", model=model) for model in ("v", "o", "other")]
    assert {(answer.status_code, answer.text) for answer in answers} == {(401, '{"error":"Unauthorized"}')}


def test_a_model_whose_application_is_down_gets_a_503_and_the_others_go_on(guarded):
    guarded.stubs["ocr"].health = 503
    guarded.wait_for("ocr", "down")
    response = guarded.chat("ok", ORIGIN, model="o")
    assert (response.status_code, response.headers["access-control-allow-origin"]) == (503, "https://a.test")
    assert guarded.chat("vk", model="v").status_code == guarded.http.get("/health").status_code == 200
    guarded.stubs["vlm"].health = 503
    guarded.wait_for("vlm", "down")
    assert guarded.http.get("/health").status_code == 503
    guarded.stubs["ocr"].health = 200
    assert guarded.chat("ok", model="o").status_code == 200


def test_no_model_is_called_unknown_while_an_application_starts(serve):
    starting = StubModel("ocr", ["o"])
    starting.health = 503
    site = serve(StubModel("vlm", ["v"]), starting, applications=["vlm", "ocr", "never-deployed"])
    assert site.chat(model="o").status_code == site.chat(model="other").status_code == 503
    starting.health = 200
    assert (site.chat(model="o").status_code, site.chat(model="other").status_code) == (200, 404)


def test_a_deleted_applications_requests_do_not_run_in_a_circle(site):
    del site.stubs["ocr"]  # its prefix now leads to the gateway, before /-/routes says so
    assert site.chat(model="o").status_code == 503
    site.routed.remove("ocr")
    site.wait_for("ocr", "down")
    assert site.chat(model="o").status_code == 503


def test_the_last_table_serves_while_ray_is_away(site):
    site.ray_is_away = True
    assert site.chat(model="other").status_code == 404  # which has made the gateway look again
    assert site.chat(model="o").json()["by"] == "ocr"


def test_a_side_of_a_canary_gives_way_while_it_is_down(canary):
    before = sides(canary)
    assert set(before) == {"old", "new"}
    canary.stubs["new"].refuses_with = 503  # before its /health says so
    assert set(sides(canary)) == {"old"}
    canary.stubs["new"].refuses_with, canary.stubs["new"].health = None, 503
    canary.wait_for("new", "down")
    assert set(sides(canary)) == {"old"}
    canary.stubs["new"].health = 200
    canary.wait_for("new", "up")
    assert sides(canary) == before


def test_a_session_has_one_side_however_it_is_named(canary):
    by_header = [canary.chat(headers={"X-Session-ID": f"s{n}"}, model="v").json()["by"] for n in range(20)]
    by_key = [canary.chat(model="v", prompt_cache_key=f"s{n}").json()["by"] for n in range(20)]
    assert by_header == by_key == sides(canary)


def test_a_share_of_zero_gets_nothing_even_if_the_other_side_is_down(serve):
    site = serve(StubModel("old", ["v"]), StubModel("new", ["v"]), applications={"old": 0, "new": 1})
    assert set(sides(site)) == {"new"}
    site.stubs["new"].health = 503
    site.wait_for("new", "down")
    assert site.chat(model="v").status_code == 503


@pytest.mark.parametrize("status", [400, 429, 500, 503])
def test_an_applications_error_passes_unchanged(site, status):
    site.stubs["ocr"].refuses_with = status
    direct, relayed = site.http.post(f"/ocr{CHAT}", json={"model": "o"}), site.chat(model="o")
    assert (relayed.status_code, relayed.content) == (status, direct.content)
    assert sorted(h for h in relayed.headers.raw if h[0] != b"date") == sorted(
        h for h in direct.headers.raw if h[0] != b"date"
    )


@pytest.mark.parametrize("request_id", [b"plain", "é".encode(), "é".encode("latin-1")])
def test_a_request_id_passes_unchanged_in_both_directions(site, request_id):
    response = site.chat(headers={"X-Request-Id": request_id}, model="o")
    assert response.json()["headers"]["x-request-id"].encode("latin-1") == request_id
    assert [value for name, value in response.headers.raw if name == b"x-request-id"] == [request_id]


def test_a_preflight_passes_if_any_application_allows_it(guarded):
    def preflight(origin):
        return guarded.http.options(CHAT, headers={"Origin": origin, "Access-Control-Request-Method": "POST"})

    assert preflight("https://a.test").headers["access-control-allow-origin"] == "https://a.test"
    assert preflight("https://b.test").status_code == 400


def test_nothing_of_the_operators_is_relayed(site):
    assert not [path for path in RELAYED_ROUTES if path.startswith(auth._FOR_THE_OPERATOR)]
    for path in ("/metrics", "/epd/apply", "/v1/load_lora_adapter", "/v1/responses/%2e%2e/cancel"):
        response = site.http.post(path, json={"model": "v"})
        assert response.status_code == 404 and "own route prefix" in response.text
    assert "x-local-proof" not in site.chat(headers={"X-Local-Proof": "proof"}).json()["headers"]


def test_a_stream_that_breaks_off_does_not_look_complete(site):
    assert site.chat(model="o", tokens=3).text.endswith("[DONE]\n\n")
    with pytest.raises(httpx.RemoteProtocolError):
        site.chat(model="o", tokens=3, breaks=True)


@pytest.mark.parametrize("asked", [{"hangs": True}, {"tokens": 2, "gap_s": 600}])
def test_a_client_that_leaves_ends_the_applications_request(site, asked):
    body = json.dumps({"model": "o"} | asked)
    with socket.create_connection(("127.0.0.1", site.port)) as client:
        client.sendall(f"POST {CHAT} HTTP/1.1\r\nHost: a\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
        eventually(lambda: site.stubs["ocr"].open_requests == 1, period=0.01)
    eventually(lambda: site.stubs["ocr"].open_requests == 0, 3, period=0.01)


def test_streams_are_not_limited_by_a_pool_of_connections(site):
    async def open_streams():
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as client, asyncio.timeout(30):
            url, body = f"http://127.0.0.1:{site.port}{CHAT}", {"model": "o", "tokens": 1, "gap_s": 600}
            responses = await asyncio.gather(*(client.post(url, json=body) for _ in range(120)))
            return len(responses), site.stubs["ocr"].open_requests

    assert asyncio.run(open_streams()) == (120, 120)


def test_a_body_over_the_limit_gets_a_413_whether_or_not_it_declares_its_length(serve):
    site = serve(StubModel("vlm", ["v"]), body_size=1000)
    for content in (bytes(1001), iter([bytes(600), bytes(600)])):
        response = site.http.post(CHAT, content=content)
        assert response.status_code == 413 and "`body_size`" in response.text


def test_bodies_beyond_the_gateways_memory_get_a_429_until_others_end(serve):
    site, padding = serve(StubModel("vlm", ["v"]), memory=1000), "x" * 600
    with ExitStack() as streams:
        streams.enter_context(site.http.stream("POST", CHAT, json={"tokens": 1, "gap_s": 600, "padding": padding}))
        assert site.chat(padding=padding).status_code == 429
    eventually(lambda: site.chat(padding=padding).status_code == 200)


def test_a_body_that_is_slow_to_parse_does_not_stall_a_stream(site):
    body = b'{"prompt": [' + b"1.5e-300," * 4_000_000 + b'1], "model": "o"}'
    arrivals = []
    with (
        ThreadPoolExecutor(1) as thread,
        site.http.stream("POST", CHAT, json={"tokens": 10_000, "gap_s": 0.01}) as stream,
    ):
        large = thread.submit(site.http.post, CHAT, content=body)
        for _ in stream.iter_raw():
            arrivals.append(time.monotonic())
            if large.done():
                break
    assert large.result().json()["by"] == "ocr"
    assert max(b - a for a, b in pairwise(arrivals)) < (arrivals[-1] - arrivals[0]) / 3
