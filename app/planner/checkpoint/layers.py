"""What the language model's section of `config.json` says about its layers, under each family's names. Pure."""

from typing import Literal

from ray_epd.app.planner.checkpoint.model_config import ModelSection

LayerKind = Literal["full", "window", "recurrent", "mlp", "moe"]
# These layers attend to only some tokens. They still store every token's KV, so they count as `full`.
_SPARSE = ("indexed_attention", "deepseek_sparse_attention", "minimax_m3_sparse")
_KINDS: dict[LayerKind, tuple[str, ...]] = {  # the one-character names are those of `hybrid_override_pattern`
    "full": ("full_attention", "attention", "*", "hybrid", *_SPARSE),
    "window": ("sliding_attention", "chunked_attention", "hybrid_sliding"),
    "recurrent": ("linear_attention", "mamba", "conv", "M"),
    "mlp": ("mlp", "-"),
    "moe": ("moe", "E"),
}
_KIND_OF = {name: kind for kind, names in _KINDS.items() for name in names}


def width(text: ModelSection) -> int:
    return text.size("hidden_size", "d_model", "n_embd")


def heads(text: ModelSection) -> int:
    return text.size("num_attention_heads", "n_head")


def kv_heads(text: ModelSection) -> int:
    return int(text.get("num_key_value_heads", "num_kv_heads") or (1 if text.own("multi_query") else heads(text)))


def head_size(text: ModelSection) -> int:
    return int(text.get("head_dim", "attention_head_dim") or width(text) // heads(text))


def experts(text: ModelSection) -> int:
    """Returns the number of routed experts in an MoE layer, or 0 for a dense model."""
    if {"mlp", "moe"} & set(kinds(text)) == {"mlp"}:  # no MoE layer, so ignore transformers' default number of experts
        return 0
    count = text.get("n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts", default=0)
    return int(count) if count > 1 else 0


def active_experts(text: ModelSection) -> int:
    names = "num_experts_per_token", "experts_per_token", "top_k_experts", "moe_k", "moe_topk", "moe_top_k"
    return text.size("num_experts_per_tok", *names)


def window(text: ModelSection) -> int:
    return text.size("sliding_window", "sliding_window_size", "attention_chunk_size")


def kinds(text: ModelSection) -> list[LayerKind]:
    """Returns the kind of each layer."""
    if listed := text.own("hybrid_override_pattern", "layers_block_type"):
        text.own("num_hidden_layers")  # marks the key as read; the list already gives the count
        return _named("hybrid_override_pattern` or `layers_block_type", listed)
    numbers = range(text.size("num_hidden_layers", "n_layer", "num_layers"))
    period = text.own("full_attention_interval", "attn_layer_period")
    has_window = text.own("sliding_window") and text.own("use_sliding_window") is not False
    window_period = text.own("sliding_window_pattern")
    if text.own("compress_ratios"):  # each layer has a window, and some a compressed cache beside it
        return ["window" for _ in numbers]
    if pattern := text.own("hybrid_layer_pattern"):
        return ["window" if pattern[n] else "full" for n in numbers]
    if pattern := text.own("attn_type_list"):
        return ["full" if pattern[n] else "recurrent" for n in numbers]
    if kimi := text.part("linear_attn_config"):
        return ["recurrent" if n + 1 in (kimi.own("kda_layers") or ()) else "full" for n in numbers]
    if len(listed := text.get("layer_types", default=())) >= len(numbers):
        return _named("layer_types", listed[: len(numbers)])
    if len(own := text.own("layer_types") or numbers) < len(numbers):
        raise ValueError(f"`layer_types` names {len(own)} of its {len(numbers)} layers")
    if period:
        offset = text.get("attn_layer_offset", default=period - 1)
        return ["full" if n % period == offset else "recurrent" for n in numbers]
    if has_window and text.own("use_sliding_window"):  # in Qwen, the first layers have no window
        return ["window" if n >= text.get("max_window_layers", default=0) else "full" for n in numbers]
    if has_window:
        return ["full" if window_period and (n + 1) % window_period == 0 else "window" for n in numbers]
    return ["full" for _ in numbers]


def _named(key: str, names: list[str] | str) -> list[LayerKind]:
    if unknown := set(names) - _KIND_OF.keys():
        raise ValueError(f"`{key}` has a kind of layer that is not known, '{min(unknown)}'")
    return [_KIND_OF[name] for name in names]


def state_values(text: ModelSection) -> int:
    """Returns the size of one sequence's state in one recurrent layer, in values."""
    if kimi := text.part("linear_attn_config"):
        return kimi.size("num_heads") * kimi.size("head_dim") ** 2
    if value_heads := text.get("linear_num_value_heads"):
        return int(value_heads) * text.size("linear_key_head_dim") * text.size("linear_value_head_dim")
    if length := text.get("conv_L_cache"):
        return int(length) * width(text)
    return mamba_width(text) * mamba_state(text)


def mamba_width(text: ModelSection) -> int:
    inner = text.get("mamba_num_heads", "mamba_n_heads", default=0) * text.get(
        "mamba_head_dim", "mamba_d_head", default=0
    )
    return int(inner or width(text) * text.size("mamba_expand", "expand"))


def mamba_state(text: ModelSection) -> int:
    return text.size("ssm_state_size", "mamba_d_state", "state_size")
