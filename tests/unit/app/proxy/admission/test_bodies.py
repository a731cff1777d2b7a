"""What the guard makes of a request's body and headers, with an application behind it that repeats the body."""

import asyncio
import json
from types import SimpleNamespace

import pytest
from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import Response

from ray_epd.app.proxy.admission.guard import Guard
from ray_epd.app.proxy.http import latin_headers
from ray_epd.app.proxy.http.admin_routes import Routes
from ray_epd.app.proxy.http.auth import KeyGuard
from ray_epd.app.proxy.http.cors import Cors
from ray_epd.configs.schema import LimitsConfig

ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]


async def echo(scope, receive, send):
    await Response(await Request(scope, receive).body())(scope, receive, send)


async def call(app, *pieces, path="/", method="POST", **headers):
    """A number among the pieces is a pause, in seconds. Returns the status, the headers and the body."""
    pieces, sent = list(pieces), []

    async def receive():
        while pieces and not isinstance(pieces[0], bytes):
            await asyncio.sleep(pieces.pop(0))
        return {"type": "http.request", "body": pieces.pop(0) if pieces else b"", "more_body": bool(pieces)}

    async def send(message):
        sent.append(message)

    raw = Headers({"content-type": "application/json"} | {k.replace("_", "-"): v for k, v in headers.items()}).raw
    await app({"type": "http", "method": method, "path": path, "headers": raw}, receive, send)
    return sent[0]["status"], Headers(raw=sent[0]["headers"]), sent[1]["body"]


class VirtualLoop(asyncio.BaseEventLoop):
    """Time passes only when everything waits."""

    def __init__(self):
        super().__init__()
        self._now, self._selector = 0.0, SimpleNamespace(select=self._pass_time)

    def time(self):
        return self._now

    def _pass_time(self, seconds):
        self._now += seconds

    def _process_events(self, _):
        pass


