"""Counts what a model has to multiply, read and store, from its `config.json`. Pure.

Norms, biases and the like are left out. A *value* is one number, whatever its bits.
"""

from collections import Counter
from dataclasses import dataclass
from math import inf

from ray_epd.app.sizing.model_config import ModelSection

_RECURRENT = ("linear_attention", "mamba", "conv")
_WINDOWED = ("sliding_attention", "chunked_attention")
_PATTERN = {"M": "mamba", "*": "attention", "-": "mlp", "E": "moe"}  # of Nemotron-H, whose layers have one part each


@dataclass(frozen=True)
class Tower:
    """The vision encoder."""

    layers: int
    width: int
    heads: int
    patch_weights: float  # that each patch is multiplied by
    merger_weights: float  # that each embedding is multiplied by, on its way into the language model
    pixel_values: int  # of a patch, which are copied to the device
    patches: float  # for each embedding
    global_layers: int  # in which a patch attends to its whole picture or tile
    tile_patches: float  # the most in one of those

    @property
    def weights(self) -> float:
        return self.patch_weights + self.merger_weights


@dataclass(frozen=True)
class Architecture:
    layers: int
    width: int
    heads: int
    kv_heads: int  # a cache can be divided among no more ranks than this
    shared_weights: float  # that every token is multiplied by
    expert_weights: float  # of all routed experts
    expert_share: float  # of those, for one token
    head_weights: float
    embedding_weights: float  # 0 if they are the head's
    full_layers: int  # of attention
    window_layers: int
    window: float
    kv_values: int  # for one token in one layer of attention
    pair_flops: int  # for one pair of tokens there
    state_values: int  # for one sequence in all recurrent layers
    longest: int
    tower: Tower | None

    def attended(self, length: float) -> float:
        """How many layers attend to an average token of a sequence of this length."""
        return self.full_layers + self.window_layers * min(1.0, self.window / length)


def of(whole: ModelSection) -> Architecture:
    """Raises ValueError if a size is missing."""
    text = whole.text
    width, heads = text.size("hidden_size", "d_model", "n_embd"), text.size("num_attention_heads", "n_head")
    layers, vocabulary = text.size("num_hidden_layers", "n_layer"), text.size("vocab_size") * width
    kinds = _layer_kinds(text, layers)
    recurrent, windowed = (sum(kinds[kind] for kind in family) for family in (_RECURRENT, _WINDOWED))
    full = layers - recurrent - windowed - kinds["mlp"] - kinds["moe"]
    attention_weights, kv_heads, kv_values, pair_flops = _attention(text, width, heads)
    mixer_weights, state_values = _recurrence(text, width) if recurrent else (0, 0)
    shared, experts, expert_share = _feed_forward(text, width, layers, kinds)
    is_tied = text.get("tie_word_embeddings", default=whole.get("tie_word_embeddings"))
    vision = whole.part("vision_config")
    return Architecture(
        layers=layers,
        width=width,
        heads=heads,
        kv_heads=kv_heads,
        shared_weights=(full + windowed) * attention_weights + recurrent * mixer_weights + shared,
        expert_weights=experts,
        expert_share=expert_share,
        head_weights=vocabulary,
        embedding_weights=0 if is_tied else vocabulary,
        full_layers=full,
        window_layers=windowed,
        window=text.get("sliding_window", "attention_chunk_size") or inf,
        kv_values=kv_values,
        pair_flops=pair_flops,
        state_values=recurrent * state_values,
        longest=text.get("max_position_embeddings", default=1 << 30),
        tower=_tower(whole, vision, width) if vision else None,
    )


