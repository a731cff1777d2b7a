"""The alerts and the dashboard, in promtool and in a real Prometheus."""

import json
import re
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import pytest
import yaml

from tests.kubernetes.tools import CHART, HOST, free_ports, render, run, server
from tests.support.checkpoints import checkpoint
from tests.support.media import ask, image
from tests.support.servers import CPU_FLAGS, Cluster, eventually

ALERTS, CASES = CHART / "monitoring/alerts.yaml", Path(__file__).with_name("alerts_test.yaml")
RULES = [rule for group in yaml.safe_load(ALERTS.read_text())["groups"] for rule in group["rules"]]
DASHBOARD = json.loads((CHART / "monitoring/dashboard.json").read_text())


def as_grafana_sends(query):
    return re.sub(r"\$(namespace|release|application)\b", ".*", query).replace("$__rate_interval", "5m")


PANELS = [as_grafana_sends(target["expr"]) for panel in DASHBOARD["panels"] for target in panel.get("targets", ())]
VARIABLES = [
    as_grafana_sends(re.sub(r"label_values\((.*), (\w+)\)", r"group by (\2) (\1)", variable["query"]))
    for variable in DASHBOARD["templating"]["list"]
    if variable["type"] == "query"
]
QUERIES = [*PANELS, *VARIABLES, *(rule["expr"] for rule in RULES)]


def metrics_in(query):
    return set(re.findall(r"\b(?:(?:epd|vllm):\w+|up\b)", query))


def labels_in(query):
    grouped = ",".join(re.findall(r"\b(?:by|on) \(([^)]*)\)", query))
    return {*re.findall(r"\w+", grouped), *re.findall(r'(\w+)(?:=|!=|=~|!~)"', query)}


@contextmanager
def prometheus(folder, scrape_configs=()):
    """Yields a function that returns the result of a query."""
    (config := folder / "prometheus.yaml").write_text(yaml.safe_dump({"scrape_configs": list(scrape_configs)}))
    address = f"{HOST}:{free_ports(1)[0]}"
    options = {"config.file": config, "web.listen-address": address, "storage.tsdb.path": folder / "data"}
    with (
        server("prometheus", folder, options) as assert_running,
        httpx.Client(base_url=f"http://{address}", timeout=60, trust_env=False) as http,
    ):

        def ready():
            assert_running()
            with suppress(httpx.TransportError):
                return http.get("/-/ready").is_success

        def query(text):
            answer = http.post("/api/v1/query", data={"query": text}).json()
            assert answer["status"] == "success", (text, answer)
            return answer["data"]["result"]

        eventually(ready)
        yield query


@pytest.mark.ci
def test_promtool_accepts_the_alerts():
    assert f"SUCCESS: {len(RULES)} rules found" in run("promtool", "check", "rules", ALERTS)


@pytest.mark.ci
def test_the_alerts_fire_when_they_should_and_only_then():
    assert "SUCCESS" in run("promtool", "test", "rules", CASES)


def test_each_alert_has_a_case_and_says_what_to_do():
    tested = set(re.findall(r"alertname=\"(\w+)\"", CASES.read_text()))
    assert tested == {rule["alert"] for rule in RULES}
    for rule in RULES:
        assert rule["annotations"].keys() == {"summary", "action"} and rule["labels"]["severity"]


def test_legends_and_summaries_name_only_labels_that_their_query_keeps():
    texts = [(t["expr"], t["legendFormat"]) for panel in DASHBOARD["panels"] for t in panel.get("targets", ())]
    for query, text in [*texts, *((rule["expr"], rule["annotations"]["summary"]) for rule in RULES)]:
        kept = re.search(r"by \(([^)]*)\)", query)[1].split(", ")
        assert {"application"} <= set(re.findall(r"{{ ?(?:\$labels\.)?(\w+) ?}}", text)) <= set(kept), text


@pytest.mark.ci
def test_every_query_parses(tmp_path):
    with prometheus(tmp_path) as query:
        assert [query(text) for text in QUERIES] == [[]] * len(QUERIES)
        with pytest.raises(AssertionError, match="parse error"):
            query(PANELS[0][:-1])


def as_the_pod_monitor_scrapes(url, name, key):
    application = {"name": name, "import_path": "ray_epd.app:build", "args": {"model": "any"}}
    monitor = render(applications=[application], monitoring={"podMonitor": True})["PodMonitor"]
    (endpoint,) = monitor["spec"]["podMetricsEndpoints"]
    labels = {each["targetLabel"]: each["replacement"] for each in endpoint["relabelings"]}
    return {
        "job_name": "pods",
        "scrape_interval": "2s",
        "metrics_path": endpoint["path"],
        "honor_labels": endpoint["honorLabels"],
        "authorization": {"credentials": key},
        # The Prometheus operator adds `namespace`.
        "static_configs": [{"targets": [url.removeprefix("http://")], "labels": labels | {"namespace": "models"}}],
    }


@pytest.mark.full
def test_every_query_names_metrics_and_labels_that_a_running_service_has(request, tmp_path):
    keys = {"VLLM_API_KEY": "sk-own", "EPD_READ_KEY": "sk-read"}
    args = {"engine": CPU_FLAGS, "disk_cache": {"path": str(tmp_path / "cache"), "size": "64MiB"}}
    args["tenants"] = {"search": {"keys": ["sk-search"], "tokens_per_minute": 1_000_000}}
    with Cluster(session=request.session) as cluster, cluster.split(checkpoint("qwen_vl"), keys, **args) as split:
        name, tenant = split.serve_config["applications"][0]["name"], split.openai.with_options(api_key="sk-search")
        with prometheus(tmp_path, [as_the_pod_monitor_scrapes(split.url, name, "sk-read")]) as query:
            for number in range(4):
                messages = ask(image(number // 2), f"Question {number}")
                tenant.chat.completions.create(
                    model=split.model, messages=messages, max_tokens=5, extra_body={"ignore_eos": True}
                )

            def empty_panels():  # nothing has failed, so the panel of events has no failures to show
                return [text for text in PANELS + VARIABLES if 'failure="true"' not in text and not query(text)]

            with suppress(AssertionError):
                eventually(lambda: not empty_panels(), timeout=60, period=2)
            assert empty_panels() == []
            for text in QUERIES:
                query(text)
                for metric in metrics_in(text):
                    assert query(metric), f"no series is named {metric}"
                labels = {label for metric in metrics_in(text) for each in query(metric) for label in each["metric"]}
                assert labels_in(text) <= labels, text
            assert [each["metric"]["application"] for each in query("epd:state")] == [name]
