"""What a job sends beside a body, and what it keeps of a reply."""

import pytest
from aiohttp import web

from ray_epd.app.client import flow
from tests.unit.app.client.batch.desk import line

OPENAI = {"error": {"message": "too long", "type": "BadRequestError", "param": "messages", "code": 400}}
ANTHROPIC = {"type": "error", "error": {"type": "BadRequestError", "message": "too long"}}


@pytest.mark.parametrize(("body", "header"), [({}, "10"), ({"priority": None}, "10"), ({"priority": 0}, "0")])
def test_the_priority_is_also_a_header_since_anthropic_s_route_has_no_such_field(desk, body, header):
    desk.write(line("a", url="/v1/messages", body=body))
    desk.run()
    assert desk.server.headers[0]["X-Vllm-Priority"] == header


def test_a_priority_that_is_no_whole_number_fails_alone(desk):
    desk.write(line("a"), line("b", url="/v1/messages", body={"priority": "low\r\nX: y"}))
    assert desk.run() == 1 and desk.errors() == {"b": "line 2: `priority` must be a whole number"}


@pytest.mark.parametrize(("status", "body"), [(400, OPENAI), (400, ANTHROPIC), (404, {"detail": "no"}), (500, OPENAI)])
def test_a_failure_keeps_the_server_s_body_and_request_id(desk, status, body):
    async def react(_):
        return web.json_response(body, status=status, headers={"X-Request-Id": "r-1"})

    desk.server.react = react
    desk.write(line("a"))
    desk.run()
    result = desk.results()["a"]
    assert result["response"] == {"status_code": status, "request_id": "r-1", "body": body}
    assert result["error"]["code"] == "request_failed" and not desk.is_whole


def test_a_request_that_is_given_up_after_many_tries_keeps_its_last_reply(desk, monkeypatch):
    async def react(_):
        return web.json_response(OPENAI, status=503, headers={"X-Request-Id": "r-1"})

    monkeypatch.setattr(flow, "_MAX_FAILURES", 0)
    desk.server.react = react
    desk.write(line("a"))
    desk.run()
    assert desk.results()["a"]["response"] == {"status_code": 503, "request_id": "r-1", "body": OPENAI}


@pytest.mark.parametrize("status", [200, 413])
def test_a_reply_that_is_not_json_is_a_failure_that_keeps_its_text(desk, status):
    async def react(_):
        return web.Response(text=page, status=status)

    page, desk.server.react = "<html>" + "x" * 300, react
    desk.write(line("a"))
    desk.run()
    response = desk.results()["a"]["response"]
    assert (response["status_code"], response["body"]) == (status, {"error": {"message": page}}) and desk.errors()
