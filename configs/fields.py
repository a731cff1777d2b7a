"""Building blocks of the schema: value types, the base class of each section, and the wording of errors."""

import re
from collections.abc import Mapping
from types import NoneType
from typing import Annotated, Any, get_args, get_origin

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationError,
    model_validator,
)
from pydantic_core import ErrorDetails

from ray_epd.configs import vllm_spelling
from ray_epd.configs.errors import unknown_key


def _bytes(size: Any) -> int:
    try:
        return int(TypeAdapter(ByteSize).validate_python(size))
    except ValidationError:
        raise ValueError(f"'{size}' is not a size such as 512MiB") from None


def _seconds(duration: Any) -> float:
    match = re.fullmatch(r"\s*(\d*\.?\d+(?:e-?\d+)?)\s*(ms|s|min|)\s*", str(duration), re.IGNORECASE)
    if not match:
        raise ValueError(f"'{duration}' is not a time such as 2s or 100ms")
    return float(match[1]) / {"ms": 1000, "min": 1 / 60}.get(match[2].lower(), 1)


def _normalize(arguments: dict[str, Any]) -> dict[str, Any]:
    """Gives each vLLM argument its canonical name, checks parallel sizes, and turns `512MiB` into bytes."""
    named = vllm_spelling.normalize(arguments)
    for key, value in named.items():
        if key.endswith("_parallel_size") and not (str(value).isdigit() and int(value)):
            raise ValueError(f"{key} must be a whole number above 0")
        if key.endswith("_bytes") and isinstance(value, str) and value.upper().endswith("B"):
            named[key] = _bytes(value)
    return named


VllmArguments = Annotated[dict[str, Any], AfterValidator(_normalize)]
ANY_CASE = BeforeValidator(lambda word: word.lower() if isinstance(word, str) else word)
Size = Annotated[int, BeforeValidator(_bytes), Field(gt=0)]
Duration = Annotated[float, BeforeValidator(_seconds), Field(gt=0, allow_inf_nan=False)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _empty_means_default(cls, given: Any) -> Any:
        """Drops known keys whose value is null, which is how YAML reads a section with all lines commented out."""
        if not isinstance(given, Mapping):
            return given
        return {key: value for key, value in given.items() if value is not None or key not in cls.model_fields}


def describe_error(section: Any, detail: ErrorDetails, whole: str = "args") -> str:
    """Formats a pydantic error about the model `section`. `whole` names the input if the error concerns no key."""
    path = [str(part) for part in detail["loc"]]
    message = detail["msg"].removeprefix("Value error, ")
    if detail["type"] == "extra_forbidden":
        for name in path[:-1]:
            if get_origin(section) is dict:  # `name` is one that the user has chosen, such as a tenant's
                section = get_args(section)[1]
                continue
            kind = section.model_fields[name].annotation
            is_optional = NoneType in get_args(kind)
            section = get_args(kind)[0] if is_optional else kind
        message = unknown_key(path[-1], section.model_fields)
    elif path == ["model"]:
        message = "required: a hub name or a folder"
    return f"{'.'.join(path) or whole}: {message}"
