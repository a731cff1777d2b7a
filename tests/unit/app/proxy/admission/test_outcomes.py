"""What is recorded of a request that never reaches the pipeline."""

import asyncio
from contextlib import suppress

import pytest
from starlette.responses import Response, StreamingResponse

from ray_epd.app.proxy.admission.guard import Guard
from ray_epd.app.proxy.admission.outcomes import Recorded
from ray_epd.app.proxy.admission.request_budget import current_exchange
from ray_epd.app.proxy.observe.metrics import Observer
from ray_epd.app.proxy.routing.membership import Membership
from ray_epd.configs.schema import LimitsConfig
from tests.unit.app.proxy.admission.test_bodies import call, echo


async def crash(*_):
    raise KeyError("secret")


async def error_in_a_stream(scope, _, send):
    await StreamingResponse(iter(['data: {"error": "secret"}\n\n'])).stream_response(send)


def statuses_counted(families):
    return [s.labels["status"] for family in families for s in family.samples if s.name == "http_requests_total"]


def recorded(app, **limits):
    observer = Observer(Membership(), "replica")
    return Recorded(Guard(app, LimitsConfig(**limits)), observer), observer


@pytest.mark.parametrize(
    ("behind", "body", "expected"),
    [
        (echo, b"[" + b"0," * 600 + b"0]", ("refused", 413, "limits.body_size")),
        (echo, b'{"kv_transfer_params": 1}', ("refused", 400, "kv_transfer_params")),
        (echo, b'{"secret": "\\ud800"}', ("refused", 400, "lone surrogate")),
        (Response("secret", 404), b"{}", ("refused", 404, "Only the client")),
        (Response("secret", 503), b"{}", ("refused", 503, "not ready")),
        (Response("secret", 500), b"{}", ("failed", 500, "Only the client")),
        (error_in_a_stream, b"{}", ("refused", 200, "stream ended with an error")),
        (crash, b"{}", ("failed", None, "KeyError")),
    ],
)
def test_an_error_is_found_by_the_requests_id_and_quotes_nothing(behind, body, expected):
    async def main():
        app, observer = recorded(behind, body_size=1024)
        with suppress(KeyError):
            await call(app, body, x_request_id="mine")
        return await observer.traces.find("mine"), await observer.own_metrics()

    trace, families = asyncio.run(main())
    assert (trace["outcome"], trace["status"]) == expected[:2] and expected[2] in trace["error"]
    assert trace["end_ms"] is not None and "secret" not in str(trace)
    samples = [sample for family in families for sample in family.samples if sample.value]
    counted = [(s.name, s.labels.get("outcome")) for s in samples if s.name.startswith("epd:") and "_total" in s.name]
    assert counted == [("epd:request_outcomes_total", expected[0])]
    assert statuses_counted(families) == [f"{(expected[1] or 500) // 100}xx"]


@pytest.mark.parametrize(("behind", "method"), [(echo, "POST"), (Response(status_code=404), "GET")])
def test_a_call_that_generates_nothing_leaves_no_trace(behind, method):
    async def main():
        app, observer = recorded(behind)
        await call(app, b"{}", method=method)
        return await observer.traces.recent()

    assert asyncio.run(main()).traces == []


def test_a_cancelled_request_stays_abandoned_though_its_handler_goes_on():
    async def main():
        reached = asyncio.Future()

        async def slow(*_):
            reached.set_result(current_exchange.get().trace)
            await asyncio.Future()

        app, observer = recorded(slow)
        calling = asyncio.create_task(call(app, b"{}", x_request_id="mine"))
        trace = await reached
        calling.cancel()
        await asyncio.wait([calling])
        observer.begin("chatcmpl-mine", trace, 5)
        return await observer.traces.recent(), await observer.own_metrics()

    listing, families = asyncio.run(main())
    assert [(trace.id, trace.outcome) for trace in listing.traces] == [("mine", "abandoned")]
    assert statuses_counted(families) == ["4xx"]
