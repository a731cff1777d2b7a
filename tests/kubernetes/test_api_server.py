"""A real kube-apiserver validates what the chart renders. It starts no pod.

KUBERAY_CRD is the path of KubeRay's ray.io_rayservices.yaml. MONITORING_CRDS may name a folder with the Prometheus
operator's CRDs for PodMonitor and PrometheusRule. etcd, kube-apiserver and kubectl must be on PATH.
"""

import os
import secrets
from contextlib import suppress

import pytest
import yaml

from tests.kubernetes.tools import EXAMPLES, HOST, free_ports, render, run, server
from tests.support.servers import eventually

KUBERAY_CRD, MONITORING_CRDS = os.environ.get("KUBERAY_CRD"), os.environ.get("MONITORING_CRDS")
pytestmark = [pytest.mark.full, pytest.mark.skipif(not KUBERAY_CRD, reason="KUBERAY_CRD is not set")]


@pytest.fixture(scope="module")
def validate(tmp_path_factory):
    folder, token = tmp_path_factory.mktemp("kubernetes"), secrets.token_hex()
    (clients, peers, port), key = free_ports(3), folder / "key.pem"
    key.write_text(run("openssl", "genrsa", "2048"))
    (folder / "tokens.csv").write_text(f"{token},test,1,system:masters\n")
    (folder / "kubeconfig").touch()  # so that kubectl knows no other cluster
    etcd_url = f"http://{HOST}:{clients}"
    etcd = {"listen-client-urls": etcd_url, "advertise-client-urls": etcd_url}
    etcd |= {"listen-peer-urls": f"http://{HOST}:{peers}", "data-dir": folder / "etcd"}
    api = {"etcd-servers": etcd_url, "bind-address": HOST, "advertise-address": HOST, "secure-port": port}
    api |= {"cert-dir": folder, "token-auth-file": folder / "tokens.csv", "endpoint-reconciler-type": "none"}
    api |= {"service-account-key-file": key, "service-account-signing-key-file": key}
    api |= {"service-account-issuer": "test", "service-cluster-ip-range": "10.0.0.0/24"}
    api |= {"disable-admission-plugins": "ServiceAccount,Priority"}  # no controller makes what they look for
    options = [f"--kubeconfig={folder}/kubeconfig", f"--cache-dir={folder}/cache", f"--server=https://{HOST}:{port}"]
    options += [f"--token={token}", f"--certificate-authority={folder}/apiserver.crt"]

    def kubectl(*arguments, text=None):
        return run("kubectl", *options, *arguments, text=text)

    def validate(objects):
        text = yaml.safe_dump_all(objects)
        return kubectl("create", "--validate=strict", "--dry-run=server", "--warnings-as-errors", "-f", "-", text=text)

    with server("etcd", folder, etcd) as etcd_runs, server("kube-apiserver", folder, api) as api_runs:

        def succeeds(*arguments):
            etcd_runs()
            api_runs()
            with suppress(AssertionError):
                return kubectl(*arguments)

        eventually(lambda: succeeds("get", "namespace", "default"), timeout=120, period=2)
        for path in filter(None, (KUBERAY_CRD, MONITORING_CRDS)):
            kubectl("create", "-f", path)
        # `wait` fails on a CRD that has no conditions yet.
        eventually(lambda: succeeds("wait", "--for=condition=Established", "crd", "--all"), timeout=120, period=1)
        yield validate


def made_by_kuberay(spec):
    """The pods and the Service inside a RayService, which its CRD checks only for their fields' names and types."""
    cluster = spec["rayClusterConfig"]
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        metadata = group["template"]["metadata"] | {"name": group.get("groupName", "head")}
        yield {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": group["template"]["spec"]}
    yield {"apiVersion": "v1", "kind": "Service", **spec["serveService"]}


@pytest.mark.parametrize("example", EXAMPLES)
def test_the_api_server_accepts_every_object(validate, example):
    monitoring = {"podMonitor": bool(MONITORING_CRDS), "alerts": bool(MONITORING_CRDS), "dashboard": True}
    rendered = render(example, monitoring=monitoring)
    objects = [*rendered.values(), *made_by_kuberay(rendered["RayService"]["spec"])]
    assert validate(objects).count("created (server dry run)") == len(objects)


def test_it_would_refuse_a_misspelt_field(validate):
    service = render()["RayService"]
    service["spec"]["rayClusterConfig"]["headGroupSpec"]["template"]["spec"]["volumez"] = []
    with pytest.raises(AssertionError, match=r"unknown field .*volumez"):
        validate([service])
