"""Deployments that cannot work say why, in `serve status`, and leave nothing behind."""

import pytest

from ray_epd.configs.errors import DeploymentError
from tests.support.checkpoints import checkpoint

ALONE = {"encoder": {"replicas": 0}, "prefill": {"replicas": 0}}


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.full)


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        ({"decod": {}}, "decod: unknown key; the nearest valid one is 'decode'"),
        ({"device": "cuda", "placement_timeout_s": 1}, "too small: .*the workers need 3 GPU and the cluster has 0 GPU"),
        slow(ALONE | {"start_timeout_s": 4}, "still starting after 4 s"),
        slow(ALONE | {"engine": {"dtype": "float33"}}, r"engine\.dtype: invalid choice: 'float33'"),
        slow(ALONE | {"model": "/no/such/folder"}, "vLLM refuses model '/no/such/folder'"),
        slow(ALONE | {"engine": {"kv_cache_memory_bytes": "1MiB"}}, r"engine\.max_model_len: .* of KV cache"),
        slow(ALONE | {"api": {"enable_auto_tool_choice": True, "tool_call_parser": "nil"}}, "has no parser 'nil'"),
    ],
)
def test_the_reason_is_given(cluster, args, expected):
    with (
        pytest.raises(DeploymentError, match=expected) as refusal,
        cluster.split(**{"model": checkpoint("llama")} | args),
    ):
        pass
    assert len(str(refusal.value).splitlines()) <= 4
