"""What each key opens."""

import asyncio

import pytest

from ray_epd.app.proxy.http.auth import KeyGuard
from tests.unit.app.proxy.admission.test_bodies import call, echo


def ask(method, path, key, guard=None):
    guard = guard or KeyGuard(echo, ["full"], "read")
    return asyncio.run(call(guard, method=method, path=path, authorization=f"Bearer {key}"))


@pytest.mark.parametrize(
    ("method", "path", "with_read_key"),
    [
        *(("GET", path, 200) for path in ("/metrics", "/epd/status", "/epd/", "/epd")),
        *(("GET", path, 403) for path in ("/v1/models", "/epd/requests", "/epd/logs/decode-0")),
        *(("POST", path, 403) for path in ("/v1/completions", "/epd/scale", "/epd/apply", "/metrics")),
    ],
)
def test_the_read_only_key_opens_only_metrics_status_and_the_page(method, path, with_read_key):
    assert [ask(method, path, key)[0] for key in ("full", "read", "wrong")] == [200, with_read_key, 401]


@pytest.mark.parametrize("unset", [None, ""])
def test_an_unset_read_only_key_opens_nothing(unset):
    assert ask("GET", "/metrics", "", KeyGuard(echo, ["full"], unset))[0] == 401


@pytest.mark.parametrize("path", ["/epd", "/epd/"])
def test_without_a_key_the_page_comes_and_asks_for_one(path):
    status, headers, _ = ask("GET", path, "")
    assert status == 401 and headers["content-type"].startswith("text/html")
