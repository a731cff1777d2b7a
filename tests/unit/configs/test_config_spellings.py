"""Flags as vLLM's recipes write them, carried into `engine` and `api`."""

import argparse
import shlex

import pytest
import yaml

from ray_epd.configs import vllm_args
from ray_epd.configs.errors import DeploymentError
from ray_epd.configs.schema import parse

# The same arguments in a config, and on the command line of `vllm serve`.
ALIKE = [
    ("engine: {no-enable-prefix-caching: true}", "--no-enable-prefix-caching"),
    ("engine: {no_enable_prefix_caching: 'True', --enforce-eager: }", "--no-enable-prefix-caching --enforce-eager"),
    ("engine: {no-enforce-eager: false}", ""),
    ("engine: {disable-prefix-caching: true}", "--no-enable-prefix-caching"),
    ("engine: {enable-log-stats: false}", "--disable-log-stats"),
    ("engine: {tp: 2, -dp: '4', ep: true, q: fp8}", "-tp 2 -dp 4 -ep -q fp8"),
    ("engine: {tp: 2, tensor-parallel-size: '2'}", "-tp 2"),
    ("engine: {tensor-parallel: 2, kv-cache-memory: 1G}", "--tensor-parallel 2 --kv-cache-memory 1G"),
    ("engine: {device-memory-utilization: 0.5}", "--device-memory-utilization 0.5"),
    ("engine: {-O3: true}", "-O3"),
    ("engine: {O: 1}", "-O 1"),
    (
        "engine: {limit-mm-per-prompt.video: 0, limit_mm_per_prompt.image: '2'}",
        "--limit-mm-per-prompt.video 0 --limit_mm_per_prompt.image 2",
    ),
    (
        "engine: {cc.pass_config.fuse_norm_quant: 'false', cc.custom_ops+: 'all,-rms_norm', cc.mode: 0}",
        "-cc.pass_config.fuse_norm_quant=false -cc.custom_ops+ all,-rms_norm -cc.mode 0",
    ),
    (
        """engine: {hf-overrides: '{"a": {"b": 1}}', hf-overrides.a.c: 8K, hf-overrides.d: 1.5k}""",
        "--hf-overrides.a.b 1 --hf-overrides.a.c 8K --hf-overrides.d 1.5k",
    ),
    ("engine: {hf-token: true, max-model-len: -1, logits-processors: []}", "--hf-token --max-model-len -1"),
    ("engine: {no-enable-sleep-mode: true}", "--no-enable-sleep-mode"),
    ("engine: {disable-cascade-attn: true}", "--disable-cascade-attn"),
    ("api: {default-chat-template-kwargs.thinking: true}", "--default-chat-template-kwargs.thinking true"),
    ("api: {middleware: [a.b, c.d], --api-key: -k.1}", "--middleware a.b --middleware c.d --api-key=-k.1"),
    ("{engine: {tensor_parallel_size: 4}, decode: {engine: {tp: 2}}}", "-tp 2"),
    (
        "{engine: {no-enable-prefix-caching: true}, decode: {engine: {enable-prefix-caching: true}}}",
        "--enable-prefix-caching",
    ),
    (
        "{engine: {hf-config-path: x, additional-config: {a: 1, b: 1}}, decode: {engine: {additional-config.b: 2}}}",
        "--hf-config-path x --additional-config.a 1 --additional-config.b 2",
    ),
    (
        "{engine: {additional-config.a: 1}, decode: {engine: {additional-config: {b: 2}, additional-config.c: 3}}}",
        "--additional-config.b 2 --additional-config.c 3",
    ),
]


def config_of(text):
    return parse({"model": "m"} | yaml.safe_load(text))


def test_placement_and_the_key_guard_see_every_spelling():
    config = config_of("{device: CUDA, engine: {tp: 2}, prefill: {engine: {-pp: 2, dp: 3}}, api: {--api-key: k}}")
    assert (config.device, config.ranks("prefill"), config.ranks("decode"), config.api_key) == ("cuda", 12, 2, "k")


def test_a_part_that_one_role_sets_leaves_the_others_alone():
    config = config_of("{engine: {cc: {mode: 3, pass_config: {a: 1}}}, decode: {engine: {cc.pass_config.b: 2}}}")
    assert config.engine_of("decode") == {"compilation_config": {"mode": 3, "pass_config": {"a": 1, "b": 2}}}
    assert config.engine_of("prefill") == {"compilation_config": {"mode": 3, "pass_config": {"a": 1}}}


