"""The shortest update of real engines, for CI. `tests/updates` has the others."""

import pytest

from ray_epd.configs.schema import LimitsConfig
from tests.driving.conftest import KEY
from tests.support.updating import Operator

pytestmark = pytest.mark.ci


def test_a_limit_changes_on_every_proxy_and_restarts_nothing(cluster, split):
    operator, usual = Operator(cluster, split, KEY), LimitsConfig().sequences
    before, change = operator.pids(), {"limits": {"sequences": 77}}
    assert "limits.sequences" in operator.apply(change, "--dry-run").stdout
    assert operator.apply({"limits": {"sequenses": 77}}).returncode == 1
    with operator.under_load():
        assert operator.apply(change).returncode == 0
    for _ in range(8):
        assert "which is 77" in split.http.post("/v1/completions", json={"prompt": "a", "n": 100}).text
    assert operator.apply({"limits": {"sequences": usual}}).returncode == 0
    assert operator.pids() == before and split.status()["state"] == "ready"
