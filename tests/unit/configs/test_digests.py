"""What each change of a config restarts, and what it leaves valid."""

import pytest

from ray_epd.configs import digests
from ray_epd.configs.errors import DeploymentError
from ray_epd.configs.schema import ROLES, parse

ALL_ROLES = set(ROLES)
OTHER_WEIGHTS = ALL_ROLES | {"proxies", "embeddings", "prefixes", "pairs"}
MIXED, FP8, NO_WINDOW = {"allow_mixed_weights": True}, {"quantization": "fp8"}, {"disable_sliding_window": True}


def facets(args, runtime_env):
    config = parse({"model": "m"} | args)
    return {role: digests.settings(config, role, runtime_env) for role in ROLES} | {
        "proxies": digests.api(config, digests.digest(runtime_env)),
        "embeddings": digests.embeddings(config),
        "prefixes": digests.kv_values(config, "decode"),
        "pairs": digests.handoff(config, runtime_env),
        "adapters": digests.base(config),
    }


@pytest.mark.parametrize(
    ("args", "runtime_env", "expected"),
    [
        ({"limits": {"requests": 5}, "routing": {"split": "never"}, "decode": {"replicas": 3}}, {}, set()),
        ({"decode": {"engine": {"max_num_seqs": 64}}}, {}, {"decode"}),
        ({"api": {"response_role": "model"}}, {}, {"proxies"}),
        ({"encoder": {"engine": {"load_format": "safetensors"}}}, {}, {"encoder"}),
        (MIXED | {"encoder": {"engine": FP8}}, {}, {"encoder", "embeddings", "proxies"}),
        ({"encoder": {"engine": {"mm_encoder_attn_dtype": "fp8"}}}, {}, {"encoder", "embeddings", "proxies"}),
        (MIXED | {"decode": {"engine": FP8}}, {}, {"decode", "prefixes", "proxies"}),
        ({role: {"engine": FP8} for role in ROLES}, {}, OTHER_WEIGHTS),
        ({role: {"engine": NO_WINDOW} for role in ROLES[1:]}, {}, {*ROLES[1:], "proxies", "prefixes", "pairs"}),
        ({"engine": {"model_loader_extra_config": {"num_threads": 8}}}, {}, ALL_ROLES | {"proxies"}),
        ({"engine": {"model_loader_extra_config": '{"num_threads": 8}'}}, {}, ALL_ROLES | {"proxies"}),
        ({"engine": {"model_loader_extra_config": {"tensorizer_uri": "/b"}}}, {}, OTHER_WEIGHTS),
        ({"engine": {"model_impl": "transformers"}}, {}, OTHER_WEIGHTS),
        ({"engine": {"max_logprobs": 40}}, {}, ALL_ROLES | {"proxies", "pairs"}),
        ({"engine": {"max_model_len": 99}}, {}, ALL_ROLES | {"proxies", "pairs", "prefixes"}),
        ({"engine": {"quantization": "fp8"}}, {}, OTHER_WEIGHTS),
        ({"engine": {"load_format": "dummy"}}, {}, OTHER_WEIGHTS),
        ({"engine": {"revision": "v2"}}, {}, OTHER_WEIGHTS | {"adapters"}),
        ({"model": "other"}, {}, OTHER_WEIGHTS | {"adapters"}),
        ({}, {"env_vars": {"VLLM_API_KEY": "k"}}, {"proxies"}),
        ({}, {"pip": ["vllm"]}, ALL_ROLES | {"proxies", "pairs"}),
    ],
)
def test_a_change_touches_only_what_it_must(args, runtime_env, expected):
    before, after = facets({}, {}), facets(args, runtime_env)
    assert {name for name in before if before[name] != after[name]} == expected


@pytest.mark.parametrize("engine", [FP8, NO_WINDOW, {"load_format": "dummy"}, {"model_impl": "transformers"}])
def test_roles_whose_weights_differ_must_be_asked_for(engine):
    args = {"model": "m", "decode": {"engine": engine}}
    with pytest.raises(DeploymentError, match=rf"{next(iter(engine))}: the roles disagree .*allow_mixed_weights"):
        parse(args)
    parse(args | MIXED)
    parse(args | {"encoder": {"replicas": 0}, "prefill": {"replicas": 0}})
