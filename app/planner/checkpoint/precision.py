"""The precision of a model's weights and KV in an engine, as the model's files and vLLM's arguments set it. Pure."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from ray_epd.app.planner.checkpoint.architecture import Architecture
from ray_epd.app.planner.checkpoint.model_config import Checkpoint
from ray_epd.app.planner.checkpoint.quantisation import Quantisation
from ray_epd.app.planner.checkpoint.tensors import Use, use_of

# Bits per KV value, scales included. The first key that is a substring of `kv_cache_dtype` applies.
_KV_BITS = {"k8v4": 6.25, "k3v4": 3.75, "3bit": 3.25, "4bit": 4.25, "int4": 4.25, "fp4": 4.5, "8": 8, "16": 16}


class Precision(NamedTuple):
    plain: int  # bits of whatever is not quantised, such as activations
    kv: float  # bits
    weight_bytes: Mapping[Use, float]
    products: Mapping[int, float]  # the layers' active parameters per token, keyed by the bits of the multiplication


def of(model: Architecture, files: Checkpoint, engine: Mapping[str, Any]) -> Precision:
    # With `dtype: auto`, vLLM runs even a float32 checkpoint in 16 bits.
    plain = 32 if engine.get("dtype") in ("float32", "float") else 16
    quantisation = Quantisation(files, engine)
    if not any(matrix.stored_bits for matrix in model.matrices.values()):
        quantisation.check(model.matrices)
    weight_bytes, products = defaultdict[Use, float](float), defaultdict[int, float](float)
    for name, (values, stored_bits) in model.matrices.items():
        use, narrow = use_of(name), quantisation.of(name)
        bits = narrow.bits + narrow.scale_bits if narrow else plain
        if stored_bits and (stored_bits < 16 or quantisation.is_stored):  # the safetensors headers override the config
            bits, narrow = (stored_bits, narrow) if stored_bits < 16 else (plain, None)
        weight_bytes[use] += values * bits / 8
        share = {"shared": 1.0, "experts": model.expert_share}.get(use, 0.0)
        products[narrow.products if narrow and narrow.products < 16 else plain] += share * values
    return Precision(plain, _kv_bits(engine, quantisation) or plain, weight_bytes, products)


def _kv_bits(engine: Mapping[str, Any], quantisation: Quantisation) -> float | None:
    """Returns the bits per KV value, or None if neither `kv_cache_dtype` nor the checkpoint names a type for KV."""
    key, name = "kv_cache_dtype", engine.get("kv_cache_dtype") or "auto"
    if name == "auto":
        key, name = "kv_cache_quant_algo", quantisation.kv_type
    if not name:
        return None
    if bits := next((bits for part, bits in _KV_BITS.items() if part in str(name).lower()), None):
        return bits
    raise ValueError(f"the size of KV with `{key}` '{name}' is not known; use `epd profile`")
