"""Who counts as the operator, and what all others are refused."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import pytest
from starlette.responses import Response
from starlette.routing import Route, Router
from starlette.testclient import TestClient

from ray_epd.app import RequestError, connect
from ray_epd.app.client.client import ask
from ray_epd.app.client.local_cluster import HOST
from ray_epd.app.client.remote import connect_with_any_key
from ray_epd.app.proxy.http.auth import KeyGuard
from tests.support.scripted_service import scripted_service

OPERATORS_ROUTES = [
    ("POST", "/epd/scale"),
    ("POST", "/epd/verify"),
    ("GET", "/epd/logs/decode-0"),
    ("HEAD", "/epd/logs/decode-0"),
    ("GET", "/epd/traffic"),
    ("POST", "/v1/load_lora_adapter"),
    ("POST", "/v1/unload_lora_adapter"),
    ("POST", "/adapters"),
    ("DELETE", "/adapters/tuned"),
    ("POST", "/inference/v1/abort_requests"),
    ("POST", "/v1/fault_tolerance/apply"),
    ("POST", "/start_profile"),
]


@pytest.fixture(autouse=True)
def no_keys_in_the_environment(monkeypatch):
    for name in ("VLLM_API_KEY", "EPD_READ_KEY", "EPD_ADMIN_KEY"):
        monkeypatch.delenv(name, raising=False)


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


@pytest.mark.parametrize(
    ("keys", "admin_key", "headers", "expected"),
    [
        ([], None, {}, 200),
        (["one"], None, bearer("one"), 200),
        (["one", "one"], None, bearer("one"), 200),
        (["one", "two"], None, bearer("one"), 403),
        (["one", "two"], None, bearer("two") | {"X-Admin-Key": "one"}, 403),
        (["one", "two"], "", bearer("two") | {"X-Admin-Key": ""}, 403),
        (["one", "two"], None, bearer("two") | {"X-Forwarded-For": HOST, "X-Local-Proof": "yes"}, 403),
        (["one"], "admin", bearer("one"), 403),
        (["one"], "admin", bearer("one") | {"X-Admin-Key": "wrong"}, 403),
        (["one"], "admin", bearer("read"), 403),
        (["one"], "admin", {"X-Admin-Key": "wrong"}, 401),
        (["one"], "admin", bearer("one") | {"X-Admin-Key": "admin"}, 200),
        (["one"], "admin", {"X-Admin-Key": "admin"}, 200),
        (["one"], "admin", bearer("admin"), 200),
        ([], "admin", {}, 403),
        ([], "admin", bearer("admin"), 200),
    ],
)
def test_with_several_keys_or_an_admin_key_only_the_operator_may_operate(keys, admin_key, headers, expected):
    client = TestClient(KeyGuard(Response(), keys, "read", admin_key), headers=headers)
    assert {client.request(*route).status_code for route in OPERATORS_ROUTES} == {expected}


def test_every_key_keeps_the_routes_that_tell_nothing_of_other_keys():
    client = TestClient(KeyGuard(Response(), ["one", "two"], None, "admin"), headers=bearer("two"))
    paths = ["/v1/chat/completions", "/v1/models", "/metrics", "/epd", "/epd/status", "/epd/profile", "/epd/requests"]
    assert {client.get(path).status_code for path in paths} == {200}


@pytest.mark.ci
@pytest.mark.parametrize("prefix", ["", "/llm", "/e", "/epd", "/v", "/v1"])
@pytest.mark.parametrize("route", ["/epd/scale", "/epd/logs/decode-0", "/v1/load_lora_adapter"])
def test_no_spelling_of_a_path_reaches_the_operators_route(prefix, route):
    router = Router([Route(route.replace("decode-0", "{worker}"), Response(status_code=204))])
    guard = KeyGuard(router, ["one", "two"], None, "admin")
    escaped = "/" + "".join(f"%{ord(letter):02X}" for letter in route[1:])
    spellings = [route, f"{route}/", f"{route}%0A", f"{route}%0Ax", f"{route}?/health", f"/{route}", escaped]
    urls = [f"http://{HOST}{start}{spelling}" for start in (prefix, "") for spelling in spellings]
    operator, client = (TestClient(guard, root_path=prefix, headers=bearer(key)) for key in ("admin", "two"))
    reach = [url for url in urls if operator.get(url).status_code == 204]
    assert reach and {client.get(url).status_code for url in reach} == {403}


def ids_listed(url, key, query=""):
    answer = httpx.get(f"{url}/epd/requests{query}", headers=bearer(key), trust_env=False).raise_for_status()
    return [trace["id"] for trace in answer.json()["requests"]]


def test_a_key_reads_its_own_traces_and_cannot_tell_whether_another_has_used_an_id():
    with scripted_service(keys=["one", "two"], admin_key="admin") as service, httpx.Client(trust_env=False) as http:
        for key in ("one", "two"):
            headers = bearer(key) | {"X-Request-Id": f"id-{key}"}
            assert http.post(f"{service.url}/v1/completions", json={}, headers=headers).status_code == 404
        for query in ("", "?q=id", "?outcome=refused"):
            listed = [ids_listed(service.url, key, query) for key in ("one", "two", "admin")]
            assert listed == [["id-one"], ["id-two"], ["id-two", "id-one"]]

        def answers(key):
            ids = ("id-one", "id-two", "unknown")
            return [http.get(f"{service.url}/epd/requests/{i}", headers=bearer(key)) for i in ids]

        others, own, unknown = answers("two")
        assert (others.status_code, own.status_code, others.text) == (403, 200, unknown.text)
        assert [answer.status_code for answer in answers("admin")] == [200, 200, 404]


def test_without_api_keys_an_admin_key_guards_the_list_and_a_client_still_finds_its_trace_by_id():
    with scripted_service(admin_key="admin") as service:
        service.serve("chatcmpl-a")
        assert httpx.get(f"{service.url}/epd/requests", trust_env=False).status_code == 403
        assert connect(service.url).trace("chatcmpl-a")["outcome"] == "answered"


@pytest.mark.parametrize("host", [HOST, "localhost"])
def test_the_driver_and_the_commands_are_the_operator_on_the_proxys_machine(host):
    with scripted_service("/llm", keys=["one", "two"]) as service:
        service.serve("chatcmpl-a", key="one")
        url = service.url.replace(HOST, host)
        assert connect(url, api_key="two").trace("chatcmpl-a")["outcome"] == "answered"
        assert not ask(connect_with_any_key(url, ["two"]), "/epd/requests", "requests")["own_only"]


def test_with_an_admin_key_the_driver_and_the_commands_need_it_and_no_other(monkeypatch):
    with scripted_service(keys=["one"], admin_key="ключ") as service:
        service.serve("chatcmpl-a", key="one")
        with pytest.raises(RequestError, match="set EPD_ADMIN_KEY") as refusal:
            connect(service.url, api_key="one").scale(decode=2)
        assert refusal.value.status == 403
        assert connect(service.url, admin_key="ключ").trace("chatcmpl-a")
        monkeypatch.setenv("EPD_ADMIN_KEY", "ключ")
        assert connect(service.url).trace("chatcmpl-a")
        assert not ask(connect_with_any_key(service.url), "/epd/requests", "requests")["own_only"]


@contextmanager
def other_server(answer):
    """Yields the URL of a server that replies with the status and headers that `answer` gives for a request."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, headers = answer(self)
            self.send_response(status)
            for header in headers.items():
                self.send_header(*header)
            self.end_headers()

        do_POST = do_GET

    with HTTPServer((HOST, 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://{HOST}:{server.server_port}"
        finally:
            server.shutdown()


def test_another_server_cannot_use_the_proof_that_it_is_sent():
    def pass_on(request):
        headers = bearer("two") | {"X-Local-Proof": request.headers["X-Local-Proof"]}
        return httpx.get(f"{service.url}/epd/traffic", headers=headers, trust_env=False).status_code, {}

    with scripted_service(keys=["one", "two"]) as service, other_server(pass_on) as url:
        with pytest.raises(RequestError) as refusal:
            connect(url).scale(decode=2)
        assert refusal.value.status == 403


def test_credentials_go_neither_where_a_server_redirects_nor_with_a_chat():
    seen = []

    def note(request):
        seen.append({"X-Admin-Key", "X-Local-Proof"} & set(request.headers))
        return 404, {}

    with other_server(note) as last, other_server(lambda _: (307, {"Location": f"{last}/epd/status"})) as first:
        calls = [connect(first, admin_key="a").status, lambda: connect(last, admin_key="a").chat("Hello")]
        for call in (*calls, connect(last, admin_key="a").status):
            with pytest.raises(RequestError):
                call()
    assert seen == [set(), set(), {"X-Admin-Key", "X-Local-Proof"}]
