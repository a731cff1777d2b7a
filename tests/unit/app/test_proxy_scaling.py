from types import SimpleNamespace

import pytest
from ray.serve.config import AutoscalingConfig

from ray_epd.app import proxy_scaling
from ray_epd.configs import digests
from ray_epd.configs.errors import DeploymentError
from ray_epd.configs.schema import parse


def config(**proxy):
    return parse({"model": "any", "proxy": proxy})


@pytest.mark.parametrize(("cores", "wanted"), [([], 3), ([0.01] * 3, 1), ([0.5] * 3, 3), ([1.0, 1.0, 0.9], 5)])
def test_the_replicas_follow_their_cpu_time(cores, wanted):
    context = SimpleNamespace(aggregated_metrics={"cores": dict(enumerate(cores))}, target_num_replicas=3)
    assert proxy_scaling.policy(context) == (wanted, {})


def test_serve_scales_only_between_different_bounds():
    assert proxy_scaling.options(config(replicas=2, max_replicas=2).proxy) == {"num_replicas": 2}
    scaling = AutoscalingConfig(**proxy_scaling.options(config(replicas=2, max_replicas=5).proxy)["autoscaling_config"])
    assert (scaling.min_replicas, scaling.max_replicas, scaling.policy.is_default_policy_function()) == (2, 5, False)
    with pytest.raises(DeploymentError, match="at least `replicas`, which is 3"):
        config(replicas=3, max_replicas=2)


def test_only_new_bounds_need_new_proxies():
    one, two, up_to_3, up_to_4 = (
        digests.api(config(**proxy), "") for proxy in ({}, {"replicas": 2}, {"max_replicas": 3}, {"max_replicas": 4})
    )
    assert one == two and len({one, up_to_3, up_to_4}) == 3