@pytest.mark.parametrize(
    ("own", "expected"),
    [
        ("cc.custom_ops+: b", ["a", "b"]),
        ("cc.custom_ops: [c], cc.custom_ops+: b", ["c", "b"]),
        ("cc: {mode: 0}, cc.custom_ops+: b", ["b"]),
    ],
)
def test_a_role_extends_a_shared_list_unless_it_replaces_it(own, expected):
    config = config_of("{engine: {cc: {custom_ops: [a]}}, decode: {engine: {" + own + "}}}")
    assert config.engine_of("decode")["compilation_config"]["custom_ops"] == expected
    assert config.engine_of("prefill")["compilation_config"]["custom_ops"] == ["a"]
    assert parse(config.model_dump(exclude_unset=True)) == config


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("engine: {kv-transfer-config.kv_role: kv_both}", "engine.kv_transfer_config: not supported"),
        ("engine: {--kv-transfer: {}}", "engine.kv_transfer_config: not supported"),
        ("decode: {engine: {dpa: somewhere}}", "decode.engine.data_parallel_address: not supported"),
        ("engine: {-n: 2}", "engine.nnodes: not supported"),
        ("engine: {no-disable-cascade-attn: true}", "engine.disable_cascade_attn: not supported"),
        ("engine: {enable-cascade-attn: true}", "engine.disable_cascade_attn: not supported"),
        ("engine: {disable-sleep-mode: false}", "engine.enable_sleep_mode: not supported"),
        ("engine: {config: more.yaml}", "engine.config: not supported: put that file's keys"),
        ("api: {asc: 2}", "api.api_server_count: not supported: set `proxy.replicas`"),
        ("api: {tp: 2}", "api.tensor_parallel_size: belongs under `engine`"),
        ("engine: {tp: 0}", "engine: tensor_parallel_size must be a whole number"),
        ("engine: {tp: 2, tensor-parallel-size: 4}", "sets tensor_parallel_size a second time"),
        ("decode: {engine: {enforce-eager: true, no-enforce-eager: true}}", "decode.engine: no-enforce-eager sets"),
        ("engine: {no-enforce-eager: maybe}", "no-enforce-eager must be true or false"),
        ("engine: {dtype: half, dtype.x: 1}", "dtype.x sets a part of dtype"),
        ("engine: {no-enable-prefix-cachng: true}", "the nearest valid one is 'no_enable_prefix_caching'"),
        ("engine: {max-num: 8}", "engine.max_num: unknown key"),
        ("decode: {engine: {limit-mm-per-prompt.video: 0}}", "limit_mm_per_prompt: the roles disagree"),
    ],
)
def test_no_spelling_hides_a_mistake(text, expected):
    with pytest.raises(DeploymentError) as refusal:
        config_of(text)
    assert expected in str(refusal.value)


@pytest.fixture(scope="module")
def engine_config():
    from ray_epd.actors.engine import config as engine_config

    return engine_config


@pytest.fixture(scope="module")
def parser(engine_config):
    return engine_config.cli_args.make_arg_parser(engine_config.FlexibleArgumentParser())


@pytest.mark.ci
def test_we_know_each_flag_of_the_real_parser(parser):
    for flag, action in parser._option_string_actions.items():
        if action.dest not in ("help", "headless", "grpc"):
            meaning = vllm_args.spellings()[flag.lstrip("-").replace("-", "_")]
            assert (meaning.name, meaning.switch) == (action.dest, action.nargs == 0), flag
            if meaning.switch:
                action(parser, given := argparse.Namespace(), None, flag)
                assert getattr(given, action.dest) != meaning.negated, flag


@pytest.mark.ci
@pytest.mark.parametrize(("text", "line"), ALIKE)
def test_a_config_gives_what_its_command_line_gives(engine_config, parser, text, line):
    config = config_of(text)
    assert parse(config.model_dump(exclude_unset=True)) == config
    ours = engine_config._parse(config, "decode", config.engine_of("decode"))
    assert repr(ours) == repr(parser.parse_args(["--model", "m", *shlex.split(line)]))


@pytest.mark.ci
def test_a_value_cannot_bring_in_a_flag(engine_config):
    config = config_of("engine: {served-model-name: [a, --enable-sleep-mode]}")
    with pytest.raises(DeploymentError, match=r"engine\.served_model_name: no item"):
        engine_config._parse(config, "decode", config.engine)
