"""How many bits a model's numbers have in an engine, by its `config.json` and vLLM's arguments. Pure."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ray_epd.app.sizing.model_config import ModelSection

_FOUR_BIT_WEIGHTS = ("awq", "gptq", "bitsandbytes", "wna16", "w4a16", "auto-round", "gguf", "mxfp4", "int4")
_EIGHT_BITS = ("fp8", "int8", "w8a8", "modelopt", "ascend", "quark")
_SCALES = 0.5  # bits for each weight of under eight


class Precision(NamedTuple):
    plain: int  # of whatever is not quantised: activations, the head, the vision tower
    weights: float  # of the layers
    products: int  # in which the layers multiply, on a device that can
    kv: int


def of(whole: ModelSection, engine: Mapping[str, Any]) -> Precision:
    """Raises ValueError for a quantisation that it does not know."""
    # With `auto`, vLLM runs a checkpoint of 32 bits in 16.
    plain = 32 if engine.get("dtype") in ("float32", "float") else 16
    stored = whole.part("quantization_config") or whole.text.part("quantization_config") or ModelSection({})
    weights, products = _layers(stored, str(engine.get("quantization") or ""), plain)
    cache = str(engine.get("kv_cache_dtype") or "auto")
    if cache == "auto":
        kv = 8 if stored.get("kv_cache_scheme", "kv_cache_quant_algo") else plain
    else:
        kv = 4 if "fp4" in cache else 8 if "8" in cache else 16
    return Precision(plain, weights + _SCALES * (weights < 8), products, kv)


def _layers(stored: ModelSection, argument: str, plain: int) -> tuple[int, int]:
    if group := next(iter(stored.get("config_groups", default={}).values()), None):
        return group["weights"]["num_bits"], (group.get("input_activations") or {}).get("num_bits", plain)
    method = str(stored.get("quant_algo") or stored.get("quant_method") or argument).lower()
    if not method:
        return plain, plain
    if any(name in method for name in _FOUR_BIT_WEIGHTS):
        return 8 if stored.get("load_in_8bit") else stored.get("bits", default=4), plain
    if "fp4" in method:
        return 4, 4
    if any(name in method for name in _EIGHT_BITS):
        return 8, 8
    raise ValueError(f"the size of weights with the quantisation '{method}' is not known; use `epd profile`")
