import json
from dataclasses import replace

import pytest

from ray_epd.app.planning.blueprint import Launches
from ray_epd.app.planning.simulator import simulate
from ray_epd.app.planning.workload import Arrival
from ray_epd.app.sizing import architecture, precision
from ray_epd.app.sizing.load import OfferedLoad
from ray_epd.app.sizing.model_config import ModelSection
from ray_epd.app.sizing.sources import Estimate, UnfitShapeError
from ray_epd.configs.errors import DeploymentError
from ray_epd.configs.schema import parse
from tests.support.model_shapes import SHAPES, folder_of, replicas

CHAT = Arrival(0, 1000, 100)


@pytest.fixture
def estimate(tmp_path):
    def blueprint(name, accelerator="H100", clients=1, shape=CHAT, changes=None, **engine):
        config = parse({"model": folder_of(name, tmp_path, **changes or {}), "engine": engine, **replicas(1, 0, 1)})
        return Estimate(accelerator, config).blueprint(config, OfferedLoad.of_clients(shape, clients))

    return blueprint


@pytest.mark.parametrize(
    ("name", "billions", "active", "kv_bytes"),
    [  # as their makers give them
        ("Llama-3.1-8B", 8.03, 8.03, 131_072),
        ("Llama-3.1-70B", 70.6, 70.6, 327_680),
        ("Qwen2.5-VL-7B", 7.62, 7.62, 57_344),
        ("Qwen3-30B-A3B", 30.5, 3.3, 98_304),
        ("DeepSeek-V3", 671, 37, 70_272),
        ("Qwen3-Next-80B", 80, 3.7, 24_576),
    ],
)
def test_weights_and_kv_are_counted_as_published(name, billions, active, kv_bytes):
    model = architecture.of(ModelSection(SHAPES[name]))
    always = model.shared_weights + model.head_weights + model.embedding_weights
    assert (always + model.expert_weights) / 1e9 == pytest.approx(billions, rel=0.01)
    assert (always + model.expert_share * model.expert_weights) / 1e9 == pytest.approx(active, rel=0.03)
    assert 2 * model.attended(1000) * model.kv_values == kv_bytes


def test_a_vision_tower_is_counted_in_patches():
    tower = architecture.of(ModelSection(SHAPES["Qwen2.5-VL-7B"])).tower
    assert (tower.patches, tower.global_layers, tower.weights) == (4, 4, pytest.approx(0.676e9, rel=0.02))


@pytest.mark.parametrize(("width", "measured_ms"), [(1024, 0.619), (1152, 0.781)])
def test_a_towers_attention_takes_what_was_measured_on_an_h100(estimate, width, measured_ms):
    """For one layer, 16 heads and 8,192 patches, as NVIDIA published it with aiconfigurator."""

    def image_seconds(global_layers):
        tower = {"depth": 1, "hidden_size": width, "spatial_merge_size": 2, "fullatt_block_indexes": global_layers}
        fleet = estimate("Qwen2.5-VL-7B", shape=Arrival(0, 1, 1, (2048,)), changes={"vision_config": tower})
        return 2048 * fleet.roles["encoder"].speeds.embedding

    assert 1000 * (image_seconds([0]) - image_seconds([])) == pytest.approx(measured_ms, rel=0.2)


def test_a_small_image_takes_as_long_as_the_launch_of_its_tower(estimate):
    fleet = estimate("Qwen2.5-VL-7B", shape=(small := Arrival(0, 10, 2, (16,))))
    decode = fleet.roles["decode"]
    assert decode.speeds.embedding * 16 < 0.005 < decode.launches.tower
    at_once = replace(fleet, roles={"decode": replace(decode, launches=Launches())})
    launched = replace(fleet, roles={"decode": decode})
    assert simulate(launched, [small]).first_token.mean > simulate(at_once, [small]).first_token.mean + 0.003


def test_a_window_bounds_the_kv_of_long_sequences():
    gemma = SHAPES["Llama-3.1-8B"] | {"num_hidden_layers": 12, "sliding_window": 1024, "sliding_window_pattern": 6}
    model = architecture.of(ModelSection({"text_config": gemma}))
    assert (model.attended(512), model.attended(10_240)) == (12, 3)
    assert architecture.of(ModelSection(gemma | {"use_sliding_window": False})).attended(10_240) == 12


