"""Small models of each kind that is published. Their sizes are worked out here by hand."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from ray_epd.app.planner.checkpoint import headers, meta_device
from ray_epd.app.planner.load import OfferedLoad
from ray_epd.app.planner.simulator.workload import Arrival
from ray_epd.app.planner.sources import Estimate
from ray_epd.configs.errors import DeploymentError
from ray_epd.configs.schema import parse
from tests.support.model_shapes import SHAPES, dense

SMALL = dense(2, 64, 4, 2, 128, 1000)
ATTENTION, MLP, VOCABULARY = 2 * 64 * (64 + 32), 3 * 64 * 128, 2 * 1000 * 64  # the first two for one layer
LAYERS = 2 * (ATTENTION + MLP)
SPARSE = SMALL | {"num_local_experts": 8, "num_experts_per_tok": 2}
EXPERTS, ROUTERS = 2 * 8 * MLP, 2 * 8 * 64
LAYER_KV = 2 * 32 * 2  # bytes
FP8 = {"weights": {"num_bits": 8, "type": "float"}, "input_activations": {"num_bits": 8}}
FP4 = {"weights": {"num_bits": 4, "type": "float", "group_size": 16}, "input_activations": {"num_bits": 4}}


@pytest.fixture
def figures(tmp_path):
    def read(config, length=100, files=(), **engine):
        for name, content in {"config.json": config, **dict(files)}.items():
            (tmp_path / name).write_text(json.dumps(content), "utf-8-sig")
        for name in {"hf_quant_config.json", "quant_model_description.json"} - set(files):
            (tmp_path / name).unlink(missing_ok=True)
        parsed = parse({"model": str(tmp_path), "engine": engine})
        return Estimate("H100", parsed).model_figures(parsed, OfferedLoad([Arrival(0, length - 1, 2)]))

    return read


@pytest.mark.parametrize(
    ("name", "billions", "active", "kv_bytes"),
    [  # as their makers give them
        ("Llama-3.1-8B", 8.03, 8.03, 131_072),
        ("Llama-3.1-70B", 70.6, 70.6, 327_680),
        ("Qwen2.5-VL-7B", 8.29, 7.62, 57_344),
        ("Qwen3-30B-A3B", 30.5, 3.3, 98_304),
        ("DeepSeek-V3", 671, 37, 70_272),
        ("Qwen3-Next-80B", 80, 3.7, 24_576),
    ],
)
def test_weights_and_kv_are_counted_as_published(figures, name, billions, active, kv_bytes):
    found = figures(SHAPES[name])
    assert found.parameters / 1e9 == pytest.approx(billions, rel=0.01)
    assert found.active_parameters / 1e9 == pytest.approx(active, rel=0.03)
    assert (found.kv_bytes_per_token, found.shapes_from) == (kv_bytes, "the keys of its config.json")


@pytest.mark.parametrize(
    ("changes", "layers"),
    [
        ({}, LAYERS),
        ({"hidden_act": "relu2"}, LAYERS - 2 * MLP // 3),
        ({"tie_word_embeddings": True}, LAYERS - VOCABULARY // 2),
        (SPARSE, 2 * ATTENTION + EXPERTS + ROUTERS),
        (SPARSE | {"moe_layer_freq": [0, 1], "dense_intermediate_size": 256}, LAYERS + 8 * MLP + ROUTERS // 2),
        (SPARSE | {"routed_expert_hidden_size": 16}, 2 * ATTENTION + EXPERTS // 4 + ROUTERS + 2 * 2 * 64 * 16),
        (SPARSE | {"share_expert_dim": 128}, LAYERS + EXPERTS + ROUTERS),
        (SPARSE | {"hybrid_override_pattern": "*E"}, ATTENTION + 8 * MLP * 2 // 3 + ROUTERS // 2),
        (
            {
                "block_configs": [
                    {"attention": {"n_heads_in_group": 2}, "ffn": {"no_op": True}},
                    {"attention": {"no_op": True}, "ffn": {"ffn_mult": 6}},
                ]
            },
            ATTENTION + 2 * MLP,
        ),
    ],
)
def test_each_kind_of_layer_is_counted(figures, changes, layers):
    config = {key: value for key, value in (SMALL | changes).items() if value is not None}
    if "block_configs" in config:
        del config["intermediate_size"]
    assert figures(config).parameters == layers + VOCABULARY


@pytest.mark.parametrize(
    ("changes", "kv_bytes"),
    [
        ({"sliding_window": 10}, 0.2 * LAYER_KV),
        ({"sliding_window": 10, "use_sliding_window": False}, 2 * LAYER_KV),
        ({"sliding_window": 10, "sliding_window_pattern": 2}, 1.1 * LAYER_KV),
        ({"sliding_window": 10, "hybrid_layer_pattern": [0, 1]}, 1.1 * LAYER_KV),
        ({"attention_chunk_size": 10, "layer_types": ["chunked_attention", "full_attention"]}, 1.1 * LAYER_KV),
        ({"linear_attn_config": {"kda_layers": [1], "num_heads": 4, "head_dim": 16}}, LAYER_KV),
    ],
)
def test_only_the_kv_that_a_layer_keeps_counts(figures, changes, kv_bytes):
    assert figures(SMALL | changes).kv_bytes_per_token == round(kv_bytes)


@pytest.mark.parametrize(
    ("stated", "attention_bits", "expert_bits"),
    [
        ({"quant_method": "fp8"}, 8, 8),
        ({"quant_method": "awq", "bits": 4, "group_size": 32}, 4.625, 4.625),
        ({"quant_method": "gptq", "bits": 8, "group_size": -1}, 8, 8),
        ({"quant_method": "mxfp4"}, 16, 4.25),
        ({"quant_method": "fp8", "modules_to_not_convert": ["gate", "self_attn"]}, 16, 8),
        ({"quant_algo": "NVFP4", "exclude_modules": ["language_model.model.layers.*.self_attn*"]}, 16, 4.5),
        ({"config_groups": {"a": FP4 | {"targets": ["Linear"]}}, "ignore": [r"re:.*self_attn\..*"]}, 16, 4.5),
        ({"config_groups": {"a": FP8 | {"targets": ["re:.*attn.*"]}, "b": FP4 | {"targets": ["Linear"]}}}, 8, 4.5),
        ({"config_groups": {"a": FP4 | {"targets": [r"re:.*block_sparse_moe\.experts\.\d+\..*"]}}}, 16, 4.5),
        ({"quantized_layers": {f"layers.{n}.ffn.experts.0.w1": {"quant_algo": "MXFP8"} for n in (0, 1)}}, 16, 8.25),
        (
            {
                "quant_method": "fp8",
                "quantized_layers": {"ffn.experts": {"quant_algo": "NVFP4"}},
                "ignore": ["*.attn.*"],
            },
            8,
            4.5,
        ),
    ],
)
def test_quantisation_counts_for_the_weights_that_it_names(figures, stated, attention_bits, expert_bits):
    nbytes = 2 * (VOCABULARY + ROUTERS) + (2 * ATTENTION * attention_bits + EXPERTS * expert_bits) / 8
    assert figures(SPARSE | {"quantization_config": stated}).weight_bytes == nbytes
    assert figures(SPARSE, files={"hf_quant_config.json": {"quantization": stated}}).weight_bytes == nbytes


def test_other_places_that_state_a_quantisation_count(figures):
    plain = 2 * (VOCABULARY + ROUTERS)
    fp4_experts = SPARSE | {"quantization_config": {"quant_method": "fp8"}, "expert_dtype": "fp4"}
    assert figures(fp4_experts).weight_bytes == plain + 2 * ATTENTION + EXPERTS * 4.25 / 8
    assert figures(SMALL, quantization="fp8").weight_bytes == 2 * VOCABULARY + LAYERS
    assert figures(SMALL, dtype="float32").weight_bytes == 4 * (VOCABULARY + LAYERS)
    described = {"model.layers.0.mlp.up_proj.weight": "W8A8", "model.layers.1.mlp.up_proj.weight": "FLOAT"}
    found = figures(SMALL, files={"quant_model_description.json": described})
    assert found.weight_bytes == 2 * (VOCABULARY + LAYERS) - MLP
    stated = {"quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}}
    assert figures(SMALL, files={"hf_quant_config.json": stated}).kv_bytes_per_token == LAYER_KV


@pytest.mark.parametrize(
    ("dtype", "bits"), [("fp8_e4m3", 8), ("bfloat16", 16), ("nvfp4", 4.5), ("turboquant_k8v4", 6.25)]
)
def test_each_type_of_kv_has_its_bits(figures, dtype, bits):
    assert figures(SMALL, kv_cache_dtype=dtype).kv_bytes_per_token == 2 * LAYER_KV * bits / 16


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_size": None}, "no whole number for `hidden_size`"),
        ({"num_memory_heads": 4}, "what `num_memory_heads` does"),
        ({"moe_intermediate_size": 32, "how_many_experts": 8}, "`moe_intermediate_size`, `how_many_experts`"),
        ({"layer_types": ["full_attention", "new_attention"]}, "`layer_types` has .* 'new_attention'"),
        ({"quantization_config": {"quant_method": "new"}}, "`quant_method` 'new' is not known"),
        ({"quantization_config": {"config_groups": {"a": FP4 | {"targets": ["elsewhere"]}}}}, "`targets`"),
        ({"quantization_config": {"quant_method": "gptq", "dynamic": {"-:.*attn.*": {}}}}, "`dynamic`"),
        ({"layer_types": ["full_attention"]}, "`layer_types` names 1 of its 2 layers"),
        ({"quantization_config": "fp8"}, "`quantization_config` is not an object"),
        ({"quantization_config": {"quant_method": "fp8", "ignore": ["re:*head"]}}, "`re:` pattern"),
        ({"quantization_config": {"quant_method": "fp8", "kv_cache_quant_algo": "new"}}, "`kv_cache_quant_algo` 'new'"),
        ({"vision_config": {"stages": 4}}, "no whole number for `depth`"),
    ],
)
def test_what_is_not_understood_is_refused_by_its_key(figures, changes, message):
    with pytest.raises(DeploymentError, match=message):
        figures(SMALL | changes)


def test_safetensors_headers_give_the_shapes_and_bytes_of_a_model_whose_keys_are_unknown(figures, tmp_path):
    def layer(number, kv_rows):
        packed = {"weight": np.zeros((4096, 32), np.uint8), "weight_scale": np.zeros((4096, 4), np.uint8)}
        parts = {f"self_attn.{part}_proj.weight": np.zeros((kv_rows, 64), np.float16) for part in "kv"}
        parts |= {f"mlp.odd.{name}": tensor for name, tensor in packed.items()} | {"norm.weight": np.zeros(64)}
        return {f"model.layers.{number}.{name}": tensor for name, tensor in parts.items()}

    embedding = {"model.embed_tokens.weight": np.zeros((1000, 64), np.float32)}
    save_file(
        embedding | layer(0, 16) | layer(1, 48) | layer(2, 16), tmp_path / "model.safetensors"
    )  # the last speculates
    found = figures(SMALL | {"odd_size": 4096, "quantization_config": {"quant_algo": "NVFP4"}})
    plain, narrow = 1000 * 64 + 2 * 64 * (16 + 48), 2 * 4096 * 64
    assert found[:4] == (plain + narrow, plain + narrow, 2 * plain + narrow * 4.5 / 8, 2 * 2 * (16 + 48))
    assert "safetensors" in found.shapes_from
    assert "keys" in figures(SMALL, hf_overrides={"num_hidden_layers": 1}).shapes_from


@pytest.mark.ci
@pytest.mark.parametrize(
    "config",
    [
        SMALL | {"model_type": "llama"},
        SPARSE | {"model_type": "mixtral"},
        SHAPES["DeepSeek-V3"] | {"model_type": "a_copy", "architectures": ["DeepseekV3ForCausalLM"]},
        SHAPES["Qwen3-30B-A3B"] | {"model_type": "qwen3_moe"},
        SHAPES["Qwen3-Next-80B"] | {"model_type": "qwen3_next"},
        SPARSE
        | {"model_type": "nemotron_h", "hybrid_override_pattern": "ME*E", "num_hidden_layers": 4, "head_dim": 16}
        | {"moe_latent_size": 16, "moe_intermediate_size": 32, "moe_shared_expert_intermediate_size": 32}
        | {"mamba_num_heads": 8, "mamba_head_dim": 16, "ssm_state_size": 8, "n_groups": 1},
    ],
)
def test_counting_keys_agrees_with_transformers_own_model(figures, monkeypatch, config):
    built = figures(config)
    monkeypatch.setattr(meta_device, "build", lambda whole: None)
    counted = figures(config)
    assert (built.shapes_from, counted.shapes_from) == ("transformers' own model", "the keys of its config.json")
    assert counted.parameters == pytest.approx(built.parameters, rel=0.01)
    assert counted.kv_bytes_per_token == built.kv_bytes_per_token


@pytest.mark.parametrize("stated", [{"kv_cache_quant_algo": "NVFP4"}, {"kv_cache_scheme": {"num_bits": 4}}])
def test_a_checkpoint_may_state_4_bit_kv(figures, stated):
    config = SMALL | {"quantization_config": {"quant_method": "fp8"} | stated}
    assert figures(config).kv_bytes_per_token == 2 * LAYER_KV * 4.5 / 16


def test_the_layers_below_max_window_layers_keep_all_their_kv(figures):
    config = SMALL | {"use_sliding_window": True, "sliding_window": 25, "max_window_layers": 1}
    assert figures(config).kv_bytes_per_token == LAYER_KV * (1 + 25 / 100)


def test_layers_with_a_window_may_have_heads_of_their_own(figures):
    own = {"swa_num_key_value_heads": 4, "head_dim": 24, "v_head_dim": 16, "hybrid_layer_pattern": [0, 1]}
    mimo = SMALL | own | {"sliding_window": 10}
    assert figures(mimo).kv_bytes_per_token == 2 * (24 + 16) * (2 + 4 / 10)


@pytest.mark.ci
def test_transformers_knows_heads_that_no_key_here_describes(figures):
    gemma = SMALL | {"model_type": "gemma4_text", "head_dim": 16, "global_head_dim": 64, "attention_k_eq_v": True}
    gemma |= {"num_global_key_value_heads": 1, "layer_types": ["sliding_attention", "full_attention"]}
    assert figures(gemma | {"sliding_window": 50}).kv_bytes_per_token == 2 * 2 * (32 / 2 + 64)


@pytest.mark.ci
def test_a_key_that_transformers_would_ignore_is_refused(figures):
    with pytest.raises(DeploymentError, match="`num_memory_heads`"):
        figures(SMALL | {"model_type": "llama", "num_memory_heads": 4})


@pytest.mark.ci
def test_a_real_checkpoint_has_the_same_sizes_by_its_headers_and_by_transformers(monkeypatch):
    config, load = parse({"model": "HuggingFaceTB/SmolVLM-256M-Instruct"}), OfferedLoad([Arrival(0, 9, 9)])
    stored = Estimate("L4", config).model_figures(config, load)
    monkeypatch.setattr(headers, "read", lambda files: None)
    built = Estimate("L4", config).model_figures(config, load)
    assert "safetensors" in stored.shapes_from and "transformers" in built.shapes_from
    assert stored[:4] == built[:4] and stored.parameters == pytest.approx(256e6, rel=0.01)
