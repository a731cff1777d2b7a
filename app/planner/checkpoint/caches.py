"""Derives each attention layer's KV size per token, and how many tokens it attends to, from its matrices. Pure."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from math import inf
from typing import NamedTuple

from ray_epd.app.planner.checkpoint import layers
from ray_epd.app.planner.checkpoint.model_config import ModelSection
from ray_epd.app.planner.checkpoint.tensors import Matrices, layer_of

_FUSED = ("qkv_proj", "query_key_value", "c_attn", "Wqkv", "wqkv", "W_pack")
_INDEX_BITS = 8


class LayerCache(NamedTuple):
    values: float  # how many numbers it stores for one token
    pair_flops: float  # the FLOPs for one token to attend to one earlier token
    window: float = inf  # how many of the latest tokens it keeps
    reach: float = inf  # the most of those that a token attends to
    bits: int | None = None  # per stored number; None if `kv_cache_dtype` decides


def of(text: ModelSection, matrices: Matrices) -> tuple[Counter[LayerCache], int]:
    """Returns how many caches of each kind there are, and the number of recurrent layers."""
    width, kinds = layers.width(text), layers.kinds(text)
    rows: dict[int, dict[str, float]] = defaultdict(dict)  # each matrix's output size, by layer and name
    for name, matrix in matrices.items():
        if (number := layer_of(name)) is not None:
            rows[number][name.split(".", 3)[-1] if "cross_attn" not in name else name] = matrix.values / width
    found: Counter[LayerCache] = Counter()
    for number, kind in enumerate(kinds[: len(kinds) - text.get("num_kv_shared_layers", default=0)]):
        if kind in ("full", "window"):
            found.update(_of_layer(text, number, rows[number], layers.window(text) if kind == "window" else inf))
    if not found and "recurrent" not in kinds:
        raise ValueError("no layer of attention was found among the weights of this `model_type`")
    has_convolution = [any(name.endswith("conv1d") for name in rows[number]) for number in range(len(kinds))]
    return found, sum(kind == "recurrent" or convolves for kind, convolves in zip(kinds, has_convolution, strict=True))


def _of_layer(text: ModelSection, number: int, rows: dict[str, float], window: float) -> Iterator[LayerCache]:
    heads, size = layers.heads(text), layers.head_size(text)
    flops = 4 * rows.get("o_proj", heads * size)
    if latent := rows.get("kv_a_proj_with_mqa"):
        values, flops = latent, 2 * heads * sum(map(text.size, ("qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim")))
    elif keys := rows.get("k_proj"):
        values = keys + rows.get("v_proj", keys)  # a model without `v_proj` uses K as V, and the cache stores both
    elif any(name in rows for name in _FUSED):
        values = 2 * layers.kv_heads(text) * size
    elif not (values := rows.get("kv_proj") or rows.get("wkv", 0)):
        return
    index_flops = 2 * text.get("index_n_heads", default=0) * text.get("index_head_dim", default=0)
    reach = text.get("index_topk", default=inf)
    if ratios := text.own("compress_ratios"):
        yield LayerCache(values, flops, window)
        if ratio := ratios[number]:  # the number of tokens that share one entry of the compressed cache
            has_index = any("indexer" in name for name in rows)
            yield LayerCache(values / ratio, flops / ratio, reach=reach * ratio if has_index else inf)
            if has_index:
                yield LayerCache(text.size("index_head_dim") / ratio, index_flops / ratio, bits=_INDEX_BITS)
        return
    if index := rows.get("indexer.wk"):
        yield LayerCache(index, index_flops, bits=_INDEX_BITS)
    sparse = text.part("sparse_attention_config")
    if sparse and (sparse.own("sparse_attention_freq") or [1] * (number + 1))[number]:
        index = sparse.size("sparse_index_dim")
        yield LayerCache(index, 2 * index * sparse.size("sparse_num_index_heads"))
        reach = sparse.size("sparse_topk_blocks") * sparse.size("sparse_block_size")
    yield LayerCache(values, flops, window, reach)
