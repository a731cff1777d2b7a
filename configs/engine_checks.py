"""Checks the vLLM arguments of a config: each by itself, and across the roles. Each mistake is one line of text."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from ray_epd.configs import vllm_args

_PREFILL_AND_DECODE = ("prefill", "decode")


def unusable_arguments(places: Mapping[str, Mapping[str, Any]]) -> Iterator[str]:
    """Yields each argument that is unknown or refused. `places` maps keys such as `decode.engine` to arguments."""
    for place, arguments in places.items():
        for key, value in arguments.items():
            if problem := vllm_args.problem_with("api" if place == "api" else "engine", key, value):
                yield f"{place}.{key}: {problem}"


def disagreements(engines: Mapping[str, Mapping[str, Any]], *, allow_mixed_weights: bool) -> Iterator[str]:
    """Yields each argument that must be equal across roles but is not. `engines` maps active roles to arguments."""
    rules: list[tuple[Collection[str], Collection[str], str]] = [
        (vllm_args.SAME_FOR_ALL_ROLES, engines, ""),
        (vllm_args.SAME_FOR_PREFILL_AND_DECODE, _PREFILL_AND_DECODE, ""),
    ]
    if not allow_mixed_weights:
        choice = ", or accept answers that neither model would give alone, with `allow_mixed_weights: true`"
        rules.append((vllm_args.OF_THE_WEIGHTS, engines, choice))
        rules.append((vllm_args.OF_THE_LANGUAGE_MODEL, _PREFILL_AND_DECODE, choice))
        if len({engine.get("load_format") == "dummy" for engine in engines.values()}) > 1:
            rules.append((["load_format"], engines, choice))
    for keys, roles, alternative in rules:
        for key in keys:
            values = {role: engines[role].get(key, "the default") for role in roles if role in engines}
            if any(str(value) != str(values["decode"]) for value in values.values()):
                seen = ", ".join(f"{role} has {value}" for role, value in values.items())
                yield f"{key}: the roles disagree ({seen}); set it once, under `engine`{alternative}"
