"""Tiny random checkpoints of the model families that users run. Built on first use, and kept beside the environment.

Embeddings are untied and weights are large, so that a wrong page changes the logprobs.
"""

import hashlib
import json
import sys
from pathlib import Path

import torch
import transformers as tf
from safetensors.torch import load_file, save_file

FOLDER = Path(sys.prefix) / "test-checkpoints" / hashlib.sha256(Path(__file__).read_bytes()).hexdigest()[:8]

_TEXT = {
    "vocab_size": 49_216,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 4096,
    "initializer_range": 0.1,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 2,
}
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content or [] %}"
    "{% if 'image' in part.type %}<|vision_start|><|image_pad|><|vision_end|>"
    "{% elif 'video' in part.type %}<|vision_start|><|video_pad|><|vision_end|>"
    "{% elif 'audio' in part.type %}<|audio_bos|><|AUDIO|><|audio_eos|>"
    "{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
)


def checkpoint(name):
    path = FOLDER / name
    if not path.exists():
        torch.manual_seed(0)
        draft = FOLDER / f"{name}.draft"
        for part in globals()[f"_{name}"](draft):
            part.save_pretrained(draft)
        draft.rename(path)
    return path


def _tokenizer(**special):
    tokenizer = tf.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", extra_special_tokens=special)
    tokenizer.chat_template = _TEMPLATE
    return tokenizer


def _llama(_):
    return tf.LlamaForCausalLM(tf.LlamaConfig(**_TEXT)), _tokenizer()


def _qwen_vl(_):
    special = {
        "image_token": "<|image_pad|>",
        "video_token": "<|video_pad|>",
        "vision_start_token": "<|vision_start|>",
        "vision_end_token": "<|vision_end|>",
    }
    tokenizer = _tokenizer(**special)
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [6, 5, 5], "mrope_interleaved": True}
    vision = {"depth": 2, "hidden_size": 64, "intermediate_size": 128, "num_heads": 2, "out_hidden_size": 128}
    config = tf.Qwen3VLConfig(
        text_config=_TEXT | {"rope_parameters": rope},
        vision_config=vision | {"deepstack_visual_indexes": [0], "initializer_range": 0.1},
        tie_word_embeddings=False,
        **{f"{name}_id": tokenizer.convert_tokens_to_ids(token) for name, token in special.items()},
    )
    images = tf.Qwen2VLImageProcessor(patch_size=16, size={"shortest_edge": 64 * 64, "longest_edge": 448 * 448})
    videos = tf.Qwen3VLVideoProcessor(size={"shortest_edge": 64 * 64, "longest_edge": 8 * 192 * 192})
    processor = tf.Qwen3VLProcessor(images, tokenizer, videos, chat_template=_TEMPLATE)
    return tf.Qwen3VLForConditionalGeneration(config), processor


def _qwen_vl_lora(path):
    path.mkdir(parents=True)
    weights = {}
    for layer in range(_TEXT["num_hidden_layers"]):
        name = f"base_model.model.model.language_model.layers.{layer}.self_attn.v_proj"
        weights |= {f"{name}.lora_A.weight": torch.randn(8, 128) / 8, f"{name}.lora_B.weight": torch.randn(64, 8) / 4}
    save_file(weights, path / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["v_proj"]}
    (path / "adapter_config.json").write_text(json.dumps(config))
    return ()


def _qwen_audio(path):
    tokenizer = _tokenizer(audio_token="<|AUDIO|>", audio_bos_token="<|audio_bos|>", audio_eos_token="<|audio_eos|>")
    config = tf.Qwen2AudioConfig(
        audio_config={"d_model": 64, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 64},
        text_config=_TEXT | {"model_type": "qwen2"},
        audio_token_index=tokenizer.convert_tokens_to_ids("<|AUDIO|>"),
    )
    processor = tf.Qwen2AudioProcessor(tf.WhisperFeatureExtractor(feature_size=128), tokenizer, _TEMPLATE)
    tf.Qwen2AudioForConditionalGeneration(config).save_pretrained(path)
    _rename_weights(path, "model.model.", "model.")
    return (processor,)


def _rename_weights(path, ours, published):
    """vLLM reads the names of the published checkpoint."""
    file = path / "model.safetensors"
    save_file({name.replace(ours, published): weight.clone() for name, weight in load_file(file).items()}, file)


def _gemma(path):
    """As in the real one, a run of newlines is one token, so two adjacent images share the one between them."""
    tokenizer = _tokenizer(boi_token="<start_of_image>", eoi_token="<end_of_image>", image_token="<image_soft_token>")
    tokenizer.add_tokens(["\n" * count for count in range(1, 5)])
    template = _TEMPLATE.replace("<|vision_start|><|image_pad|><|vision_end|>", "<start_of_image>")
    template = template.replace("m.content or []", "m.content")  # so that vLLM sees a loop, and hands it the parts
    layers = ["sliding_attention", "full_attention"] * 2
    vision = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = tf.Gemma3Config(
        text_config=_TEXT | {"sliding_window": 48, "layer_types": layers, "query_pre_attn_scalar": 32},
        vision_config=vision | {"image_size": 128, "patch_size": 16, "vision_use_head": False},
        mm_tokens_per_image=64,
        tie_word_embeddings=False,
        **{f"{name}_token_index": getattr(tokenizer, f"{name}_token_id") for name in ("boi", "eoi", "image")},
    )
    model = tf.Gemma3ForConditionalGeneration(config)
    torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight, std=0.2)  # it starts as zeros
    model.save_pretrained(path)
    _rename_weights(path, "vision_tower.", "vision_tower.vision_model.")
    images = tf.Gemma3ImageProcessor(size={"height": 128, "width": 128})
    return (tf.Gemma3Processor(images, tokenizer, template, image_seq_length=64),)


def _sliding_window(_):
    layers = ["sliding_attention", "full_attention"] * 2
    config = tf.Gemma3TextConfig(**_TEXT, sliding_window=48, layer_types=layers, query_pre_attn_scalar=32)
    return tf.Gemma3ForCausalLM(config), _tokenizer()


def _gdn(_):
    linear = {f"linear_{part}_head_dim": 128 for part in ("key", "value")}
    linear |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
    layers = ["linear_attention", "full_attention"] * 2
    config = tf.Qwen3_5TextConfig(**_TEXT | {"head_dim": 128}, **linear, layer_types=layers)
    return tf.Qwen3_5ForCausalLM(config).bfloat16(), _tokenizer()


def _moe(_):
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
    return tf.Qwen3MoeForCausalLM(tf.Qwen3MoeConfig(**_TEXT, **experts)), _tokenizer()


def _mla_moe(path):
    dense, tokenizer = _mla(path)
    dense.config.update({"first_k_dense_replace": 1, "moe_intermediate_size": 128, "n_group": 1, "topk_group": 1})
    return tf.DeepseekV2ForCausalLM(dense.config).bfloat16(), tokenizer


def _mla(_):
    latent = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
    dense = {"first_k_dense_replace": 4, "n_routed_experts": 4, "num_experts_per_tok": 2, "q_lora_rank": None}
    text = {key: value for key, value in _TEXT.items() if key != "head_dim"} | {"num_key_value_heads": 4}
    return tf.DeepseekV2ForCausalLM(tf.DeepseekV2Config(**text, **latent, **dense)).bfloat16(), _tokenizer()
