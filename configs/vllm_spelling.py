"""Normalizes each spelling that vLLM's parser accepts to one form: the field's name, with its complete value.

This happens once, as the config is read, so that placement, the merging of roles and the list of refused arguments all
see the same keys. Unknown keys pass through, for `vllm_args.problem_with` to name.
"""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ray_epd.configs import vllm_args

_POWERS = {"k": 1, "m": 2, "g": 3, "t": 4}


def normalize(arguments: Mapping[str, Any], shared: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Returns the arguments by their field names, with dotted keys folded into nested mappings.

    A dotted key that ends in `+` extends a list, which may come from `shared`. Raises ValueError if two keys set the
    same thing differently.
    """
    named: dict[str, Any] = {}
    # Whole values first, then the dotted keys that change their parts.
    for key in sorted(arguments, key=lambda key: (key.count("."), key.endswith("+"))):
        flag, *path = key.split(".")
        name, value = (_read_dotted if path else _read_undotted)(flag, arguments[key])
        _put(named, [name, *path], value, key, shared)
    return {name: _unquoted(value) if name in vllm_args.UNTYPED else value for name, value in named.items()}


def inherit(shared: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """Normalizes a role's `own` arguments, given the `shared` ones under the top-level `engine`.

    A dotted key changes only a part of the shared argument's value. A key without dots replaces the whole value.
    """
    replaced = normalize({key: value for key, value in own.items() if "." not in key})
    kept = {name: decoded(value) for name, value in shared.items() if name not in replaced}
    return {name: _merged(kept.get(name), value) for name, value in normalize(own, kept).items()}


def _meaning(flag: str) -> vllm_args.Meaning:
    """Returns what a flag or its abbreviation sets. An unknown flag stands for itself."""
    word, known = flag.lstrip("-").replace("-", "_"), vllm_args.spellings()
    if word in known:
        return known[word]
    # vLLM accepts any prefix that only one flag has. We also require the prefix to end at a word boundary, so that a
    # name with its last letters missing is still reported as a typo.
    longer = {meaning for spelling, meaning in known.items() if spelling.startswith(word)}
    if len(longer) == 1 and any(spelling.startswith(f"{word}_") for spelling in known):
        return longer.pop()
    return vllm_args.Meaning(word)


def _read_undotted(flag: str, value: Any) -> tuple[str, Any]:
    """Returns the field that a key without dots sets, and its value. None leaves the field at its default."""
    if level := re.fullmatch(r"-?O=?(\d?)", flag):
        if level[1]:  # as in -O3
            value = int(level[1]) if value is None or _is_on(flag, value) else None
        return "optimization_level", value
    meaning = _meaning(flag)
    if meaning.negated and not flag.lstrip("-").startswith("no") and value is not None:  # `disable_x` for `enable_x`
        return meaning.name, not _is_on(flag, value)
    if meaning.negated:  # `no-x: false` is a flag that was not given, as in vLLM's own config files
        return meaning.name, False if value is None or _is_on(flag, value) else None
    if value is None and flag.startswith("-") and meaning.switch:  # a bare `--x`, as on a command line
        return meaning.name, True
    return meaning.name, value


def _is_on(flag: str, value: Any) -> bool:
    if str(value).lower() not in ("true", "false"):
        raise ValueError(f"{flag} must be true or false")
    return str(value).lower() == "true"


def _read_dotted(flag: str, value: Any) -> tuple[str, Any]:
    """Returns the field that a dotted key sets a part of, and the part's value.

    A number with a unit, such as `8k`, is converted here. Any other text is left for `_put` to parse as JSON.
    """
    return _meaning(flag).name, without_unit(value)


def without_unit(value: Any) -> Any:
    """Converts a number with a suffix as vLLM does: `8k` is 8,000 and `8K` is 8,192. Other values are unchanged."""
    if isinstance(value, str) and (number := re.fullmatch(r"(\d+(?:\.\d+)?)([kmgt])|(\d+)([KMGT])", value)):
        digits, unit = filter(None, number.groups())
        return int(float(digits) * (1000 if unit.islower() else 1024) ** _POWERS[unit.lower()])
    return value


def _put(named: dict[str, Any], path: list[str], value: Any, key: str, shared: Any) -> None:
    """Sets the value at `path` within `named`, creating the mappings on the way.

    If a dotted path ends in `+`, the value is appended to the list there, or else to the one at the same path in
    `shared`. `key` is the user's spelling, for error messages.
    """
    *parents, last = path
    for parent in parents:
        inner = decoded(named.get(parent)) or {}
        if not isinstance(inner, dict):
            raise ValueError(f"{key} sets a part of {parent}, whose value has no parts")
        named[parent] = dict(inner)  # a copy, since YAML's anchors share their values
        named = named[parent]
        shared = shared.get(parent) if isinstance(shared, dict) else None
    if parents and last.endswith("+"):
        items = value if isinstance(value, list) else str(value).split(",")
        earlier = named.get(last[:-1], shared.get(last[:-1]) if isinstance(shared, dict) else None)
        named[last[:-1]] = [*(earlier if isinstance(earlier, list) else ()), *items]
        return
    value = decoded(value) if parents else value
    if named.get(last) is None:
        named[last] = value
    elif value is not None and _unquoted(named[last]) != _unquoted(value):
        raise ValueError(f"{key} sets {'.'.join(path)} a second time, to another value; keep one")


def _merged(under: Any, over: Any) -> Any:
    if isinstance(under, dict) and isinstance(over, dict):
        return under | {key: _merged(under.get(key), value) for key, value in over.items()}
    return over


def decoded(value: Any) -> Any:
    """Parses a string that is valid JSON, and returns any other value unchanged."""
    if isinstance(value, str):
        with suppress(ValueError):
            return json.loads(value)
    return value


def _unquoted(value: Any) -> Any:
    """Turns text that spells a boolean or a number into one, at any depth, since "false" would count as true."""
    if isinstance(value, dict):
        return {key: _unquoted(item) for key, item in value.items()}
    if isinstance(value, list):
        return [*map(_unquoted, value)]
    if isinstance(value, str) and re.fullmatch(r"true|false|-?(0|[1-9]\d*)(\.\d+)?(e[-+]?\d+)?", value, re.I | re.A):
        return json.loads(value.lower())
    return value
