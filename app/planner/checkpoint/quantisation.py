"""Which of a model's matrices are quantised, and how, according to the checkpoint or to vLLM's arguments. Pure."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from fnmatch import translate
from typing import Any, NamedTuple

from ray_epd.app.planner.checkpoint.model_config import Checkpoint, ModelSection
from ray_epd.app.planner.checkpoint.tensors import layer_of, normalised, short, use_of

_EXCLUSIONS = (
    "ignore",
    "exclude_modules",
    "modules_to_not_convert",
    "ignored_layers",
    "exclude",
    "llm_int8_skip_modules",
)
_RULES_NOT_READ = (
    "dynamic",
    "extra_config",
    "layer_quant_config",
    "layer_type_quant_config",
    "modules_in_block_to_quantize",
)
_WRAPPERS = ("", "model.", "model.language_model.", "language_model.model.", "backbone.")


class NumberFormat(NamedTuple):
    bits: int
    products: int = 16  # the precision of its matmuls in bits, on a device that supports it
    scale_bits: float = 0.0  # the storage for scales, in bits per weight


_FP8, _NVFP4, _MXFP4 = NumberFormat(8, 8), NumberFormat(4, 4, 8 / 16), NumberFormat(4, 16, 8 / 32)
_BY_NAME = {  # the first key that is a substring of the quantisation method's name applies
    "w4a16_nvfp4": _NVFP4._replace(products=16),
    "w4a8": NumberFormat(4, 8, 16 / 128),
    "w8a16": NumberFormat(8),
    "experts_int8": NumberFormat(8),
    "mxfp4": _MXFP4,
    "mxfp8": NumberFormat(8, 8, 8 / 32),
    "fp4": _NVFP4,
    **dict.fromkeys(("fp8", "int8", "w8a8"), _FP8),
}
_IN_GROUPS = ("awq", "gptq", "wna16", "w4a16", "auto-round", "int4", "bitsandbytes")
_OF_EXPERTS_ALONE = ("mxfp4", "experts_int8")


class _NameList:
    """A checkpoint's list of names, parts of names, globs, and regular expressions that begin with `re:`."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self._names, expressions = set[str](), []
        for pattern in patterns:
            if pattern.startswith("re:"):
                expressions.append(normalised(pattern.removeprefix("re:")))
            elif "*" in pattern:
                expressions += [translate(short(pattern)), translate(f"{short(pattern)}.*")]
            else:
                self._names.add(short(pattern))
        try:
            self._expression = re.compile("|".join(f"(?:{one})" for one in expressions)) if expressions else None
        except re.error as error:
            raise ValueError(f"a `re:` pattern in its `quantization_config` is not valid: {error}") from None

    def __contains__(self, name: str) -> bool:
        parts = name.split(".")
        if any(".".join(parts[a:b]) in self._names for b in range(len(parts) + 1) for a in range(b)):
            return True
        ends = ("", ".0.up_proj") if name.endswith(".experts") else ("",)
        spellings = (wrapper + name + end for wrapper in _WRAPPERS for end in ends)
        return self._expression is not None and any(map(self._expression.match, spellings))


