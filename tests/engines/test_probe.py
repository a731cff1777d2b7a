"""A worker that cannot handle an image is never ready."""

import os
import signal

import pytest

from ray_epd.configs.errors import DeploymentError
from tests.support.broken_encoder import ENGINE
from tests.support.checkpoints import checkpoint
from tests.support.sabotage import sabotage
from tests.support.servers import AS_ON_ACCELERATORS, CPU_FLAGS, eventually

DIED = r"it cannot encode .*: its engine has died \(AttributeError: 'int' object has no attribute 'type'\)"


def start(cluster, **args):
    return cluster.split(checkpoint("qwen_vl"), engine=CPU_FLAGS | ENGINE, prefill={"replicas": 0}, **args)


@pytest.mark.parametrize(
    ("how", "args", "expected"),
    [
        pytest.param("encoder-dies", {}, rf"encoder-0-\w+: {DIED}", marks=pytest.mark.ci),
        *(
            pytest.param(*case, marks=pytest.mark.full)
            for case in [
                ("encoder-dies", {"environment": AS_ON_ACCELERATORS}, rf"encoder-0-\w+: {DIED}"),
                ("encoder-dies", {"encoder": {"replicas": 0}}, rf"decode-0-\w+: {DIED}"),
                ("load-dies", {}, r"decode-0-\w+: it cannot load an embedding: .*the upload failed"),
            ]
        ),
    ],
)
def test_the_deployment_fails_and_names_the_worker_and_the_cause(cluster, how, args, expected):
    with sabotage(cluster, how), pytest.raises(DeploymentError, match=expected), start(cluster, **args):
        pass


@pytest.mark.full
def test_a_replacement_is_ready_only_once_it_works(cluster):
    def encoder_has(state, error=""):
        return any(w["state"] == state and error in (w.get("error") or "") for w in server.workers("encoder"))

    with start(cluster) as server:
        assert [pool["bytes_used"] for pool in server.status()["connectors"]] == [0]
        server.wait_until_idle()
        for how, cause in {"encoder-keeps-it": "no rank has the embedding", "encoder-overflows": "not finite"}.items():
            with sabotage(cluster, how):
                if how == "encoder-keeps-it":
                    os.kill(server.workers("encoder")[0]["pid"], signal.SIGKILL)
                eventually(lambda cause=cause: encoder_has("failed", cause), timeout=120)
        eventually(lambda: encoder_has("ready"), timeout=120)
