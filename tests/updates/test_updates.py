"""Updates of real engines under steady streams. Each worker takes one of four slots, which stand for devices."""

import json
import os
import re
import shutil
import signal
import zlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import dying_engine, flaky_engine
from tests.support.checkpoints import checkpoint
from tests.support.faults import replicas
from tests.support.parity import assert_split
from tests.support.sabotage import ENGINE, sabotage
from tests.support.servers import CPU_FLAGS, Cluster, eventually
from tests.support.updating import Operator

pytestmark = [pytest.mark.full, pytest.mark.timeout(1800)]
ONE_SLOT = {"resources": {"slot": 1}}
ARGS = {
    "engine": CPU_FLAGS | ENGINE | {"enable_lora": True, "max_lora_rank": 8},
    "transfer": {"pool_size": "256MiB"},
    "canary_timeout_s": 2,
    **dict.fromkeys(("encoder", "prefill", "decode"), ONE_SLOT),
}
BOTH_WAYS = pytest.mark.parametrize("way", ["apply", "deploy"])


@pytest.fixture(scope="module")
def cluster(request):
    with Cluster(f"--resources={json.dumps({'slot': 4})}", session=request.session) as cluster:
        yield cluster


class TestWhileServing:
    @pytest.fixture(scope="class")
    @classmethod
    def operator(cls, cluster):
        with cluster.split(checkpoint("qwen_vl"), {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}, **ARGS) as split:
            yield Operator(cluster, split)

    def assert_three_stages(self, operator, number, **media):
        assert_split(operator.epd.trace(operator.stream(number)[1]), **media)

    @BOTH_WAYS
    def test_a_limit_restarts_no_engine(self, operator, way):
        before, limit = operator.pids(), {"apply": 77, "deploy": 78}[way]
        with operator.under_load():
            assert getattr(operator, way)({"limits": {"requests": limit, "sequences": limit}}).returncode == 0
        assert operator.pids() == before
        refusal = operator.split.http.post("/v1/completions", json={"prompt": "a", "n": 100})
        assert f"`limits.sequences`, which is {limit}" in refusal.text

    @BOTH_WAYS
    @pytest.mark.parametrize("spare", [True, False], ids=["spare", "no spare"])
    def test_a_decode_argument_replaces_only_decode(self, operator, way, spare):
        serial = 10 + 2 * spare + (way == "apply")
        assert operator.apply({"encoder": {"replicas": 1 if spare else 2}}).returncode == 0
        kept, old = operator.pids("encoder", "prefill"), operator.pids("decode")
        self.assert_three_stages(operator, serial, encoded=1)
        since = operator.split.status()["events"][-1]["id"]
        with operator.under_load():
            assert getattr(operator, way)({"decode": {"engine": {"max_num_seqs": serial}}}).returncode == 0
        assert operator.pids("encoder", "prefill") == kept and not operator.pids("decode") & old
        self.assert_three_stages(operator, serial, reused=1)
        order = [e["kind"] for e in operator.split.status()["events"] if e["id"] > since and e["worker"]]
        assert order == (["start", "drain"] if spare else ["drain", "start"])

    @pytest.mark.parametrize(
        ("way", "change", "media"),
        [
            ("apply", {"max_model_len": 768}, "reused"),
            ("deploy", {"max_model_len": 896}, "reused"),
            ("apply", {"max_logprobs": 7}, "reused"),  # the old proxies cannot use such workers
            ("deploy", {"hf_overrides": {"unused": 1}}, "encoded"),
        ],
    )
    def test_an_argument_of_all_roles_replaces_every_worker(self, operator, way, change, media):
        assert operator.apply({"encoder": {"replicas": 1 if way == "apply" else 2}}).returncode == 0
        before, number = operator.pids(), zlib.crc32(str(change).encode())
        self.assert_three_stages(operator, number, encoded=1)
        with operator.under_load():
            assert getattr(operator, way)({"engine": change}).returncode == 0
        assert not operator.pids() & before
        trace = operator.epd.trace(operator.stream(number)[1])
        assert_split(trace, **{media: 1})
        assert (trace["cached_tokens"] > 0) == ("max_logprobs" in change)  # the others may change what KV holds
        (listed,) = operator.split.http.get("/v1/models").json()["data"]
        assert listed["max_model_len"] == operator.args["engine"]["max_model_len"]

    @BOTH_WAYS
    @pytest.mark.parametrize(
        ("change", "cause"),
        [
            ({"engine": {"max_model_len": 10_000_000}}, "max_model_len"),
            ({"decode": {"engine": dying_engine.ENGINE}}, dying_engine.CAUSE),
            ({"api": {"lora_modules": ["broken=/"]}}, "broken"),
        ],
        ids=["refused", "engine dies", "proxy fails"],
    )
    def test_a_bad_config_fails_no_request(self, operator, way, change, cause):
        assert operator.apply({"encoder": {"replicas": 2}}).returncode == 0  # so that a serving worker must make room
        kept = operator.pids("encoder", "prefill")
        with operator.under_load():
            result = getattr(operator, way)(change)
            assert result.returncode == 1 and cause in result.stderr
            status = operator.split.status()
            assert status["serving"] and cause in status["error"]
            if way == "deploy":
                assert status["state"] == "degraded"
                assert cause in operator.cluster.applications()["epd"]["deployments"]["EPDProxy"]["message"]
                operator.cluster.deploy(operator.serve_config)
            operator.wait_for_serve("RUNNING")
            operator.wait_until_ready()
        assert operator.pids("encoder", "prefill") == kept
        assert operator.command("status").returncode == 0

    def test_a_config_that_serve_cannot_build_shows_in_the_status(self, operator):
        before = operator.pids()
        with operator.under_load():
            operator.cluster.deploy(operator.changed({"limits": {"requets": 5}}))
            eventually(lambda: "limits.requets" in (operator.split.status()["error"] or ""), 120, 0.5)
            assert operator.split.status()["state"] == "degraded"
            assert operator.apply({}).returncode == 0
            operator.wait_until_ready()
        assert operator.pids() == before

    def test_deploying_the_earlier_file_undoes_an_apply(self, operator):
        assert operator.deploy({"limits": {"sequences": 55}}).returncode == 0
        earlier = operator.serve_config
        assert operator.apply({"limits": {"sequences": 56}}).returncode == 0
        operator.serve_config = earlier
        assert operator.deploy({}).returncode == 0
        assert "which is 55" in operator.split.http.post("/v1/completions", json={"prompt": "a", "n": 100}).text

    def test_a_lora_of_a_higher_rank_comes_with_one_update(self, operator):
        assert operator.apply({"encoder": {"replicas": 1}, "engine": {"max_lora_rank": 1}}).returncode == 0
        change = {"engine": {"max_lora_rank": 8}, "api": {"lora_modules": [f"listed={checkpoint('qwen_vl_lora')}"]}}
        with operator.under_load():
            assert operator.apply(change).returncode == 0
        assert operator.stream(1, model="listed")[0] != operator.stream(1)[0]

    def test_a_lora_answers_on_every_worker_and_proxy_and_on_later_ones(self, operator, tmp_path):
        assert operator.apply({"encoder": {"replicas": 1}, "proxy": {"replicas": 2}}).returncode == 0
        http, path = operator.split.http, shutil.copytree(checkpoint("qwen_vl_lora"), tmp_path / "lora")
        body = {"lora_name": "tuned", "lora_path": str(path)}
        assert http.post("/v1/load_lora_adapter", json=body | {"lora_path": str(tmp_path)}).status_code >= 400
        http.post("/v1/load_lora_adapter", json=body).raise_for_status()
        tuned = operator.stream(1, model="tuned")[0]
        assert tuned != operator.stream(1)[0]

        def answered_by(_):
            text, last = operator.stream(1, model="tuned", cache_salt=os.urandom(4).hex())
            trace = operator.epd.trace(last)
            assert text == tuned and (trace["attempts"], trace["recomputes"]) == (1, 0)
            return {trace["route"]["prefill"], trace["route"]["decode"]}

        operator.epd.scale(decode=2)
        os.kill(proxy := replicas(operator.cluster, "EPDProxy")[0], signal.SIGKILL)
        eventually(lambda: len(set(replicas(operator.cluster, "EPDProxy")) - {proxy}) == 2, 300, 0.5)
        operator.wait_for_serve("RUNNING")
        everyone = {w["id"] for w in operator.split.status()["workers"] if w["role"] != "encoder"}
        # Requests that came one at a time would all go to the worker that seems quickest.
        with sabotage(operator.cluster, "slow"), ThreadPoolExecutor(16) as clients:
            assert set().union(*clients.map(answered_by, range(16))) == everyone

        http.post("/v1/unload_lora_adapter", json={"lora_name": "tuned"}).raise_for_status()
        assert {
            http.post("/v1/completions", json={"model": "tuned", "prompt": "a"}).status_code for _ in range(16)
        } == {404}

        # The same name and path, but other files: nothing of the old ones may be served.
        config = json.loads((path / "adapter_config.json").read_text())
        (path / "adapter_config.json").write_text(json.dumps(config | {"lora_alpha": 64}))
        http.post("/v1/load_lora_adapter", json=body).raise_for_status()
        text, last = operator.stream(1, model="tuned")
        assert text != tuned and operator.epd.trace(last)["cached_tokens"] == 0

    def test_an_apply_with_new_proxies_starts_each_worker_once_and_a_rollback_restores_the_old_answers(self, operator):
        def answer():  # the config's `max_new_tokens` cuts it short
            body = {"prompt": "a", "temperature": 0, "max_tokens": 64, "ignore_eos": True}
            return (
                operator.split.http.post("/v1/completions", json=body).raise_for_status().json()["choices"][0]["text"]
            )

        def started(since):
            actors = [actor for actor in operator.cluster.listing("actors") if actor["actor_id"] not in since]
            return sorted(
                name[1] for actor in actors if (name := re.match("epd/(encoder|prefill|decode)", actor["name"]))
            )

        short = {"engine": {"override_generation_config": {"max_new_tokens": 30}}, "encoder": {"replicas": 1}}
        assert operator.apply(short | {"decode": {"replicas": 1}, "proxy": {"replicas": 1}}).returncode == 0
        before, old = operator.serve_config, answer()
        with operator.under_load():
            known = {actor["actor_id"] for actor in operator.cluster.listing("actors")}
            change = {"engine": {"override_generation_config": {"max_new_tokens": 40}, "hf_token": "hf_SECRET-TOKEN"}}
            assert "The proxies will be replaced" in (result := operator.apply(change)).stdout and not result.returncode
            assert started(known) == ["decode", "encoder", "prefill"] and answer() != old
            result = operator.command("rollback")
            assert result.returncode == 0 and "max_new_tokens: 40 -> 30" in result.stdout, result
        operator.serve_config = before
        assert answer() == old
        operator.wait_for_serve("RUNNING")
        assert operator.cluster.applications()["epd"]["deployed_app_config"]["args"] == operator.args
        versions, shown = operator.split.status()["versions"], operator.command("status").stdout
        assert [version["cause"] for version in versions[-2:]] == ["epd apply", "epd rollback"]
        assert "engine.hf_token" in shown and "SECRET" not in shown + json.dumps(versions)

    def test_a_version_that_crashes_on_one_request_in_ten_is_rolled_back_and_fails_none(self, operator):
        assert operator.apply({"encoder": {"replicas": 1}, "decode": {"replicas": 1}}).returncode == 0
        before = operator.pids()
        with operator.under_load():
            result = operator.apply({"decode": {"engine": flaky_engine.ENGINE}, "canary_timeout_s": 300})
            assert result.returncode == 1 and "its engine crashed" in result.stderr
            assert re.search(r"crashes of the new decode workers: 1 in \d+ requests", result.stderr)
            operator.wait_until_ready()
        assert operator.pids() == before

    def test_so_is_one_whose_only_worker_crashes_after_its_own_proxies_have_taken_over(self, operator):
        assert operator.apply({"encoder": {"replicas": 0}, "prefill": {"replicas": 0}}).returncode == 0
        before, since = operator.pids(), operator.split.status()["events"][-1]["id"]
        with operator.under_load():
            change = {"engine": {"max_logprobs": 9}, "decode": {"engine": flaky_engine.ENGINE}, "canary_timeout_s": 300}
            result = operator.apply(change)
            assert result.returncode == 1 and "crashes of the new decode workers" in result.stderr
            operator.wait_until_ready()
        events = [
            event["kind"] for event in operator.split.status()["events"] if event["id"] > since and event["worker"]
        ]
        assert events[:3] == ["start", "death", "start"] and operator.pids() == before

    def test_an_apply_keeps_an_application_that_is_deployed_beside_it(self, operator):
        other = {"name": "other", "import_path": "tests.support.stub_application:app", "route_prefix": "/other"}
        config = operator.serve_config
        operator.cluster.deploy(config | {"applications": [*config["applications"], other]})
        eventually(lambda: operator.split.http.get("/other").status_code == 200, 120, 0.5)
        assert operator.apply({"limits": {"sequences": 66}}).returncode == 0

        def recorded():
            return "66" in str(operator.cluster.applications()["epd"]["deployed_app_config"]["deployments"])

        eventually(recorded, period=0.5)
        assert operator.cluster.applications()["other"]["status"] == "RUNNING"


def test_deleting_the_application_in_the_middle_of_an_update_leaves_nothing(cluster):
    with cluster.split(checkpoint("qwen_vl"), **ARGS) as split:
        Operator(cluster, split).deploy({"engine": {"max_model_len": 512}}, wait=False)
        eventually(lambda: any(w["state"] == "loading" for w in split.status()["workers"]), 120)
        assert "epd/janitor" in cluster.leftovers()
    alive = [a["class_name"] for a in cluster.listing("actors") if a["state"] != "DEAD"]
    assert set(alive) <= {"ServeController", "ProxyActor"} and cluster.leftovers() == []
