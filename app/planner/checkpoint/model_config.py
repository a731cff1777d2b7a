"""Finds a model's `config.json` and the files beside it, in a folder or on the hub, and reads their sections."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError

from ray_epd.configs.errors import DeploymentError
from ray_epd.configs.plain_text import one_line

_TEXT_SECTIONS = ("text_config", "llm_config", "language_config")
_MAY_SET_A_SIZE = re.compile(
    r"size|dim|head|expert|layer|rank|moe|ffn|mlp|block|att(entio)?n|window|latent|kv|mamba|ssm|hidden|width|pattern"
)
# Keys that are safe to ignore, even if they match the pattern above. They concern positions, MoE routing, training,
# speculative decoding or tiny weights, or they are sums of other keys.
_SETS_NO_SIZE = re.compile(
    r"mtp|nextn|dspark|rope|rotary|position|token_id|_ngram|conv_kernel|expert_group|router|attn_res|tuning|time_step|interleave$"
    r"|^(ep_size|chunk_size|max_window_layers|mamba_chunk_size|mamba_d_conv|query_pre_attn_scalar|attn_temperature|qk_head_dim)"
)


class ModelSection:
    """A `config.json`, or one nested section of it. It remembers which keys have been looked up.

    Model families use different keys for the same thing, so each lookup takes several alternative names.
    """

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.values = values
        self._asked: set[str] = set()

    def own(self, *names: str) -> Any:
        """Returns the value of the first of these keys that the section itself sets, or None."""
        self._asked.update(names)
        return next((self.values[name] for name in names if self.values.get(name) is not None), None)

    def get(self, *names: str, default: Any = None) -> Any:
        """Like `own`, but falls back to transformers' defaults for the `model_type`, and then to `default`."""
        if (value := self.own(*names)) is not None:
            return value
        return next((self._filled_in[name] for name in names if self._filled_in.get(name) is not None), default)

    def size(self, *names: str) -> int:
        """Returns a required positive integer. Raises ValueError if there is none."""
        if not isinstance(value := self.get(*names), int) or value <= 0:
            raise ValueError(f"it has no whole number for `{names[0]}`; give one in `engine.hf_overrides`")
        return value

    def part(self, *names: str) -> "ModelSection | None":
        return ModelSection(found) if isinstance(found := self.own(*names), Mapping) else None

    @cached_property
    def text(self) -> "ModelSection":
        """The language model's section."""
        return self.part(*_TEXT_SECTIONS) or self

    def unread_sizes(self) -> list[str]:
        """Returns the keys that have not been looked up so far, although their names suggest that they set a size."""
        return [
            key
            for key, value in self.values.items()
            if value and type(value) in (int, list, dict) and key not in self._asked
            if _MAY_SET_A_SIZE.search(key) and not _SETS_NO_SIZE.search(key) and (key, value) != ("moe_layer_freq", 1)
        ]

    @cached_property
    def _filled_in(self) -> dict[str, Any]:
        if not (kind := self.values.get("model_type")):
            return {}
        from transformers import CONFIG_MAPPING  # not at the top: it takes seconds, and `--profile` does not need it

        # Each config class raises its own kinds of errors. If a default is missing as a result, `size` names the key.
        with suppress(Exception):
            if not CONFIG_MAPPING[kind].sub_configs:
                return dict(CONFIG_MAPPING[kind].from_dict(json.loads(json.dumps(self.values))).to_dict())
        return {}


class Checkpoint(NamedTuple):
    whole: ModelSection
    quantisation: Mapping[str, Any]  # the quantisation settings, gathered from all of the model's config files
    # The weights' folder or hub name. None if vLLM's arguments may change the shapes from those in the weights' files.
    weights: Path | str | None = None
    revision: str | None = None


def read(model: str, engine: Mapping[str, Any]) -> Checkpoint:
    """Reads a model's config files, applying vLLM's `hf_config_path`, `revision` and `hf_overrides`."""
    where, revision = str(engine.get("hf_config_path") or model), engine.get("revision")
    is_folder = (folder := Path(where).expanduser()).is_dir() or where.startswith(("/", ".", "~"))

    def file(name: str) -> dict[str, Any]:
        try:
            path = folder / name if is_folder else Path(hf_hub_download(where, name, revision=revision))
            return dict(json.loads(path.read_bytes()))
        except (OSError, ValueError, TypeError, EntryNotFoundError) as error:
            if name != "config.json" and isinstance(error, FileNotFoundError | EntryNotFoundError):
                return {}
            hint = "; `model` may be a folder with only that file" * (name == "config.json")
            raise DeploymentError(f"cannot read {name} of {where} ({one_line(str(error))}){hint}") from None

    overrides = engine.get("hf_overrides") or {}
    try:
        overrides = dict(json.loads(overrides) if isinstance(overrides, str) else overrides)
    except (ValueError, TypeError) as error:
        raise DeploymentError(f"engine.hf_overrides: {error}") from None
    values = _merged(file("config.json"), overrides)
    whole = ModelSection(values.get("thinker_config") or values)
    stated = values.get("quantization_config") or whole.text.own("quantization_config", "compression_config") or {}
    if not isinstance(stated, dict):
        raise DeploymentError(f"cannot read config.json of {where}: its `quantization_config` is not an object")
    quantisation = (file("hf_quant_config.json").get("quantization") or {}) | stated
    by_weight = file("quant_model_description.json").items()  # Ascend's
    if layers := {name: {"quant_algo": method} for name, method in by_weight if name.endswith(".weight")}:
        quantisation = {"quantized_layers": layers}
    is_changed = where != model or _changes_a_size(overrides)
    return Checkpoint(whole, quantisation, None if is_changed else folder if is_folder else where, revision)


def _changes_a_size(overrides: Mapping[str, Any]) -> bool:
    sections = [overrides, *(value for value in overrides.values() if isinstance(value, dict))]
    return any(ModelSection(section).unread_sizes() for section in sections)


def _merged(under: dict[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    return under | {
        key: _merged(under[key], value) if isinstance(under.get(key), dict) and isinstance(value, dict) else value
        for key, value in over.items()
    }
