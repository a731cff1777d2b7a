"""What a proxy replica says of itself, to Serve and at /health."""

import asyncio
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from ray_epd.app.proxy.http.admin_routes import Routes
from ray_epd.app.proxy.http.proxy import Proxy
from ray_epd.app.proxy.routing.membership import Membership
from ray_epd.configs.errors import DeploymentError
from ray_epd.configs.schema import parse
from ray_epd.connectors import messages as m

DECODE = m.Member(id="decode-0", role="decode", state="ready")


class Replica(Proxy):
    def __init__(self, start_error=None, has_died=False, guarded=False):
        self._config, self._following = parse({"model": "m"}), SimpleNamespace(done=bool)
        self._starting = SimpleNamespace(done=lambda: True, cancelled=bool, exception=lambda: start_error)
        self._membership, self._has_died = Membership(), lambda: has_died
        self._membership.members = m.Members(workers=(DECODE,), started=True, guarded=guarded)
        self._membership.own_problem = self._problem

    def __del__(self):
        """Serve would await the proxy's."""


@pytest.mark.parametrize(
    ("fault", "cause"),
    [({}, None), ({"start_error": OSError("no tokenizer")}, "no tokenizer"), ({"has_died": True}, "output loop")],
)
def test_a_broken_api_layer_fails_both_health_checks(fault, cause):
    replica = Replica(**fault)
    answer = asyncio.run(Routes(replica._membership, None, None, None)._health(None))
    assert answer.status_code == (503 if cause else 200)
    for _ in range(3):  # Serve acts on three failures in a row
        with pytest.raises(DeploymentError, match=cause) if cause else nullcontext():
            asyncio.run(replica.check_health())


@pytest.mark.parametrize("key", ["", "sk-own"])
def test_a_proxy_without_a_key_refuses_a_fleet_that_has_one(monkeypatch, key):
    monkeypatch.setenv("VLLM_API_KEY", key)
    with nullcontext() if key else pytest.raises(DeploymentError, match="would serve anyone"):
        asyncio.run(Replica(guarded=True).check_health())
