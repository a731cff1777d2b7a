"""What the Helm chart renders, and which values it refuses."""

import json
import os
import re
import shlex
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from ray_epd.app.cli import doctor, doctor_ingress
from ray_epd.configs import haproxy
from tests.kubernetes.tools import CHART, EXAMPLES, render, run, template
from tests.vendors import models

pytestmark = pytest.mark.ci
each_example = pytest.mark.parametrize("example", EXAMPLES)
GROUP = {"name": "gpu", "accelerator": "nvidia", "replicas": 3, "devices": 1, "cpu": 8, "memory": "64Gi"}
GATEWAY_WITH_A_TYPO = {"name": "gateway", "import_path": "ray_epd.app:gateway", "args": {"applications": {"typo": 1}}}
APPLICATION = {"name": "epd", "import_path": "ray_epd.app:build", "args": {"model": "any"}}
KEYS = ("VLLM_API_KEY", "EPD_ADMIN_KEY", "EPD_READ_KEY")
SECRET = {name: f"sk-{name}" for name in (*KEYS, "SEARCH_KEY", "SUPPORT_KEY")}


def service(example="default", **values):
    return render(example, **values)["RayService"]["spec"]


def groups(spec):
    cluster = spec["rayClusterConfig"]
    return {"head": cluster["headGroupSpec"]} | {group["groupName"]: group for group in cluster["workerGroupSpecs"]}


def container(group):
    return group["template"]["spec"]["containers"][0]


def variables(group):
    return {variable["name"]: variable.get("value") for variable in container(group)["env"]}


def ray_nodes(spec):
    """The resources with which KubeRay would start each pod's Ray."""
    for group in groups(spec).values():
        limits, parameters = container(group)["resources"]["limits"], group["rayStartParams"]
        size, unit = re.fullmatch(r"(\d+)([GT])i", limits["memory"]).groups()
        node = {"CPU": int(parameters.get("num-cpus", limits["cpu"])), "memory": int(size) << {"G": 30, "T": 40}[unit]}
        (custom,) = shlex.split(parameters.get("resources", "{}"))
        yield from [node | {"GPU": int(limits.get("nvidia.com/gpu", 0))} | json.loads(custom)] * group.get(
            "replicas", 1
        )


@each_example
def test_helm_finds_no_fault(example):
    assert "0 chart(s) failed" in run("helm", "lint", "--strict", CHART, "--values", EXAMPLES[example])


@each_example
def test_epd_doctor_passes_the_serve_config_on_the_charts_pods(example, tmp_path, monkeypatch):
    """The cluster's answers come from the rendered pods. The `full` test below has vLLM check the arguments."""
    spec = service(example)
    (path := tmp_path / "config.yaml").write_text(spec["serveConfigV2"])
    for name, value in (SECRET | {"RAY_ADDRESS": "epd-head-svc:6379"}).items():
        monkeypatch.setenv(name, value)
    nodes, environment = json.dumps(list(ray_nodes(spec))), json.dumps(variables(groups(spec)["proxy"]))
    monkeypatch.setattr(doctor, "python", lambda code: (True, nodes if "ray.nodes" in code else "1"))
    monkeypatch.setattr(doctor_ingress, "python", lambda _: (True, environment))
    monkeypatch.setattr(doctor, "by_vllm", lambda *_, **__: ())
    monkeypatch.setattr(doctor.rdma, "trial", lambda *_: None)
    found = [each for each in doctor.findings(path) if each.topic in ("config", "gateway", "fit", "memory", "ingress")]
    assert [each for each in found if each.level != "ok"] == []
    assert {"config", "fit", "ingress"} <= {each.topic for each in found}


