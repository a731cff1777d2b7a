"""Finds a model's `config.json`, in a folder or on the hub, and reads its sections."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download

from ray_epd.configs.errors import DeploymentError
from ray_epd.configs.plain_text import one_line

_TEXT_SECTIONS = ("text_config", "llm_config", "language_config")


class ModelSection:
    """One part of the file. Model families have different names for the same thing, so a lookup takes several."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = values

    def get(self, *names: str, default: Any = None) -> Any:
        return next((self._values[name] for name in names if self._values.get(name) is not None), default)

    def size(self, *names: str) -> int:
        """A number that must be there. A file may leave out one that equals the default of its `model_type`."""
        if self.get(*names) is None:
            from transformers import CONFIG_MAPPING  # not at the top: it takes seconds, and few files need it

            if (kind := self.get("model_type")) in CONFIG_MAPPING:
                defaults = CONFIG_MAPPING[kind]().to_dict() | {"layer_types": None}  # that is for the default depth
                self._values = defaults | dict(self._values)
        if not isinstance(value := self.get(*names), int) or value <= 0:
            raise ValueError(f"it has no whole number for `{names[0]}`; give one in `engine.hf_overrides`")
        return value

    def part(self, *names: str) -> "ModelSection | None":
        return ModelSection(found) if isinstance(found := self.get(*names), Mapping) else None

    @property
    def text(self) -> "ModelSection":
        """The language model's section."""
        return self.part(*_TEXT_SECTIONS) or self


def read(model: str, engine: Mapping[str, Any]) -> ModelSection:
    """Applies `hf_config_path`, `revision` and `hf_overrides` of vLLM's arguments."""
    where = str(engine.get("hf_config_path") or model)
    try:
        if (folder := Path(where).expanduser()).is_dir() or where.startswith(("/", ".", "~")):
            path = folder / "config.json"
        else:
            path = Path(hf_hub_download(where, "config.json", revision=engine.get("revision")))
        overrides = engine.get("hf_overrides") or {}
        whole = _merged(
            json.loads(path.read_bytes()), json.loads(overrides) if isinstance(overrides, str) else overrides
        )
    except (OSError, ValueError, TypeError) as error:
        hint = "`model` may be a folder with only that file"
        raise DeploymentError(f"cannot read config.json of {where} ({one_line(str(error))}); {hint}") from None
    return ModelSection(whole.get("thinker_config") or whole)


def _merged(under: dict[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    return under | {
        key: _merged(under[key], value) if isinstance(under.get(key), dict) and isinstance(value, dict) else value
        for key, value in over.items()
    }
