"""What a worker refuses before it loads weights, by the real vLLM."""

import json
from types import SimpleNamespace

import pytest

from ray_epd.configs.errors import DeploymentError, our_error
from ray_epd.configs.schema import RoleConfig, parse
from ray_epd.connectors.messages import Address
from ray_epd.connectors.messages.plugin_params import Settings

TOKEN_BYTES = 2 * 4 * 2 * 32 * 4  # of the tiny Llama: keys and values, layers, heads, their size, float32
TOOLS = {"enable_auto_tool_choice": True}


def refusal(role="decode", engine=None, **args):
    """The lines of the error, after its heading."""
    from ray_epd.actors.engine import config
    from ray_epd.actors.engine.handoff import OwnHandoff
    from tests.support.checkpoints import checkpoint

    settings = Settings(Address("127.0.0.1", 1, ""), "p2p", "tcp", "get", 1 << 20)  # nothing dials this address
    args = {"model": str(checkpoint("llama")), "engine": {"dtype": "float32"} | (engine or {})} | args
    try:
        config.build(parse(args), role, "cpu", settings, OwnHandoff(settings), 0)
    except DeploymentError as error:
        assert our_error(f"DeploymentError: {error}") == str(error)
        return [line.strip() for line in str(error).splitlines()[1:]]
    return []


def adapter(folder, **config):
    (folder / "adapter_config.json").write_text(json.dumps({"r": 8, "lora_alpha": 8, "target_modules": ["q"]} | config))
    return {"lora_modules": [f"a={folder}"]}


@pytest.mark.ci
def test_all_mistakes_are_named_at_once():
    engine = {"max_model_len": 32768, "kv_cache_memory_bytes": "900TiB", "reasoning_parser": "qwen4"}
    api = {"tool_call_parser": "hermez", "lora_modules": ["a=/no/such"]}
    lines = refusal(engine=engine, api=TOOLS | api, decode={"engine": {"max_num_seqs": "many"}})
    places = [*(f"engine.{key}" for key in engine), *(f"api.{key}" for key in api), "decode.engine.max_num_seqs"]
    assert sorted(line.partition(":")[0] for line in lines) == sorted([*places, "api.lora_modules"])


@pytest.mark.full
@pytest.mark.parametrize(
    ("args", "expected"),
    [
        ({"model": "/no/such/folder"}, "model: there is no folder '/no/such/folder'"),
        ({"model": "/"}, "model: the folder '/' has no config.json"),
        ({"engine": {"tokenizer": "/no/such"}}, "engine.tokenizer: cannot be loaded"),
        ({"engine": {"dtype": "float33"}}, "engine.dtype: invalid choice: 'float33'"),
        ({"engine": {"tp": 3}}, "engine.tensor_parallel_size: Total number of attention heads"),
        ({"engine": {"quantization": "awk"}}, "engine.quantization: "),
        ({"engine": {"kv_cache_memory_bytes": 4095 * TOKEN_BYTES}}, "engine.max_model_len: 4,096 tokens need 8.0 MiB"),
        ({"engine": {"reasoning_parser": "deepseek_r1"}}, "engine.reasoning_parser: "),  # the tokenizer has no <think>
        ({"engine": {"structured_outputs_config.reasoning_parser": "x"}}, "vLLM has no parser 'x'"),
        ({"engine": {"enable_lora": True}, "api": {"lora_modules": ["a=/"]}}, "'a': / has no adapter_config.json"),
        ({"engine": {"enable_lora": True}, "api": {"lora_modules": ["a=no/such/folder"]}}, "is neither a folder nor"),
        ({"api": TOOLS}, "api.enable_auto_tool_choice: --enable-auto-tool-choice requires --tool-call-parser"),
    ],
)
def test_one_mistake_is_one_line(args, expected):
    (line,) = refusal(**args)
    assert expected in line


@pytest.mark.full
@pytest.mark.parametrize(
    "args",
    [
        {"engine": {"kv_cache_memory_bytes": 4096 * TOKEN_BYTES}},
        {"engine": {"kv_cache_memory_bytes": 2048 * TOKEN_BYTES, "tp": 2}},
        {"engine": {"kv_cache_memory_bytes": "1MiB", "max_model_len": -1}},
        {"engine": {"kv_cache_memory_bytes": "1MiB", "num_gpu_blocks_override": 200}},
        {"engine": {"kv_cache_memory_bytes": "1MiB", "hf_overrides": {"sliding_window": 64}}},
        {"engine": {"kv_cache_memory_bytes": "900TiB"}, "role": "encoder"},
        {"engine": {"kv_cache_memory_bytes": "900TiB"}, "decode": {"resources": {"large": 1}}},
        {"api": TOOLS | {"tool_call_parser": "hermes"}},
        {"api": TOOLS | {"tool_call_parser": "ours", "tool_parser_plugin": "/only/on/the/proxy.py"}},
    ],
)
def test_what_may_work_is_let_pass(args):
    assert refusal(**args) == []


@pytest.mark.full
def test_an_adapter_must_fit_the_engines_rank(tmp_path):
    (line,) = refusal(engine={"enable_lora": True}, api=adapter(tmp_path, r=64))
    assert "greater than max_lora_rank 16" in line
    assert refusal(engine={"enable_lora": True, "max_lora_rank": 64}, api=adapter(tmp_path, r=64)) == []


@pytest.mark.full
def test_memory_that_other_engines_hold_does_not_count(monkeypatch):
    memory = SimpleNamespace(total=64 << 30, available=1 << 20)
    monkeypatch.setattr("ray_epd.actors.engine.preflight.psutil", SimpleNamespace(virtual_memory=lambda: memory))
    assert refusal() == []


@pytest.mark.full
@pytest.mark.parametrize(("kind", "gib"), [(None, 80), ("L4", 24), ("H100", 80), ("B200", None)])
def test_a_gpus_memory_is_that_of_the_largest_that_the_role_could_get(monkeypatch, kind, gib):
    from ray_epd.actors.engine import preflight

    nvml = SimpleNamespace(
        NVMLError=OSError,
        nvmlInit=bool,
        nvmlShutdown=bool,
        nvmlDeviceGetCount=lambda: 2,
        nvmlDeviceGetHandleByIndex=int,
        nvmlDeviceGetName=["NVIDIA L4", "NVIDIA H100 80GB HBM3"].__getitem__,
        nvmlDeviceGetMemoryInfo=lambda gpu: SimpleNamespace(total=(24, 80)[gpu] << 30),
    )
    monkeypatch.setattr(preflight, "import_pynvml", lambda: nvml)
    assert preflight.total_memory("cuda", RoleConfig(accelerator_type=kind)) == (gib and gib << 30)