def _layer_kinds(text: ModelSection, layers: int) -> Counter[str]:
    """Layers that it does not count have full attention."""
    if listed := text.get("layer_types", "layers_block_type"):
        return Counter(listed)
    if pattern := text.get("hybrid_override_pattern"):
        return Counter(_PATTERN.get(letter, "attention") for letter in pattern)
    if period := text.get("full_attention_interval", "attn_layer_period"):
        return Counter(linear_attention=layers - layers // period)
    if text.get("sliding_window") and text.get("use_sliding_window", default=True):
        usual = {"gemma2": 2, "gemma3_text": 6}.get(text.get("model_type"), layers + 1)
        return Counter(sliding_attention=layers - layers // text.get("sliding_window_pattern", default=usual))
    return Counter()


def _attention(text: ModelSection, width: int, heads: int) -> tuple[int, int, int, int]:
    """One layer's weights, KV heads, KV values for a token, and FLOPs for a pair of tokens."""
    if latent := text.get("kv_lora_rank"):  # MLA: every rank holds the one latent vector
        rope, plain, value = map(text.size, ("qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"))
        queries, query_rank = heads * (rope + plain), text.get("q_lora_rank")
        weights = query_rank * (width + queries) if query_rank else width * queries
        weights += width * (latent + rope) + latent * heads * (plain + value) + heads * value * width
        return weights, 1, latent + rope, 2 * heads * (rope + plain + value)
    kv_heads, head = text.get("num_key_value_heads") or heads, text.get("head_dim") or width // heads
    return 2 * width * head * (heads + kv_heads), kv_heads, 2 * kv_heads * head, 4 * heads * head


def _recurrence(text: ModelSection, width: int) -> tuple[int, int]:
    """One layer's weights, and the values of its state."""
    if value_heads := text.get("linear_num_value_heads"):  # a gated delta net
        key, values = text.size("linear_key_head_dim"), value_heads * text.size("linear_value_head_dim")
        return width * (2 * key * text.size("linear_num_key_heads") + 3 * values), key * values
    inner = text.get("mamba_num_heads", default=0) * text.get("mamba_head_dim", default=0)
    inner = inner or width * text.get("mamba_expand", "expand", default=2)
    return 3 * width * inner, inner * text.get("mamba_d_state", "ssm_state_size", "state_size", default=1)


def _feed_forward(text: ModelSection, width: int, layers: int, kinds: Counter[str]) -> tuple[float, float, float]:
    """The weights that every token uses, those of all routed experts, and the share of these that it uses."""
    is_single = bool(kinds["mlp"] or kinds["moe"])
    column = width * (2 if is_single or text.get("model_type") in ("gpt2", "opt", "gpt_neox", "phi") else 3)
    experts = text.get("n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts", default=0)
    if not experts and text.get("moe_intermediate_size") and text.get("num_experts") is None:
        raise ValueError("it does not say how many experts there are; give `num_experts` in `engine.hf_overrides`")
    if experts <= 1:
        inner = text.size("intermediate_size", "ffn_dim", "n_inner")
        return (kinds["mlp"] if is_single else layers) * column * inner, 0, 0
    inner = text.size("moe_intermediate_size", "intermediate_size")
    period = text.get("decoder_sparse_step", "interleave_moe_layer_step", "expert_layer_period", default=1)
    sparse = (layers - text.get("first_k_dense_replace", default=0)) // period
    sparse, dense = (kinds["moe"], kinds["mlp"]) if is_single else (sparse, layers - sparse)
    always = text.get(
        "shared_expert_intermediate_size", "moe_shared_expert_intermediate_size", "shared_intermediate_size"
    )
    always = always or inner * text.get("n_shared_experts", default=int(text.get("model_type") == "llama4_text"))
    shared = column * (dense * text.get("intermediate_size_mlp", "intermediate_size", default=inner) + sparse * always)
    return (
        shared,
        column * sparse * experts * inner,
        text.size("num_experts_per_tok", "experts_per_token", "moe_k", "moe_topk") / experts,
    )


def _tower(whole: ModelSection, vision: ModelSection, text_width: int) -> Tower:
    layers, width = vision.size("depth", "num_hidden_layers"), vision.size("embed_dim", "hidden_size")
    inner = vision.get("intermediate_size") or width * vision.get("mlp_ratio", default=4)
    matrices = 3 if vision.get("hidden_act") == "silu" else 2
    merge = vision.get("spatial_merge_size") or whole.get("spatial_merge_size", "scale_factor")
    side, patch = vision.get("image_size"), vision.get("patch_size", default=14)
    has_tiles = isinstance(side, int) and isinstance(patch, int) and not vision.get("spatial_merge_size")
    tile = (side / patch) ** 2 if has_tiles else inf
    if has_tiles and (per_tile := whole.get("mm_tokens_per_image")):
        patches = tile / per_tile
    else:
        patches = (
            merge or 1 / whole.get("downsample_ratio", default=vision.get("pixel_shuffle_ratio", default=1))
        ) ** 2
    global_layers = len(vision.get("fullatt_block_indexes", default=range(layers)))
    pixels = 3 * vision.get("temporal_patch_size", default=1) * (patch if isinstance(patch, int) else 14) ** 2
    patch_weights = width * (pixels + layers * (4 * width + matrices * inner))
    mergers = 1 + len(vision.get("deepstack_visual_indexes", default=()))
    merger_weights = mergers * patches * width * (patches * width + text_width)
    if whole.get("mm_tokens_per_image"):  # Gemma averages its patches, and projects only the result
        merger_weights = width * text_width
    heads = vision.get("num_heads", "num_attention_heads", default=16)
    return Tower(layers, width, heads, patch_weights, merger_weights, pixels, patches, global_layers, tile)
