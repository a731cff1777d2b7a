from pathlib import Path

import pytest
import yaml

from ray_epd.app import build
from ray_epd.configs.errors import DeploymentError
from ray_epd.configs.schema import parse

ROOT = Path(__file__).parents[3]


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        ({"decoder": {}}, "decoder: unknown key; the nearest valid one is 'decode'"),
        ({"prefill": {"replica": 2}}, "prefill.replica: unknown key; the nearest valid one is 'replicas'"),
        (
            {"engine": {"max_modle_len": 8}},
            "engine.max_modle_len: unknown key; the nearest valid one is 'max_model_len'",
        ),
        (
            {"decode": {"engine": {"max_num_seq": 8}}},
            "decode.engine.max_num_seq: unknown key; the nearest valid one is 'max_num_seqs'",
        ),
        ({"api": {"apikey": "k"}}, "api.apikey: unknown key; the nearest valid one is 'api_key'"),
        ({"engine": {"api_key": "k"}}, "engine.api_key: belongs under `api`"),
        ({"api": {"dtype": "half"}}, "api.dtype: belongs under `engine`"),
        ({"api": {"port": 1}}, "api.port: not supported: Ray Serve owns the HTTP server"),
        ({"engine": {"kv_transfer_config": {}}}, "engine.kv_transfer_config: not supported"),
        ({"engine": {"model_share_config": {}}}, "engine.model_share_config: not supported: all workers of a node"),
        ({"model": ""}, "model: required: a hub name or a folder"),
        ({"device": "gpu"}, "device: Input should be 'auto', 'cpu', 'cuda' or 'npu'"),
        ({"decode": {"replicas": 0}}, "decode.replicas: Input should be greater than or equal to 1"),
        ({"transfer": {"pool_size": "lots"}}, "transfer.pool_size: 'lots' is not a size such as 512MiB"),
        (
            {"engine": {"dtype": "bfloat16"}, "prefill": {"engine": {"dtype": "float32"}}},
            "dtype: the roles disagree (encoder has bfloat16, prefill has float32, decode has bfloat16)",
        ),
        (
            {"decode": {"engine": {"block_size": 64}}},
            "block_size: the roles disagree (prefill has the default, decode has 64)",
        ),
    ],
)
def test_a_mistake_is_named_in_one_line(args, expected):
    with pytest.raises(DeploymentError) as refusal:
        parse({"model": "m"} | args)
    _, line = str(refusal.value).splitlines()
    assert line.strip().startswith(expected)


def test_a_store_of_media_that_all_keys_could_read_is_refused():
    with pytest.raises(DeploymentError, match="mm_tensor_refs_config: not with several API keys"):
        parse({"model": "m", "api": {"api_key": ["a", "b"], "mm_tensor_refs_config": "{}"}})


def test_building_the_application_reports_all_mistakes_at_once():
    with pytest.raises(
        DeploymentError, match=r"model: required.*\n  modle: unknown key; the nearest valid one is 'model'"
    ):
        build({"modle": "m"})


def test_sizes_and_spellings():
    config = parse({"model": "m", "engine": {"kv-cache-memory-bytes": "512MiB"}, "transfer": {"pool_size": "1.5 GiB"}})
    assert config.engine == {"kv_cache_memory_bytes": 512 << 20}
    assert config.transfer.pool_size == 3 << 29 and type(config.transfer.pool_size) is int


def test_a_role_overrides_the_shared_engine_arguments():
    config = parse({"model": "m", "engine": {"max_num_seqs": 8, "seed": 1}, "decode": {"engine": {"max_num_seqs": 64}}})
    assert config.engine_of("decode") == {"max_num_seqs": 64, "seed": 1}
    assert config.engine_of("prefill") == {"max_num_seqs": 8, "seed": 1}


def test_a_role_without_workers_disagrees_with_nobody():
    config = parse({"model": "m", "prefill": {"replicas": 0}, "decode": {"engine": {"block_size": 64}}})
    assert config.engine_of("decode") == {"block_size": 64}


@pytest.mark.parametrize(
    "path", [ROOT / "serve_config.yaml", *sorted(ROOT.glob("configs/*.yaml"))], ids=lambda p: p.name
)
def test_ready_deployments_are_valid_and_listen_on_loopback(path):
    from ray.serve.schema import ServeDeploySchema

    deployment = ServeDeploySchema.model_validate(yaml.safe_load(path.read_text()))
    assert deployment.http_options.host == "127.0.0.1"
    assert parse(deployment.applications[0].args).decode.replicas >= 1


@pytest.mark.parametrize(
    ("args", "requests"),
    [
        ({}, 4000),
        ({"proxy": {"replicas": 2}, "limits": {"items": 8}}, 2000),
        ({"proxy": {"replicas": 8}}, 1024),
        ({"limits": {"requests": 1024}}, 1024),
    ],
)
def test_few_proxies_admit_what_a_few_devices_run_at_once(args, requests):
    assert parse({"model": "m", **args}).limits.requests == requests
