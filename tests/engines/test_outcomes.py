"""Each way in which vLLM's API layer ends a request gives its trace the right outcome."""

from contextlib import suppress
from uuid import uuid4

import httpx
import pytest

from tests.support.servers import eventually

pytestmark = pytest.mark.ci
PATH = "/v1/completions"
LONG = {"prompt": "A xylophone", "max_tokens": 1000, "ignore_eos": True}


def ended(server, request_id):
    def traces():
        found = server.http.get("/epd/requests", params={"q": request_id}).json()["requests"]
        return [trace for trace in found if trace["outcome"] != "running"]

    (trace,) = eventually(traces)
    assert "xylophone" not in str(trace)
    return trace


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "outcome"),
    [
        ({}, "answered"),
        ({"n": 3}, "answered"),
        (LONG | {"stop": list("aeio")}, "answered"),
        ({"model": "xylophone"}, "refused"),
        ({"temperature": "xylophone"}, "refused"),
        ({"logprobs": 1000}, "refused"),
        ({"kv_transfer_params": {}}, "refused"),
        ({"vllm_xargs": {"ec_transfer_params": 1}}, "refused"),
        ({"vllm_xargs": {"kv_transfer_params": 1}}, "refused"),
    ],
)
def test_an_answer_and_a_refusal_are_told_apart(lone, fields, outcome, stream):
    body, request_id = {"prompt": "A xylophone", "stream": stream} | fields, uuid4().hex
    reply = lone.http.post(PATH, json=body, headers={"X-Request-Id": request_id})
    trace = ended(lone, request_id)
    assert (trace["outcome"], trace["status"]) == (outcome, reply.status_code)
    assert bool(trace["error"]) == (outcome == "refused")


def test_a_stream_that_its_client_closes_is_abandoned(lone):
    headers = {"X-Request-Id": uuid4().hex}
    with lone.http.stream("POST", PATH, json=LONG | {"stream": True}, headers=headers) as reply:
        next(reply.iter_lines())
    trace = ended(lone, headers["X-Request-Id"])
    assert (trace["outcome"], trace["status"], trace["error"]) == ("abandoned", 200, None)


def test_an_answer_that_its_client_does_not_wait_for_is_abandoned(lone):
    headers = {"X-Request-Id": uuid4().hex}
    with suppress(httpx.ReadTimeout):
        lone.http.post(PATH, json=LONG, headers=headers, timeout=1)
    trace = ended(lone, headers["X-Request-Id"])
    assert (trace["outcome"], trace["status"], trace["error"]) == ("abandoned", None, None)
