"""The matrices of transformers' own model, built on torch's meta device, where they have shapes and no memory."""

import inspect
import json
import re
from importlib.util import find_spec
from typing import Any

from ray_epd.app.planner.checkpoint.model_config import ModelSection
from ray_epd.app.planner.checkpoint.tensors import Matrices, short, summed
from ray_epd.configs.plain_text import one_line


def build(whole: ModelSection) -> tuple[Matrices, set[str]] | None:
    """Returns the model's matrices, and the set of words in its source code in transformers.

    A config key that is not among those words is one that the model cannot have read. Returns None if torch is not
    installed, or transformers has no such model. Code that comes with a checkpoint is never run.
    """
    if not (whole.own("architectures", "model_type") and find_spec("torch") and (kind := _model_class(whole))):
        return None
    import torch

    values = {key: value for key, value in whole.values.items() if key not in ("model_type", "quantization_config")}
    try:
        config = kind.config_class.from_dict(json.loads(json.dumps(values)))  # a copy: `from_dict` mutates its input
        with torch.device("meta"):
            model = kind._from_config(config, attn_implementation="eager")
    except Exception as error:  # each model refuses a file in its own way
        raise ValueError(f"transformers cannot build {kind.__name__} from it: {one_line(str(error))}") from None
    text = config.get_text_config()
    if (width := whole.text.own("hidden_size")) and (text is config) != (whole.text is whole):
        return None  # the file nests its keys differently than this class expects, so the class has used its defaults
    if width and getattr(text, "hidden_size", width) != width:
        return None
    modules = {inspect.getmodule(type(part)) for part in (config, text, *model.modules())}
    code = " ".join(inspect.getsource(m) for m in modules if m and m.__name__.startswith("transformers.models"))
    sizes = ((short(name), weight.numel()) for name, weight in model.named_parameters() if weight.ndim > 1)
    return summed(sizes), set(re.findall(r"\w+", code))


def _model_class(whole: ModelSection) -> Any:
    """Returns transformers' class for the model, or None. As in vLLM, `architectures` wins over `model_type`."""
    import transformers
    from transformers.models.auto import modeling_auto as auto

    by_type = (auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES, auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    names = [*(whole.own("architectures") or ()), *(table.get(whole.own("model_type"), "") for table in by_type)]
    return next((kind for name in names if hasattr(kind := getattr(transformers, name, None), "config_class")), None)