class Quantisation:
    def __init__(self, files: Checkpoint, engine: Mapping[str, Any]) -> None:
        stated = ModelSection(files.quantisation)
        self.is_stored = bool(files.quantisation)
        self._unread = [key for key in _RULES_NOT_READ if stated.own(key)]
        self.kv_type = stated.own("kv_cache_quant_algo") or _kv_scheme(stated)
        self._excluded = _NameList(name for key in _EXCLUSIONS for name in stated.own(key) or ())
        self._named: list[tuple[_NameList, NumberFormat | None]] = []
        self._usual: NumberFormat | None = None  # the default format of the layers' matrices
        self._experts = _MXFP4._replace(products=8) if files.whole.text.own("expert_dtype") == "fp4" else None
        self._is_partial = False  # if True, exclusions apply only to the per-layer formats, and not to `_usual`
        if by_layer := stated.own("quantized_layers"):
            self._name_layers(by_layer)
            if stated.own("quant_method") == "fp8":  # an FP8 checkpoint, with some matrices quantised further
                self._usual, self._is_partial = _FP8, True
        elif groups := stated.own("config_groups"):
            self._name_groups(groups.values())
        elif quark := stated.part("global_quant_config"):
            self._usual = _format(str((quark.own("weight") or {}).get("dtype")), stated, "global_quant_config")
        elif method := stated.own("quant_algo", "quant_method") or engine.get("quantization"):
            key = "quant_algo" if stated.own("quant_algo") else "quant_method" if self.is_stored else "quantization"
            found = _format("fp8" if method == "modelopt" and not self.is_stored else str(method), stated, key)
            if any(name in str(method).lower() for name in _OF_EXPERTS_ALONE):
                self._experts = found
            else:
                self._usual = found
        elif self.is_stored:
            raise ValueError("its `quantization_config` has no `quant_method`")

    def of(self, name: str) -> NumberFormat | None:
        """Returns a matrix's number format, or None if it is not quantised."""
        if name in self._excluded and not self._is_partial:
            return None
        for names, found in self._named:
            if name in names:
                return found
        if layer_of(name) is None or name.endswith((".gate", ".router", "conv1d")):
            return None
        return self._experts if self._experts and use_of(name) == "experts" else self._usual

    def check(self, names: Iterable[str]) -> None:
        """Raises ValueError if the config alone cannot tell which of these matrices are quantised."""
        if self._unread:
            raise ValueError(f"which weights `{self._unread[0]}` applies to can be told only from the weights' files")
        if self._named and not any(name in listed for name in names for listed, _ in self._named):
            raise ValueError("`quantized_layers` or the `targets` of `config_groups` name none of the model's weights")

    def _name_layers(self, by_layer: Mapping[str, Mapping[str, Any]]) -> None:
        names = defaultdict(list)
        for name, entry in by_layer.items():
            names[str(entry.get("quant_algo"))].append(name)
        for method, listed in names.items():
            found = None if method == "FLOAT" else _format(method, ModelSection({}), "quantized_layers")
            self._named.append((_NameList(listed), found))

    def _name_groups(self, groups: Iterable[Mapping[str, Any]]) -> None:
        for group in groups:
            if not (weights := group.get("weights")):
                continue
            size = weights.get("group_size") or 0  # how many weights share one scale
            scale = (8 if weights.get("type") == "float" else 16) / size if size > 0 else 0.0
            found = NumberFormat(weights["num_bits"], (group.get("input_activations") or {}).get("num_bits", 16), scale)
            targets = group.get("targets") or ["Linear"]
            if "Linear" in targets:
                self._usual = found
            elif all(re.fullmatch(r"[A-Z]\w*(MoE|Moe|Experts)\w*", target) for target in targets):
                self._experts = found
            else:
                self._named.append((_NameList(targets), found))


def _kv_scheme(stated: ModelSection) -> Any:
    """Returns `kv_cache_scheme` as the name of a type. A checkpoint gives it as such a name, or as a number of bits."""
    if scheme := stated.part("kv_cache_scheme"):
        return f"fp{scheme.own('num_bits') or 8}"
    return stated.own("kv_cache_scheme")


def _format(method: str, stated: ModelSection, key: str) -> NumberFormat:
    word = method.lower()
    if found := next((found for name, found in _BY_NAME.items() if name in word), None):
        return found
    if any(name in word for name in _IN_GROUPS):
        group = stated.own("group_size", "q_group_size") or 128
        bits = 8 if stated.own("load_in_8bit") else stated.own("bits", "w_bit") or 4
        return NumberFormat(bits, 16, (16 + bits) / group if group > 0 else 0.0)
    raise ValueError(f"the size of weights with `{key}` '{method}' is not known; use `epd profile`")
