"""What each change of a config restarts, and what it leaves valid."""

import pytest

from ray_epd.configs import digests
from ray_epd.configs.schema import ROLES, parse

ALL_ROLES = set(ROLES)
OTHER_WEIGHTS = ALL_ROLES | {"proxies", "embeddings", "prefixes", "pairs"}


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
        ({"encoder": {"engine": {"quantization": "fp8"}}}, {}, {"encoder", "embeddings", "proxies"}),
        ({"encoder": {"engine": {"mm_encoder_attn_dtype": "fp8"}}}, {}, {"encoder", "embeddings", "proxies"}),
        ({"decode": {"engine": {"quantization": "fp8"}}}, {}, {"decode", "prefixes", "proxies"}),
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