@pytest.mark.ci
def test_sizes_that_a_file_leaves_out_are_those_of_its_model_type():
    assert architecture.of(ModelSection({"text_config": {"model_type": "llama"}})).width == 4096
    assert architecture.of(ModelSection({"model_type": "gemma3_text", "num_hidden_layers": 62})).full_layers == 10


@pytest.mark.parametrize(
    ("stored", "engine", "bits"),
    [
        (None, {}, (16, 16, 16, 16)),
        (None, {"dtype": "float32"}, (32, 32, 32, 32)),
        (None, {"quantization": "fp8", "kv_cache_dtype": "fp8_e4m3"}, (16, 8, 8, 8)),
        ({"quant_method": "awq", "bits": 4}, {}, (16, 4.5, 16, 16)),
        ({"quant_method": "gptq", "bits": 8}, {}, (16, 8, 16, 16)),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8"}, {}, (16, 4.5, 4, 8)),
        ({"config_groups": {"a": {"weights": {"num_bits": 4}, "input_activations": None}}}, {}, (16, 4.5, 16, 16)),
    ],
)
def test_bits_follow_the_checkpoint_and_the_arguments(stored, engine, bits):
    assert precision.of(ModelSection({"quantization_config": stored}), engine) == bits


def test_a_model_that_does_not_fit_is_refused_until_it_is_divided_or_quantised(estimate):
    with pytest.raises(UnfitShapeError, match=r"decode: .* 1 H100; raise `tensor_parallel_size`"):
        estimate("Llama-3.1-70B")
    assert estimate("Llama-3.1-70B", tensor_parallel_size=4).roles["decode"].devices == 4
    assert 100_000 < estimate("Llama-3.1-70B", "h200", quantization="fp8").roles["decode"].kv_tokens < 200_000


def test_more_streams_wake_more_experts(estimate):
    one, many = (estimate("Qwen3-30B-A3B", clients=n).roles["decode"].speeds.step_seconds(n, 0) for n in (1, 64))
    assert many > 3 * one


def test_narrow_numbers_speed_up_prompts_only_where_the_device_multiplies_them(estimate):
    def gain(accelerator):
        plain, narrow = (estimate("Llama-3.1-8B", accelerator, quantization=q).roles["decode"] for q in (None, "fp8"))
        return plain.speeds.token / narrow.speeds.token

    assert gain("A100") == 1 < 1.5 < gain("H100")


def test_a_text_model_gets_no_encoder_and_no_pictures(estimate):
    assert estimate("Llama-3.1-8B").count("encoder") == 0
    with pytest.raises(DeploymentError, match="has no vision tower"):
        estimate("Llama-3.1-8B", shape=Arrival(0, 1, 1, (100,)))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"accelerator": "TPU"}, "none of A100-40G, .*Ascend910B"),
        ({"changes": {"hidden_size": None}}, "no whole number for `hidden_size`"),
        ({"changes": {"quantization_config": {"quant_method": "new"}}}, "'new' is not known"),
        ({"tensor_parallel_size": 3}, "must divide the 32 heads"),
        ({"max_model_len": "1.5K"}, "`max_model_len` must be a whole number above 0, .* and is '1.5K'"),
        ({"max_model_len": float("inf")}, "`max_model_len` must be a whole number"),
        ({"max_num_seqs": 0.5}, "`max_num_seqs` must be a whole number"),
    ],
)
def test_what_cannot_be_estimated_is_named(estimate, arguments, message):
    with pytest.raises(DeploymentError, match=message):
        estimate("Llama-3.1-8B", **arguments)


def test_a_config_with_a_bom_and_overrides_is_read(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"text_config": SHAPES["Llama-3.1-8B"]}), "utf-8-sig")
    config = parse({"model": str(tmp_path), "engine": {"hf_overrides": {"text_config": {"num_hidden_layers": 16}}}})
    assert Estimate("L40S", config).blueprint(config, OfferedLoad([CHAT])).token_bytes == 65_536


def test_a_result_says_what_is_unchecked(tmp_path):
    config = parse({"model": folder_of("Qwen2.5-VL-7B", tmp_path)})
    said = " ".join(Estimate("Ascend910B", config).accuracy(config, OfferedLoad([Arrival(0, 1, 1, (100,))])))
    assert "Unchecked against any measurement: the Ascend910B; the vision tower" in said
