"""The sizes of some published models, as their `config.json` gives them, and Serve configs around them."""

import json
from pathlib import Path

import yaml

from ray_epd.configs.file import IMPORT_PATH


def dense(layers, width, heads, kv_heads, inner, vocabulary, **more):
    return {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "intermediate_size": inner,
        "vocab_size": vocabulary,
        "max_position_embeddings": 131072,
    } | more


_QWEN_TOWER = {"depth": 32, "hidden_size": 1280, "intermediate_size": 3456, "hidden_act": "silu"}
_QWEN_TOWER |= {"num_heads": 16, "spatial_merge_size": 2, "fullatt_block_indexes": [7, 15, 23, 31]}
_EXPERTS = {"num_experts_per_tok": 8, "moe_intermediate_size": 2048, "n_routed_experts": 256, "n_shared_experts": 1}
_MLA = {"kv_lora_rank": 512, "q_lora_rank": 1536, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
_DELTA_NET = {"linear_num_key_heads": 16, "linear_num_value_heads": 32, "full_attention_interval": 4}
_DELTA_NET |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "shared_expert_intermediate_size": 512}

SHAPES = {
    "Llama-3.1-8B": dense(32, 4096, 32, 8, 14336, 128256),
    "Llama-3.1-70B": dense(80, 8192, 64, 8, 28672, 128256),
    "Qwen2.5-VL-7B": dense(28, 3584, 28, 4, 18944, 152064, vision_config=_QWEN_TOWER),
    "Qwen2.5-VL-32B": dense(64, 5120, 40, 8, 27648, 152064, vision_config=_QWEN_TOWER),
    "Qwen3-30B-A3B": dense(48, 2048, 32, 4, 6144, 151936, head_dim=128, num_experts=128, num_experts_per_tok=8)
    | {"moe_intermediate_size": 768},
    "DeepSeek-V3": dense(61, 7168, 128, 128, 18432, 129280, first_k_dense_replace=3, **_EXPERTS, **_MLA),
    "Qwen3-Next-80B": dense(48, 2048, 16, 2, 5120, 151936, head_dim=256, num_experts=512, **_DELTA_NET)
    | {"num_experts_per_tok": 10, "moe_intermediate_size": 512},
}


def folder_of(name, parent, **changes):
    (folder := Path(parent, name)).mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(SHAPES[name] | changes))
    return str(folder)


def replicas(encoder, prefill, decode):
    return {"encoder": {"replicas": encoder}, "prefill": {"replicas": prefill}, "decode": {"replicas": decode}}


def serve_file(parent, **args):
    application = {"name": "epd", "import_path": IMPORT_PATH, "args": args}
    (path := Path(parent, "serve.yaml")).write_text(
        yaml.safe_dump({"http_options": {"host": "127.0.0.1"}, "applications": [application]})
    )
    return path
