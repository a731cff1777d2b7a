"""Metrics, OTLP spans and the page."""

import httpx
import pytest
from playwright.sync_api import expect
from prometheus_client.parser import text_string_to_metric_families

from tests.driving.conftest import KEY
from tests.support.browser import browser_page
from tests.support.media import ask, image
from tests.support.servers import eventually

pytestmark = pytest.mark.ci
CHAT = "/v1/chat/completions"


def samples(text):
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


def total(found, name, **labels):
    return sum(sample.value for sample in found if sample.name == name and labels.items() <= sample.labels.items())


def test_metrics_cover_all_proxies_and_workers(epd, split):
    before = samples(split.http.get("/metrics").text)
    chats = [ask(image([88, n // 2]), f"Question {n}") for n in range(12)]
    traces = list(map(epd.trace, epd.map(chats, progress=False, max_tokens=5, ignore_eos=True)))
    after = samples(split.http.get("/metrics").text)
    (decode,) = split.workers("decode")

    def grew(name, **labels):
        return total(after, name, **labels) - total(before, name, **labels)

    assert len({(sample.name, *sorted(sample.labels.items())) for sample in after}) == len(after)
    assert len({sample.labels["proxy"] for sample in after if sample.name == "epd:recomputes_total"}) == 2
    assert grew("vllm:generation_tokens_total", role="decode", worker=decode["id"]) == 60
    assert grew("vllm:request_success_total") == grew("vllm:time_to_first_token_seconds_count") == 12
    assert (
        grew("vllm:prompt_tokens_total") == grew("epd:prompt_tokens_total") == sum(t["prompt_tokens"] for t in traces)
    )
    assert grew("vllm:prefix_cache_queries_total", role="prefill") > 0
    assert grew("epd:moved_bytes_total", stage="transfer") == sum(trace["kv_bytes"] for trace in traces) > 0
    assert grew("epd:stage_seconds_count", stage="encode") == grew("epd:media_items_total", source="reused") == 6
    assert grew("epd:requests_total", route="split") == 12 and grew("epd:worker_busy_seconds_total", role="encoder") > 0
    assert total(after, "epd:pool_size_bytes") == 2 << 30 > total(after, "epd:pool_used_bytes") > 0
    engines = {(s.labels["worker"], s.labels["role"]) for s in after if s.name == "vllm:num_requests_running"}
    assert engines == {(worker["id"], worker["role"]) for worker in split.status()["workers"]}


def test_rays_exporter_has_them_too(epd, split, cluster):
    epd.chat("Count me.", max_tokens=3)
    ours = samples(split.http.get("/metrics").text)
    names = (
        "vllm:generation_tokens_total",
        "vllm:e2e_request_latency_seconds_bucket",
        "vllm:prefix_cache_queries_total",
    )
    (decode,) = split.workers("decode")
    (port_file,) = cluster.logs.parent.glob("metrics_export_port*")

    def agree():
        headers = {"Authorization": f"Bearer {cluster.environment['RAY_AUTH_TOKEN']}"}
        text = httpx.get(f"http://127.0.0.1:{port_file.read_text()}/metrics", headers=headers, trust_env=False).text
        rays, labels = samples(text), {"worker": decode["id"], "role": "decode"}
        return all(total(rays, f"ray_{n.replace(':', '_')}", **labels) == total(ours, n, **labels) > 0 for n in names)

    eventually(agree, 60, 1)


def test_a_request_is_a_span_in_its_callers_trace(split, collector):
    trace_id = bytes(range(1, 17))
    parent = {"traceparent": f"00-{trace_id.hex()}-{'ab' * 8}-01"}
    body = {"messages": ask(image(5), "Traced?"), "max_tokens": 4, "ignore_eos": True}
    answer = split.http.post(CHAT, json=body, headers=parent).json()
    (span,) = eventually(lambda: [span for span in collector.spans if span.trace_id == trace_id])
    attributes = {attribute.key: attribute.value for attribute in span.attributes}
    assert span.name == "llm_request" and attributes["gen_ai.request.id"].string_value == answer["id"]
    assert attributes["gen_ai.usage.completion_tokens"].int_value == 4
    assert "epd.latency.time_in_queue.decode" in attributes


def test_the_page_asks_for_the_key_and_shows_workers_and_waterfalls_as_text(split):
    markup = "<img src=x onerror=alert(1)><b>bold</b>"
    body = {"messages": ask(image(99), "A xylophone?"), "max_tokens": 8, "ignore_eos": True}
    split.http.post(CHAT, json=body, headers={"X-Request-Id": markup}).raise_for_status()
    with browser_page() as page:
        assert page.goto(f"{split.url}/epd/").status == 401
        expect(page.locator("main")).to_be_hidden()
        page.get_by_label("API key").fill(KEY)
        page.get_by_role("button").click()
        for worker in split.status()["workers"]:
            expect(page.locator(f"#workers tr.{worker['role']}", has_text=worker["id"])).to_contain_text("ready")
        expect(page.locator("#flow .prefill")).to_contain_text("2 of 2 ready")
        expect(page.locator("#latency tr", has_text="TTFT")).to_contain_text("s")
        newest = page.locator("#requests details").first
        newest.locator("summary").click()
        expect(newest.locator("div").nth(1)).to_contain_text(markup)
        bars = dict(newest.evaluate("d => [...d.querySelectorAll('i')].map(i => [i.className, i.offsetLeft])"))
        order = [bars[name] for name in ("fetch", "prepare", "encode", "prefill", "decode", "transfer")]
        assert order == sorted(order) and order[0] < order[-1]
        assert page.locator("img").count() == 0 and "xylophone" not in page.content()
        assert page.problems == [] and all(url.startswith(f"{split.url}/epd/") for url in page.fetched)
