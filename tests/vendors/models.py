"""Folders that hold nothing but a config.json, with the dimensions of real models."""

import json

from benchmarks.emulated.models import DEEPSEEK_V3


def _qwen3_vl(kind, vision, **text):
    family = kind.removeprefix("Qwen3VL").lower()
    model_type = f"qwen3_vl_{family}".rstrip("_")
    rope = {"rope_type": "default", "rope_theta": 5e6, "mrope_interleaved": True, "mrope_section": [24, 20, 20]}
    common = {"head_dim": 128, "vocab_size": 151936, "max_position_embeddings": 262144, "rope_parameters": rope}
    return {
        "architectures": [f"{kind}ForConditionalGeneration"],
        "model_type": model_type,
        "text_config": {"model_type": f"{model_type}_text", "dtype": "bfloat16"} | common | text,
        "vision_config": {"out_hidden_size": text["hidden_size"], "deepstack_visual_indexes": [8, 16, 24]} | vision,
    }


def _layers(count, hidden, heads, kv_heads):
    return {
        "num_hidden_layers": count,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
    }


_VISION = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16, "patch_size": 16}
_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 1536, "norm_topk_prob": True}
# DeepSeek's attention. Its experts hold no cache, so every layer is dense here.
_LATENT = _layers(64, 7168, 128, 128) | {
    "kv_lora_rank": 512,
    "q_lora_rank": 1536,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "first_k_dense_replace": 65,
    "num_nextn_predict_layers": 1,
    "max_position_embeddings": 163840,
}
_INDEXER = {"index_topk": 2048, "index_n_heads": 64, "index_head_dim": 128}
_GATED_DELTA = {
    "head_dim": 256,
    "intermediate_size": 17408,
    "full_attention_interval": 4,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 48,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
}

MODELS = {
    "Qwen/Qwen3-VL-8B-Instruct": _qwen3_vl("Qwen3VL", _VISION, intermediate_size=12288, **_layers(36, 4096, 32, 8)),
    "Qwen/Qwen3-VL-32B-Instruct": _qwen3_vl("Qwen3VL", _VISION, intermediate_size=25600, **_layers(64, 5120, 64, 8)),
    "Qwen/Qwen3-VL-235B-A22B-Instruct": _qwen3_vl(
        "Qwen3VLMoe", _VISION, intermediate_size=12288, **_layers(94, 4096, 64, 4), **_EXPERTS
    ),
    "deepseek-ai/DeepSeek-V3": DEEPSEEK_V3,
    "dense": {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3", "head_dim": 128} | _layers(64, 5120, 64, 8),
    "mla": {"architectures": ["DeepseekV3ForCausalLM"], "model_type": "deepseek_v3"} | _LATENT,
    "sparse": {"architectures": ["DeepseekV32ForCausalLM"], "model_type": "deepseek_v32"} | _LATENT | _INDEXER,
    "hybrid": {"architectures": ["Qwen3_5ForCausalLM"], "model_type": "qwen3_5_text"}
    | _layers(64, 5120, 24, 4)
    | _GATED_DELTA,
}


def folder(name, parent):
    path = parent / name
    path.mkdir(parents=True, exist_ok=True)
    (path / "config.json").write_text(json.dumps({"dtype": "bfloat16"} | MODELS[name]))
    return path
