"""Two real models behind a gateway, with one worker each. Both also have the name `shared`, which makes a canary."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import yaml

from ray_epd.app.client import deploy
from ray_epd.app.client.local_cluster import HOST
from ray_epd.configs.file import IMPORT_PATH
from ray_epd.configs.platform.gateway import GATEWAY_IMPORT_PATH
from tests.support.checkpoints import checkpoint
from tests.support.sabotage import ENGINE, sabotage
from tests.support.servers import CPU_FLAGS, Cluster, Server, Split, eventually
from tests.support.traffic import go_on, steady

pytestmark = [pytest.mark.full, pytest.mark.timeout(1800)]
KEY = "key-of-both"
MODELS = {"first": "llama", "second": "sliding_window"}
ENDLESS = {"prompt": "Once", "max_tokens": 900, "extra_body": {"ignore_eos": True}}


class Platform:
    def __init__(self, cluster):
        self.cluster, url = cluster, f"http://{HOST}:{cluster.port}"
        self.gateway = Server(url, None, KEY)
        self.own = {name: Split(f"{url}/{name}", name, KEY) for name in MODELS}
        self.entries = {name: self._entry(name) for name in MODELS}
        shares = {"applications": {"first": 9, "second": 1}}
        self.entries["gateway"] = {"name": "gateway", "import_path": GATEWAY_IMPORT_PATH, "args": shares}
        self.config = deploy.serve_config({}, cluster.port) | {"applications": list(self.entries.values())}

    @staticmethod
    def _entry(name):
        args = {
            "model": str(checkpoint(MODELS[name])),
            "engine": CPU_FLAGS | ENGINE | {"served_model_name": [name, "shared"]},
            "api": {"api_key": KEY},
            "encoder": {"replicas": 0},
            "prefill": {"replicas": 0},
            "transfer": {"pool_size": "64MiB"},
            "canary_timeout_s": 0,
        }
        return {"name": name, "route_prefix": f"/{name}", "import_path": IMPORT_PATH, "args": args}

    def is_ready(self):
        applications = self.cluster.applications()
        statuses = [application["status"] for application in applications.values()]
        assert "DEPLOY_FAILED" not in statuses, applications
        return statuses == ["RUNNING"] * 3 and all(own.healthy() for own in self.own.values())

    def pids(self, *names):
        return {worker["pid"] for name in names or MODELS for worker in self.own[name].status()["workers"]}

    def gateways(self):
        return {p for p, title in self.cluster.titles().items() if title.startswith("ray::ServeReplica:gateway:")}

    def side(self, messages):
        """Returns the application that answers this chat with the shared model, by which one has its trace."""
        answer = self.gateway.openai.chat.completions.create(model="shared", messages=messages, max_tokens=1)
        trace = f"/epd/requests/{answer.id}"
        (name,) = [name for name, own in self.own.items() if own.http.get(trace).status_code == 200]
        return name


@pytest.fixture(scope="module")
def platform(request):
    with Cluster("--num-cpus=8", session=request.session) as cluster:
        platform = Platform(cluster)
        cluster.deploy(platform.config)
        eventually(platform.is_ready, 900, 1)
        yield platform


def answer(server, model, stream=False):
    options = {"model": model, "prompt": "Once upon a time", "max_tokens": 8, "temperature": 0, "stream": stream}
    result = server.openai.completions.create(**options, extra_body={"ignore_eos": True})
    return "".join(chunk.choices[0].text for chunk in (result if stream else [result]))


def question(number):
    return [{"role": "system", "content": "Be brief."}, {"role": "user", "content": f"Question {number}"}]


def test_both_models_answer_at_one_url_as_at_their_own(platform):
    expected = {name: answer(own, name) for name, own in platform.own.items()}
    assert len(set(expected.values())) == 2
    for stream in (False, True):
        assert {name: answer(platform.gateway, name, stream) for name in MODELS} == expected
    assert {model.id for model in platform.gateway.openai.models.list()} == {*MODELS, "shared"}


@pytest.mark.parametrize(
    ("status", "body", "headers"),
    [
        (404, {"model": "other"}, {}),
        (400, {"model": "first", "temperature": -1}, {}),
        (401, {"model": "other"}, {"Authorization": "Bearer wrong"}),
    ],
)
def test_errors_are_the_applications_own(platform, status, body, headers):
    request = {"json": {"prompt": "a"} | body, "headers": {"X-Request-Id": "mine"} | headers}
    direct, relayed = (s.http.post("/v1/completions", **request) for s in (platform.own["first"], platform.gateway))
    assert (relayed.status_code, relayed.json(), relayed.headers["x-request-id"]) == (status, direct.json(), "mine")


def test_a_client_that_leaves_frees_the_worker(platform):
    own = platform.own["first"]
    with sabotage(platform.cluster, "slow"):
        with platform.gateway.openai.completions.create(model="first", stream=True, **ENDLESS) as stream:
            response_id = next(stream).id
            eventually(own.holdings)
        own.wait_until_idle()
    trace = own.trace(response_id)
    assert trace["outcome"] == "abandoned" and trace["output_tokens"] < ENDLESS["max_tokens"]


def test_a_canary_gets_its_share_of_the_conversations_and_keeps_them(platform):
    later = [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": "Why?"}]
    with ThreadPoolExecutor(8) as threads:
        sides = list(threads.map(platform.side, map(question, range(300))))
        assert sides.count("second") / 300 == pytest.approx(0.1, abs=0.04)
        assert list(threads.map(platform.side, (question(n) + later for n in range(100)))) == sides[:100]


def test_new_shares_restart_no_worker_and_cut_no_stream(platform):
    pids, old_gateways = platform.pids(), platform.gateways()
    options = {"model": "first", "stream": True, "stream_options": {"include_usage": True}, **ENDLESS}
    with sabotage(platform.cluster, "stall-decode") as stall, ThreadPoolExecutor(1) as thread:
        chunks = thread.submit(lambda: list(platform.gateway.openai.completions.create(**options)))
        eventually((platform.cluster.home / "stalled-decode").exists)
        platform.entries["gateway"]["args"]["applications"] = {"first": 1, "second": 1}
        platform.cluster.deploy(platform.config)

        def is_retiring():
            deployments = platform.cluster.applications()["gateway"]["deployments"]  # none while Serve builds it
            return any(replica["state"] == "STOPPING" for one in deployments.values() for replica in one["replicas"])

        try:
            eventually(is_retiring, 120, 0.5)
        finally:
            stall.unlink()
        assert chunks.result()[-1].usage.completion_tokens == ENDLESS["max_tokens"]
    eventually(lambda: not old_gateways & platform.gateways(), 60, 0.5)
    assert 12 <= [platform.side(question(number)) for number in range(40)].count("second") <= 28
    assert platform.pids() == pids


def test_one_applications_update_and_death_cost_the_other_no_request(platform):
    expected, untouched, before = (
        answer(platform.own["first"], "first"),
        platform.pids("first"),
        platform.pids("second"),
    )
    platform.entries["second"]["args"]["decode"] = {"engine": {"max_num_seqs": 7}}
    (path := platform.cluster.home / "applied.yaml").write_text(yaml.safe_dump(platform.config))
    command = [Path(sys.executable).parent / "epd", "apply", path, "--app", "second", "--url", platform.gateway.url]
    environment = platform.cluster.environment | {"VLLM_API_KEY": KEY}

    def ask(_):
        assert answer(platform.gateway, "first", stream=True) == expected

    with (
        sabotage(platform.cluster, "slow"),
        steady(ask, clients=1) as answers,
    ):  # slow, to leave the cores to the update
        go_on(answers, 2)
        applied = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
        assert applied.returncode == 0, applied.stdout + applied.stderr
        eventually(lambda: not before & platform.pids("second"), 120, 0.5)

        for pid in platform.pids("second"):
            with suppress(psutil.NoSuchProcess):
                psutil.Process(pid).kill()
        eventually(lambda: not platform.own["second"].healthy())
        down = {"model": "second", "prompt": "a", "max_tokens": 1}
        go_on(answers, 12)  # which takes longer than the gateway does to notice
        if not platform.own["second"].healthy():
            assert platform.gateway.http.post("/v1/completions", json=down).status_code == 503
        eventually(platform.own["second"].healthy, 600, 1)
        go_on(answers, 2)
    assert platform.pids("first") == untouched
    assert answer(platform.gateway, "second") == answer(platform.own["second"], "second")
