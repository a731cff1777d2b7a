"""Tenants with real engines and two proxy replicas. With `-s`, prints what the flood got."""

import os
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.checkpoints import checkpoint
from tests.support.media import ask, image, tokens
from tests.support.sabotage import ENGINE, sabotage
from tests.support.servers import CPU_FLAGS, Cluster, eventually
from tests.support.updating import Operator

pytestmark = pytest.mark.full

QUOTA, FLOOD_S = 3000, 60
OWN = "sk-operator"
TENANTS = {
    "flood": {"keys": ["sk-flood"], "tokens_per_minute": QUOTA},
    "steady": {"keys": ["env:STEADY"], "weight": 2},
    "other": {"keys": ["sk-other"]},
}


@pytest.fixture(scope="module")
def cluster(request):
    with Cluster(session=request.session) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def split(cluster):
    args = {"engine": CPU_FLAGS | ENGINE, "encoder": {"replicas": 0}, "proxy": {"replicas": 2}, "tenants": TENANTS}
    args |= {"api": {"api_key": OWN, "enable_prompt_tokens_details": True}}
    args |= {"targets": {"first_token": "5s", "token_gap": "1s"}}
    with cluster.split(checkpoint("qwen_vl"), {"STEADY": "sk-steady"}, **args) as split:
        yield split


def key(tenant):
    return {"Authorization": f"Bearer sk-{tenant}"}


def counted(split, tenant):
    sums, proxies = Counter(), set()
    for family in text_string_to_metric_families(split.http.get("/metrics").text):
        for name, labels, value, *_ in family.samples:
            if labels.get("tenant") == tenant and value and name.endswith("_total"):
                sums[labels.get("kind") or labels.get("outcome") or labels.get("result") or "media"] += value
                proxies.add(labels["proxy"])
    return sums, proxies


def told(replies):
    sums = Counter()
    for usage in (reply.json()["usage"] for reply in replies if reply.status_code == 200):
        cached = (usage["prompt_tokens_details"] or {}).get("cached_tokens", 0)
        sums.update(prompt=usage["prompt_tokens"], output=usage["completion_tokens"], cached=cached, answered=1)
    return +sums


def test_a_flood_gets_its_quota_the_other_tenant_its_targets_and_the_counters_equal_the_usage(split):
    def keep_sending(tenant, pause):
        replies = []
        while time.monotonic() < end:
            body = {"prompt": tokens(len(replies) % 5, 70), "max_tokens": 10, "ignore_eos": True}
            if tenant == "steady":
                body |= {"n": 2, "seed": 1, "stop": "e"}
            replies.append(split.http.post("/v1/completions", json=body, headers=key(tenant)))
            time.sleep(pause)
        return replies

    end = time.monotonic() + FLOOD_S
    with ThreadPoolExecutor(7) as threads:
        *floods, steady = threads.map(keep_sending, ["flood"] * 6 + ["steady"], [0.3] * 6 + [1])
    flood = [reply for replies in floods for reply in replies]
    got = told(flood)["prompt"] + told(flood)["output"]
    refused = [reply for reply in flood if reply.status_code != 200]
    print(f"\nThe flood got {got} of {2 * QUOTA} tokens, and {len(refused)} of {len(flood)} requests were refused")
    assert got == pytest.approx(QUOTA + QUOTA * FLOOD_S / 60, rel=0.1)
    assert {(reply.status_code, reply.headers["x-ratelimit-limit-tokens"]) for reply in refused} == {(429, "3000")}
    assert all(int(reply.headers["retry-after"]) >= 1 for reply in refused)
    assert {reply.status_code for reply in steady} == {200}
    split.wait_until_idle()
    for tenant, replies in {"flood": flood, "steady": steady}.items():
        sums, proxies = counted(split, tenant)
        assert len(proxies) == 2 and told(replies)["cached"] > 0
        assert {name: sums[name] for name in told(replies)} == told(replies)
        assert sums["throttled"] == len(replies) - sums["answered"]
    rows = {row["name"]: row for row in split.status()["tenants"]}
    print(rows)
    assert (rows["steady"]["requests"], rows["flood"]["throttled"]) == (len(steady), len(refused))
    assert rows["steady"]["share_within"] >= 0.9


def test_tenants_share_no_cache_and_see_only_their_own(split):
    def chat(tenant):
        body = {"messages": ask(image(5), "Say it again. " * 20), "max_tokens": 2}
        return split.http.post("/v1/chat/completions", json=body, headers=key(tenant)).json()

    answers = [chat(tenant) for tenant in ("steady", "other", "other")]
    traces = [split.http.get(f"/epd/requests/{answer['id']}", headers=key("other")) for answer in answers]
    assert [trace.status_code for trace in traces] == [403, 200, 200]
    assert [(t.json()["cached_tokens"] > 0, t.json()["media_reused"] > 0) for t in traces[1:2]] == [(False, False)]
    assert traces[2].json()["cached_tokens"] > 0 and counted(split, "other")[0]["media"] == 2
    for path in ("/metrics", "/epd/status"):
        own, everyones = (split.http.get(path, headers=headers).text for headers in (key("other"), {}))
        assert '"other"' in own and '"flood"' not in own and '"flood"' in everyones and "sk-" not in own + everyones


def test_a_key_is_added_and_revoked_with_no_restart(cluster, split):
    def status_of(tenant):
        return {split.http.get("/v1/models", headers=key(tenant)).status_code for _ in range(10)}

    operator, before = Operator(cluster, split, OWN), split.status()["workers"]
    result = operator.apply({"tenants": {"flood": {"keys": ["sk-new"]}}})
    assert result.returncode == 0 and "sk-" not in result.stdout and "proxies" not in result.stdout
    assert (status_of("flood"), status_of("new"), status_of("steady")) == ({401}, {200}, {200})
    assert [worker["pid"] for worker in split.status()["workers"]] == [worker["pid"] for worker in before]
    assert "flood" not in split.http.get("/epd/status", headers=key("other")).text
    print(shown := operator.command("status").stdout)
    assert "steady" in shown and "sk-" not in shown


def test_a_stream_counts_if_it_is_cut_off_and_once_if_it_is_resumed(cluster, split):
    body = {"prompt": tokens(90, 50), "max_tokens": 60, "ignore_eos": True, "stream": True}

    def added_by(action):
        before, _ = counted(split, "other")
        with (
            sabotage(cluster, "slow"),
            split.http.stream("POST", "/v1/completions", json=body, headers=key("other")) as reply,
        ):
            events = filter(None, reply.iter_lines())
            for _ in range(5):
                next(events)
            action(events)
        eventually(lambda: counted(split, "other")[0]["prompt"] > before["prompt"])
        return counted(split, "other")[0] - before

    def kill_decode(events):
        os.kill(split.workers("decode")[0]["pid"], signal.SIGKILL)
        assert [*events][-1] == "data: [DONE]"

    cut = added_by(lambda _: None)
    assert (cut["abandoned"], cut["prompt"]) == (1, 50) and 5 <= cut["output"] < 60
    resumed = added_by(kill_decode)
    assert (resumed["resumed"], resumed["prompt"], resumed["output"]) == (1, 50, 60)