@pytest.mark.full
@each_example
def test_the_real_epd_doctor_misses_only_the_hardware(example, tmp_path):
    config = yaml.safe_load(service(example)["serveConfigV2"])
    served = [each["args"] for each in config["applications"] if "model" in each["args"]]
    for args in served:  # a folder with the model's config.json, so that no hub is needed
        args["model"] = str(models.folder(args["model"], tmp_path))
    (path := tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    command = [Path(sys.executable).with_name("epd"), "doctor", path]
    said = subprocess.run(command, env=os.environ | SECRET, capture_output=True, text=True, check=False).stdout
    problems = set(re.findall(r"^PROBLEM +([^:]+):", said, re.MULTILINE))
    assert problems <= {"devices", "fit", "RDMA", "shared memory"}, said
    assert said.count("takes each role's arguments") == len(served), said


@each_example
def test_other_pods_reach_only_ports_that_take_a_key_or_a_token(example):
    spec, policy = service(example), render(example)["NetworkPolicy"]["spec"]
    assert spec["rayClusterConfig"]["authOptions"] == {"mode": "token"}
    ours = policy["podSelector"]["matchLabels"]
    for group in groups(spec).values():
        assert ours.items() <= group["template"]["metadata"]["labels"].items()
        required = [each["valueFrom"]["secretKeyRef"] for each in container(group)["env"] if "valueFrom" in each]
        assert required == [{"name": "epd", "key": key} for key in KEYS]
    own, *others = policy["ingress"]
    assert policy["policyTypes"] == ["Ingress"] and own == {"from": [{"podSelector": {"matchLabels": ours}}]}
    assert [(rule["ports"], "from" in rule) for rule in others] == [([{"port": 8000}], False), ([{"port": 8265}], True)]


def test_every_pod_has_this_ray_and_the_variables_for_haproxy():
    wanted = haproxy.settings() | {haproxy.SWITCH: "1", haproxy.BINARY: f"/usr/local/bin/{haproxy.COMMAND}"}
    assert all(wanted.items() <= variables(group).items() for group in groups(service()).values())
    assert service()["rayClusterConfig"]["rayVersion"].split(".")[:2] == metadata.version("ray").split(".")[:2]


def test_the_service_leads_to_the_proxy_pods_alone():
    spec = service("two-models")
    (port,) = spec["serveService"]["spec"]["ports"]
    named = {name: [each["name"] for each in container(group).get("ports", ())] for name, group in groups(spec).items()}
    assert [name for name, ports in named.items() if port["targetPort"] in ports] == ["head", "proxy"]
    assert spec["excludeHeadPodFromServeSvc"]


def test_deployments_keep_their_own_options_and_move_to_the_proxy_pods(monkeypatch):
    from ray_epd.app import build, deployments, gateway

    declared = {}

    def declare(_, name, ray_actor_options, **__):
        declared[name] = {key: ray_actor_options[key] for key in ray_actor_options.keys() - deployments.OFF_SPOT_NODES}
        return SimpleNamespace(bind=lambda *_: None)

    context = SimpleNamespace(runtime_env={})
    monkeypatch.setattr(
        deployments, "ray", SimpleNamespace(is_initialized=lambda: 1, get_runtime_context=lambda: context)
    )
    monkeypatch.setattr(
        deployments, "serve", SimpleNamespace(deployment=declare, ingress=lambda: id, Application=object)
    )
    monkeypatch.setattr(deployments, "check_libraries", lambda **_: None)
    build({"model": "any"})
    gateway({"applications": ["vlm"]})
    spec = service("two-models")
    vlm, _, front = yaml.safe_load(spec["serveConfigV2"])["applications"]
    rendered = {each["name"]: each["ray_actor_options"] for each in vlm["deployments"] + front["deployments"]}
    there = {"label_selector": groups(spec)["proxy"]["labels"]}
    assert rendered == {name: options | there for name, options in declared.items()}
    assert front["deployments"][0]["num_replicas"] == 2  # from the values


@pytest.mark.parametrize("seconds", [0, 900])
def test_a_pod_outlasts_its_drain(seconds):
    spec = service(proxy={"drainSeconds": seconds})
    drains = {name: int(variables(g)["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"]) for name, g in groups(spec).items()}
    assert drains["proxy"] == spec["rayClusterDeletionDelaySeconds"] == seconds
    for name, group in groups(spec).items():
        assert group["template"]["spec"]["terminationGracePeriodSeconds"] > drains[name]


def test_a_change_of_the_applications_keeps_the_cluster():
    """KubeRay starts a second cluster, with as many devices, for any change of the pods."""
    applications = yaml.safe_load(EXAMPLES["two-models"].read_text())["applications"]
    assert service(applications=applications)["rayClusterConfig"] == service()["rayClusterConfig"]


def test_rdma_and_the_disk_cache_reach_only_pods_with_devices():
    objects = render("rdma")
    for name, group in groups(objects["RayService"]["spec"]).items():
        ray, volumes = container(group), {each["name"]: each for each in group["template"]["spec"]["volumes"]}
        assert [mount["name"] for mount in ray["volumeMounts"]] == list(volumes)
        claim = volumes["cache"]["persistentVolumeClaim"]["claimName"]
        assert claim == objects["PersistentVolumeClaim"]["metadata"]["name"]
        has_rdma = "rdma/rdma_shared_device_a" in ray["resources"]["limits"]
        assert has_rdma == ("IPC_LOCK" in str(ray)) == ("disk-cache" in volumes) == (name == "h100")


@pytest.mark.parametrize(
    ("example", "keys"),
    [("default", set()), ("rdma", {"redisAddress", "redisPassword"}), ("ascend", {"backend", "storage"})],
)
def test_the_head_keeps_its_state_where_the_values_say(example, keys):
    assert set(service(example)["rayClusterConfig"].get("gcsFaultToleranceOptions", ())) == keys


def test_each_model_is_scraped_once_and_the_gateway_never():
    objects = render("two-models", monitoring={"podMonitor": True, "alerts": True, "dashboard": True})
    monitor = objects["PodMonitor"]["spec"]
    assert monitor["selector"]["matchLabels"] == {"ray-epd/service": "epd", "ray.io/node-type": "head"}
    assert [endpoint["path"] for endpoint in monitor["podMetricsEndpoints"]] == ["/vlm/metrics", "/ocr/metrics"]
    assert objects["PrometheusRule"]["spec"] == yaml.safe_load((CHART / "monitoring/alerts.yaml").read_text())
    assert objects["ConfigMap"]["data"] == {"ray-epd.json": (CHART / "monitoring/dashboard.json").read_text()}


@pytest.mark.parametrize("text", ["0123", "no", "a: b # c", "{{ .Release }}", "two\n---\n  lines\n", "\"'\\ 配置"])
def test_text_stays_text_and_numbers_stay_whole(text):
    args = {"model": text, "engine": {"kv_cache_memory_bytes": 1 << 36}, "placement_timeout_s": 5}
    group = GROUP | {"name": "123", "nodeSelector": {"pool": text}, "annotations": {"note": text}}
    values = {"image": text, "secretName": text, "env": {"HF_HOME": text}, "workerGroups": [group]}
    spec = service(applications=[APPLICATION | {"name": "007", "args": args}], **values)
    (application,), pods = yaml.safe_load(spec["serveConfigV2"])["applications"], groups(spec)["123"]
    assert (application["name"], application["args"]) == ("007", args) and str(1 << 36) in spec["serveConfigV2"]
    assert container(pods)["image"] == container(pods)["envFrom"][0]["secretRef"]["name"] == text
    assert variables(pods)["HF_HOME"] == pods["template"]["spec"]["nodeSelector"]["pool"] == text
    assert pods["template"]["metadata"]["annotations"] == {"note": text}


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"proxies": {"replicas": 2}}, "proxies"),
        ({"proxy": {"replicas": 0}}, "proxy.replicas"),
        ({"proxy": {"memory": 32}}, "proxy.memory"),
        ({"env": {"NCCL_DEBUG": 1}}, "NCCL_DEBUG"),
        ({"env": {"VLLM_API_KEY": "in the open"}}, "VLLM_API_KEY"),
        ({"cache": {"size": "1Ti", "claimName": "models"}}, "cache"),
        ({"head": {"faultTolerance": {"backend": "redis"}}}, "redisAddress"),
        ({"head": {"faultTolerance": {"redisAddress": "redis:6379"}}}, "backend"),
        ({"workerGroups": [GROUP | {"accelerator": "amd"}]}, "accelerator"),
        ({"workerGroups": [GROUP | {"acceleratorType": "H100'; x"}]}, "acceleratorType"),
        ({"workerGroups": [GROUP | {"maxReplicas": 2}]}, "maxReplicas below"),
        ({"workerGroups": [GROUP | {"name": "proxy"}]}, "'proxy' is taken"),
        ({"workerGroups": [GROUP, GROUP | {"name": "npu", "accelerator": "ascend"}]}, "one release for each"),
        ({"applications": []}, "applications"),
        ({"applications": [APPLICATION | {"args": {}}]}, "model"),
        ({"applications": [APPLICATION | {"route_prefix": "vlm/"}]}, "route_prefix"),
        ({"applications": [APPLICATION, APPLICATION | {"name": "ocr"}]}, "'ocr' needs .* a route_prefix of its own"),
        ({"applications": [APPLICATION | {"args": {"model": "m", "disk_cache": {"path": "/mnt"}}}]}, "/disk-cache"),
        ({"applications": [APPLICATION | {"route_prefix": "/m"}, GATEWAY_WITH_A_TYPO]}, "the gateway lists 'typo'"),
        ({"release": "a" * 48}, "at most 47"),
    ],
)
def test_bad_values_are_refused_by_name(values, words):
    with pytest.raises(AssertionError, match=f"(?s)Error: .*{words}"):
        template(**values)