def on_a_virtual_clock(work):
    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        return runner.run(work)


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize(
    ("value", "refused_for"),
    [
        ([[[1]]], None),
        ([[[[1]]]], "json_depth"),
        (["\u2200[[[[[", '\\"[[[[', "\\", "{{{{"], None),
        (["\u2200", "\\", [[{"a": "]]]"}]]], "json_depth"),
        ({"kv_transfer_params": {}}, "kv_transfer_params"),
        ({"kv_transfer_params": None, "prompt": "ec_transfer_params"}, None),
        ({"prompt": [0] * 900}, None),
        ({"prompt": [0] * 1100}, "json_values"),
        ({"messages": [{}] * 101}, "json_values"),
        ({"logit_bias": dict.fromkeys(range(101), 0)}, "json_values"),
        ({"stop_token_ids": [0] * 101}, "stop_token_ids"),
        ({"sampling_params": {"bad_words": ["a" * 101]}}, "bad_words"),
        ({"allowed_token_ids": [0] * 101}, "allowed_token_ids"),
        ({"prompt": ["a"] * 8, "logit_bias": dict.fromkeys(range(50), 0)}, None),
        ({"prompt": ["a"] * 8, "logit_bias": dict.fromkeys(range(60), 0)}, "size of the options"),
        ({"sampling_params": {"n": 8, "logit_bias": dict.fromkeys(range(60), 0)}}, "size of the options"),
        ({"n": 8, "vllm_xargs": {"a": "x" * 20_000}}, "size of the options"),
        ({"n": 8, "messages": [{"content": "x" * 20_000}]}, None),
        ({"n": 8, "tools": [{}] * 80}, None),
        ({"messages": [[]] * 8, "tools": [{}] * 80}, "size of the options"),
        ({"query": "a" * 3000, "items": ["a"] * 8}, "memory"),
        ({"prompt": ["a", "b"], "n": 4}, None),
        ({"prompt": [1] * 20, "messages": [{}] * 20, "n": 8}, None),
        ({"prompt": ["a", "b", "c"], "n": 3}, "sequences"),
        ({"prompt": [[1]] * 5, "prompt_embeds": ["a"] * 4, "n": -1}, "sequences"),
        ({"n": " 9.0"}, "sequences"),
        ({"n": 9.0, "use_beam_search": True}, "sequences"),
        ({"n": [9]}, None),
        ({"sampling_params": {"n": 9}}, "sequences"),
        ({"messages": [[]] * 9}, "sequences"),
        ({"items": ["a"] * 9}, "sequences"),
        ({"questions": dict.fromkeys(range(9))}, "sequences"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_json_is_judged_by_what_it_holds_in_any_encoding(value, refused_for, encoding):
    guard = Guard(echo, LimitsConfig(json_depth=3, json_values=100, sequences=8, memory="1MB"))
    body = json.dumps(value, ensure_ascii=False).encode(encoding)
    status, _, answer = asyncio.run(call(guard, body))
    if refused_for:
        assert status in (400, 413) and refused_for in answer.decode()
    else:
        assert (status, answer) == (200, body)


@pytest.mark.parametrize(("n", "status"), [(1, 200), (8, 200), (16, 413)])
def test_each_sequence_counts_a_copy_of_the_options(n, status):
    body = json.dumps({"n": n, "vllm_xargs": {"a": "x" * 70_000}}).encode()
    assert asyncio.run(call(Guard(echo, LimitsConfig(memory="1MB")), body))[0] == status


def test_json_that_claims_to_be_a_form_is_judged_too_and_a_form_is_passed_on_whole():
    guard, kind = Guard(echo, LimitsConfig()), "multipart/form-data; boundary=x"
    assert asyncio.run(call(guard, b"[" * 100_000, content_type=kind))[0] == 413
    form = b"--x\r\n" + b"[" * 5_000_000
    assert asyncio.run(call(guard, form, content_type=kind))[::2] == (200, form)


@pytest.mark.parametrize(
    ("pieces", "status"),
    [
        ([b"{", 19, b"}"], 200),
        ([b"-" * 50, *[10, b"-" * 50] * 100], 408),
        ([b"-" * 30_000, 21, b"-"], 408),
        ([*[0.25, b"-" * 1100] * 29, 19, b"-"], 200),
        ([*[19, b"-" * 80_000] * 100], 200),
    ],
    ids=["a pause", "a trickle", "a stall after a quick start", "a slow line", "half an hour"],
)
def test_a_body_may_take_as_long_as_it_keeps_coming(pieces, status):
    kind = "multipart/form-data"
    assert on_a_virtual_clock(call(Guard(echo, LimitsConfig()), *pieces, content_type=kind))[0] == status


def test_uploads_that_stall_keep_nobody_out_and_are_sent_away():
    guard = Guard(echo, LimitsConfig())
    scale = next(route for route in Routes(None, None, None, lambda: 20).table() if route.path == "/epd/scale").app

    async def main():
        stalled = asyncio.gather(*(call(app, b"{", 1e6, b"}") for app in [guard] * 2000 + [scale]))
        await asyncio.sleep(1)
        assert (await call(guard, b"{}"))[0] == 200
        assert {(status, headers["connection"]) for status, headers, _ in await stalled} == {(408, "close")}
        assert (guard._capacity.requests, guard._capacity.memory) == (0, 0)

    on_a_virtual_clock(main())


def test_uploads_that_end_together_do_not_exceed_the_limit_on_requests():
    async def slow(scope, receive, send):
        await asyncio.sleep(5)
        await echo(scope, receive, send)

    async def main():
        guard = Guard(slow, LimitsConfig(requests=2))
        return await asyncio.gather(*(call(guard, b"{", 1, b"}") for _ in range(4)))

    assert sorted(status for status, *_ in on_a_virtual_clock(main())) == [200, 200, 429, 429]


@pytest.mark.parametrize(
    ("api", "allowed"),
    [
        ({}, None),
        ({"allowed_origins": ["*"]}, "*"),
        ({"allowed_origins": '["https://a.test"]'}, "https://a.test"),
        ({"allowed_origins": ["https://b.test"]}, None),
        ({"allowed_origins": ["*"], "allow_credentials": "true"}, "https://a.test"),
    ],
)
def test_a_refusal_and_its_preflight_follow_vllms_cors_flags(api, allowed):
    app = Cors(KeyGuard(echo, ["key"]), api)
    status, headers, _ = asyncio.run(call(app, origin="https://a.test"))
    assert (status, headers.get("access-control-allow-origin")) == (401, allowed)
    asks = {"access_control_request_method": "POST", "access_control_request_headers": "authorization"}
    status, headers, _ = asyncio.run(call(app, method="OPTIONS", origin="https://a.test", **asks))
    assert (status, headers.get("access-control-allow-origin")) == (200 if allowed else 400, allowed)


@pytest.mark.parametrize(("key", "status"), [("cl\xe9", 200), ("cl\xe8", 401), ("cl\xc3\xa9", 200)])
def test_a_key_in_latin_1_or_utf_8_is_the_same_key_behind_serve(key, status):
    app = latin_headers.AsUtf8(latin_headers.Restored(KeyGuard(echo, ["cl\xe9"])))
    assert asyncio.run(call(app, authorization=f"Bearer {key}"))[0] == status
