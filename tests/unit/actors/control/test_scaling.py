import random
from collections import Counter

import pytest

from ray_epd.actors.control import scaling
from ray_epd.configs.errors import DeploymentError
from ray_epd.configs.schema import ROLES, parse


def test_a_plan_reaches_the_numbers_and_disturbs_as_little_as_it_can():
    rng = random.Random(0)
    for _ in range(2000):
        workers = [(rng.choice(ROLES), rng.random() < 0.8) for _ in range(rng.randrange(9))]
        wanted, may_relabel = {role: rng.randrange(4) for role in ROLES}, rng.random() < 0.5
        plan = scaling.plan(workers, wanted, may_relabel)
        assert Counter([*filter(None, plan.roles), *plan.new]) == +Counter(wanted)
        fates = list(zip(workers, plan.roles, strict=True))
        for role in ROLES:
            assert fates.count(((role, True), role)) == min(wanted[role], workers.count((role, True)))
        for (role, ready), becomes in fates:
            if becomes not in (None, role):
                assert may_relabel and ready and {role, becomes} == {"prefill", "decode"}
            elif becomes is None and may_relabel and ready:
                assert scaling.PARTNER.get(role) not in plan.new


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        ({}, True),
        ({"engine": {"max_num_seqs": 8}, "decode": {"replicas": 3, "engine": {"max-num-seqs": 8}}}, True),
        ({"decode": {"engine": {"max_num_seqs": 8}}}, False),
        ({"device": "cuda"}, True),
        ({"device": "npu"}, False),
        ({"prefill": {"accelerator_type": "H100"}}, False),
        ({"transfer": {"backend": "vllm", "connector": {"kv_connector": "NixlConnector"}}}, False),
    ],
)
def test_only_equal_workers_are_relabelled(args, expected):
    assert scaling.relabels(parse({"model": "m"} | args)) == expected


@pytest.mark.parametrize(
    ("args", "takes_media", "expected"),
    [
        ({}, False, "encoder: the model takes no media"),
        ({"prefill": {"replicas": 0}}, True, "prefill: decode was started without a KV connector"),
        ({"encoder": {"replicas": 0, "engine": {"dtype": "half"}}}, True, "dtype: the roles disagree"),
    ],
)
def test_workers_that_could_not_join_are_refused(args, takes_media, expected):
    with pytest.raises(DeploymentError, match=expected):
        scaling.check(parse({"model": "m"} | args), dict.fromkeys(ROLES, 1), takes_media)
