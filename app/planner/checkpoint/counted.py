"""Computes the matrices from the keys of `config.json`. It is the fallback when no other source has the shapes. Pure.

Only the usual keys are understood. If a file has another key that may change a size, `architecture.read` refuses it.
"""

from collections.abc import Iterator
from math import ceil

from ray_epd.app.planner.checkpoint import layers, tower
from ray_epd.app.planner.checkpoint.model_config import ModelSection
from ray_epd.app.planner.checkpoint.tensors import Matrices, summed

_Sizes = Iterator[tuple[str, int]]


def count(whole: ModelSection) -> Matrices:
    text = whole.text
    width, kinds = layers.width(text), layers.kinds(text)
    vocabulary = text.size("vocab_size") * width
    sizes = [("embed_tokens", vocabulary), ("lm_head", vocabulary), *tower.counted(whole, width)]
    # In Nemotron-H, a layer has only one part (attention, Mamba, MLP or MoE), which its checkpoints call `mixer`.
    has_one_part = "mlp" in kinds or "moe" in kinds
    for number, kind in enumerate(kinds):
        if blocks := text.own("block_configs"):
            parts = list(_searched_block(text, ModelSection(blocks[number]), width))
        else:
            parts = list(_recurrence(text, width)) if kind == "recurrent" else []
            if kind in ("full", "window"):
                parts += _attention(text, width, is_windowed=kind == "window")
            if not (has_one_part and parts):
                is_sparse = kind == "moe" if has_one_part else _is_sparse(text, number)
                parts += _feed_forward(text, width, is_sparse=is_sparse, is_gated=not has_one_part)
        for name, values in parts:
            sizes.append((f"layers.{number}.{'mixer.' + name.partition('.')[2] if has_one_part else name}", values))
    return summed(sizes)


def _attention(text: ModelSection, width: int, kv_heads: int = 0, *, is_windowed: bool = False) -> _Sizes:
    def size(key: str, usual: int) -> int:
        """Returns `usual`, unless this is a sliding-window layer and the config sets `swa_<key>` for those."""
        return int((is_windowed and text.own(f"swa_{key}")) or usual)

    heads = size("num_attention_heads", layers.heads(text))
    if latent := text.get("kv_lora_rank"):
        rope, plain, value = map(text.size, ("qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"))
        queries, query_rank = heads * (rope + plain), text.get("q_lora_rank")
        yield "self_attn.q_b_proj", query_rank * (width + queries) if query_rank else width * queries
        yield "self_attn.kv_a_proj_with_mqa", width * (latent + rope)
        yield "self_attn.kv_b_proj", latent * heads * (plain + value)
    else:
        kv_heads = size("num_key_value_heads", kv_heads or layers.kv_heads(text))
        key = size("head_dim", layers.head_size(text))
        value = size("v_head_dim", text.own("v_head_dim") or key)
        yield "self_attn.q_proj", width * heads * key
        yield "self_attn.k_proj", width * kv_heads * key
        yield "self_attn.v_proj", width * kv_heads * value
    yield "self_attn.o_proj", width * heads * value
    if text.get("attn_output_gate", "attention_output_gate", "mla_use_output_gate"):
        yield "self_attn.g_proj", width * heads * value
    if text.get("index_topk") and latent:
        yield "self_attn.indexer.wk", width * text.size("index_head_dim")


def _recurrence(text: ModelSection, width: int) -> _Sizes:
    if kimi := text.part("linear_attn_config"):
        inner, name = kimi.size("num_heads") * kimi.size("head_dim"), "self_attn"
        inputs = (4 if kimi.own("use_full_rank_gate") else 3) * inner
    elif value_heads := text.get("linear_num_value_heads"):  # a gated delta net
        inner, name = value_heads * text.size("linear_value_head_dim"), "linear_attn"
        inputs = 2 * text.size("linear_key_head_dim") * text.size("linear_num_key_heads") + 2 * inner
    else:
        inner, name = layers.mamba_width(text), "mamba"
        inputs = 2 * inner + 2 * text.get("n_groups", "mamba_n_groups", default=0) * layers.mamba_state(text)
    yield from ((f"{name}.in_proj", width * inputs), (f"{name}.out_proj", width * inner), (f"{name}.conv1d", inner))


def _is_sparse(text: ModelSection, number: int) -> bool:
    dense, listed = text.get("first_k_dense_replace", default=0), text.get("moe_layer_freq", default=1)
    period = text.get("decoder_sparse_step", "interleave_moe_layer_step", "expert_layer_period", default=1)
    is_listed = listed[number] if isinstance(listed, list) else number % listed == 0
    is_listed = is_listed and number not in text.get("mlp_only_layers", default=())
    return bool(layers.experts(text) and is_listed and number >= dense and (number + 1) % period == 0)


def _feed_forward(text: ModelSection, width: int, *, is_sparse: bool, is_gated: bool) -> _Sizes:
    activation = text.get("hidden_act", "hidden_activation", "activation_function", default="silu")
    has_a_gate = activation.startswith(("silu", "swi", "situ", "geglu")) or "gemma" in str(text.own("model_type"))
    matrices = 3 if is_gated and has_a_gate else 2
    dense = "dense_intermediate_size", "intermediate_size_mlp", "intermediate_size", "ffn_dim", "n_inner"
    text.own(*dense)  # marks these keys as read, since a model with only MoE layers may still set them
    if not is_sparse:
        yield "mlp.up_proj", matrices * width * text.size(*dense)
        return
    inner, latent = (
        text.size("moe_intermediate_size", "intermediate_size"),
        text.get("moe_latent_size", "routed_expert_hidden_size"),
    )
    yield "mlp.experts", matrices * (latent or width) * inner * layers.experts(text)
    yield "mlp.gate", width * layers.experts(text)
    if latent:
        yield "mlp.latent_proj", 2 * width * latent
    always = text.get("n_shared_experts", "num_shared_experts", default=int(text.own("model_type") == "llama4_text"))
    sizes = "shared_expert_intermediate_size", "moe_shared_expert_intermediate_size", "shared_intermediate_size"
    yield "mlp.shared_experts.up_proj", matrices * width * text.get(*sizes, "share_expert_dim", default=always * inner)


def _searched_block(text: ModelSection, block: ModelSection, width: int) -> _Sizes:
    """Yields the matrix sizes of one Llama-Nemotron layer.

    That model comes from an architecture search, so each layer has its own sizes, and some lack attention or an MLP.
    """
    for key, name in (("attention", "self_attn"), ("ffn", "mlp")):
        if (part := block.part(key)) is None:
            raise ValueError(f"an entry of `block_configs` has no `{key}`")
        if part.own("replace_with_linear"):
            yield f"{name}.linear", width * width
        elif part.own("no_op"):
            continue
        elif key == "attention":
            yield from _attention(text, width, layers.heads(text) // part.size("n_heads_in_group"))
        else:
            multiple = part.own("ffn_mult")
            inner = 256 * ceil(2 * multiple * width // 3 / 256) if multiple else part.size("intermediate_size")
            yield "mlp.up_proj", 3 * width * inner
