"""A model's weight matrices, under normalised short names, since checkpoints and transformers name them differently.

Vectors, such as norms and biases, are left out. A *value* is one parameter, whatever its precision. Pure.
"""

import re
from collections.abc import Iterable
from typing import Literal, NamedTuple

Use = Literal["shared", "experts", "head", "embedding", "patches", "merger", "idle"]

_WRAPPERS = re.compile(r"^((model|language_model|text_model|backbone|transformer|thinker|llm|decoder|gpt_neox)\.)+")
_SYNONYMS = {
    r"\b(block_sparse_moe|feed_forward|ffn)\b": "mlp",
    r"\b(attn|attention|self_attention)\b": "self_attn",
    r"\bshared?_experts?\b": "shared_experts",
    r"^(head|output|embed_out)\b": "lm_head",
    r"^(h|blocks)\.": "layers.",
}
_ROUTED = re.compile(r"\bexperts\..*|\bmoe\.(gate_up|gate|up|down)_proj.*")
_STORED_PART = re.compile(r"\.(q?weight\w*|qzeros|scales?|bias|g_idx|input_\w*scale)$")
_LAYER = re.compile(r"layers\.(\d+)\.")
_VISION = re.compile(r"vis(ion|ual)|\bvpm\b|merger|patch_merge|projector|connector|resampler|^mlp1")
_MERGER = re.compile(r"merge|projector|connector|resampler|adapter|embed_vision|^mlp1")
_EMBEDDING = re.compile(r"(^|\.)(embed|embed_in|embed_tokens\w*|\w*embeddings?|embed_positions|wte|wpe)$|tid2eid")
_NOT_LOADED = re.compile(r"^(mtp|talker|token2wav|code2wav)|\.mtp_?")


class Matrix(NamedTuple):
    values: int
    stored_bits: float | None = None  # bits per value, scales included; known only from safetensors headers


Matrices = dict[str, Matrix]  # by short name. One entry has all of a layer's routed experts


def normalised(text: str) -> str:
    for spellings, word in _SYNONYMS.items():
        text = re.sub(spellings, word, text)
    return text


def short(name: str) -> str:
    """Normalises a name: `model.layers.3.block_sparse_moe.experts.17.w1.weight` becomes `layers.3.mlp.experts`."""
    return _ROUTED.sub("experts", _STORED_PART.sub("", normalised(_WRAPPERS.sub("", name))))


def summed(sizes: Iterable[tuple[str, int]]) -> Matrices:
    found: Matrices = {}
    for name, values in sizes:
        found[name] = Matrix(values + (found[name].values if name in found else 0))
    return found


def layer_of(name: str) -> int | None:
    """Returns the index of the language model's layer that has this matrix, or None."""
    return int(found[1]) if (found := _LAYER.match(name)) else None


def is_loaded(name: str, layers: int) -> bool:
    """Whether vLLM loads this matrix. Speculative-decoding layers and audio output modules count as not loaded."""
    return not _NOT_LOADED.search(name) and (layer_of(name) or 0) < layers


def use_of(name: str) -> Use:
    """Classifies a matrix. An `idle` one takes memory, but no token or patch is multiplied by it."""
    if layer_of(name) is not None and not _EMBEDDING.search(name):
        return "experts" if name.endswith(".experts") else "shared"
    if "audio" in name or "speech" in name:
        return "idle"
    if _VISION.search(name):
        return "idle" if re.search(r"pos(ition\w*)?_emb", name) else "merger" if _MERGER.search(name) else "patches"
    return "head" if name.startswith("lm_head") else "embedding" if _EMBEDDING.search(name) else "shared"
