"""Two keys on a real application with two proxy replicas: what each may do, and what its operator may."""

import json
import subprocess
import sys
from collections import Counter
from pathlib import Path

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.checkpoints import checkpoint
from tests.support.servers import CPU_FLAGS, Split, eventually

pytestmark = pytest.mark.full
# All routes of vLLM's that any key may use. A new one must be listed here, or else be kept for the operator.
FOR_EVERY_KEY = (
    "/detokenize /generative_scoring /health /inference/v1/generate /invocations /load /metrics /ping /tokenize "
    "/v1/chat/completions /v1/completions /v1/messages /v1/models /v1/responses /v1/systemone /version /cohere/v2/chat"
)
THROUGH_A_HANDLE = """
import sys, ray
from ray import serve
from ray_epd.app import connect
ray.init(sys.argv[1], log_to_driver=False)
client = connect(serve.get_app_handle("epd"))
print(client.scale(decode=1)["decode"], client.trace(sys.argv[2])["outcome"])
"""


@pytest.fixture(scope="module")
def keys(cluster):
    """A client for each key."""
    engine, environment = CPU_FLAGS | {"enable_lora": True}, {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    roles = {"encoder": {"replicas": 0}, "prefill": {"replicas": 0}, "proxy": {"replicas": 2}, "routing": {}}
    with cluster.split(checkpoint("llama"), environment, engine=engine, api={"api_key": ["one", "two"]}, **roles) as s:
        yield [Split(s.url, s.model, key) for key in ("one", "two")]


def complete(client, request_id, tokens):
    body = {"prompt": "Hello", "max_tokens": tokens, "ignore_eos": True}
    return client.http.post("/v1/completions", json=body, headers={"X-Request-Id": request_id}).json()["id"]


def test_a_key_is_refused_every_route_that_is_not_for_its_own_requests(keys):
    http = keys[1].http
    of_vllm = [(method, path) for path, item in http.get("/openapi.json").json()["paths"].items() for method in item]
    guarded = [(method, path) for method, path in of_vllm if not path.startswith(tuple(FOR_EVERY_KEY.split()))]
    assert ("post", "/v1/load_lora_adapter") in guarded and ("post", "/adapters") in guarded
    ours = [("post", f"/epd/{name}") for name in ("scale", "verify", "apply", "%73cale", "scale/")]
    ours += [("get", "/epd/traffic"), ("get", "/epd/logs/decode-0")]
    answers = {route: http.request(*route, json={}).status_code for route in guarded + ours}
    assert answers == dict.fromkeys(answers, 403)


def test_keys_that_repeat_an_id_keep_their_traces_and_read_only_their_own(keys):
    one, two = keys
    for tokens in (1, 2, 3):
        same = complete(one, "same", tokens)
    complete(two, "same", 4)
    only_ones = complete(one, "other", 5)
    for _ in range(6):  # so that both replicas answer
        assert [client.trace(same)["output_tokens"] for client in keys] == [3, 4]
        assert two.http.get(f"/epd/requests/{only_ones}").status_code == 403
        listed = [client.http.get("/epd/requests?q=same").json()["requests"] for client in keys]
        assert [[trace["output_tokens"] for trace in traces] for traces in listed] == [[3, 2, 1], [4]]


def test_the_commands_on_the_proxys_machine_and_a_handle_go_on_working(keys, cluster, tmp_path):
    def run(*command):
        environment = cluster.environment | {"VLLM_API_KEY": "two"}
        return subprocess.check_output(command, env=environment, cwd=tmp_path, text=True, timeout=300)

    def epd(*arguments):
        return run(Path(sys.executable).with_name("epd"), *arguments, "--url", keys[0].url)

    answer = complete(keys[0], "of-one", 2)
    assert "1 decode" in epd("scale", "--decode", "1")
    assert "stdout <==" in epd("logs", "decode-0")
    epd("profile", "--trace", "trace.jsonl")
    assert json.loads((tmp_path / "trace.jsonl").read_text().splitlines()[-1])["output_length"] == 2
    assert "checks passed" in epd("verify")
    assert run(sys.executable, "-c", THROUGH_A_HANDLE, cluster.address, answer).split() == ["1", "answered"]


def test_http_metrics_count_a_client_that_hangs_up_and_our_refusals_as_its_own_errors(keys):
    def counted():
        families = text_string_to_metric_families(keys[0].http.get("/metrics").text)
        found = Counter()
        for sample in (sample for family in families for sample in family.samples):
            if sample.name == "http_requests_total" and sample.labels["handler"] == "/v1/completions":
                found[sample.labels["status"]] += sample.value
        return found

    before, long = counted(), {"prompt": "Hello", "max_tokens": 1000, "ignore_eos": True, "n": 8}
    with pytest.raises(httpx.ReadTimeout):
        keys[0].http.post("/v1/completions", json=long, timeout=0.5)
    keys[0].http.post("/v1/completions", json={"prompt": "Hello", "kv_transfer_params": {}})
    complete(keys[0], "counted", 1)
    eventually(lambda: (counted() - before).total() == 3)
    assert counted() - before == {"2xx": 1, "4xx": 2}
