"""Reads a Serve config file, and finds our application in it."""

import re
from copy import deepcopy
from io import BytesIO
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from pydantic import ValidationError

from ray_epd.configs import serve_keys, vllm_args
from ray_epd.configs.errors import DeploymentError
from ray_epd.configs.schema import ROLES, Config, parse

IMPORT_PATH = "ray_epd.app:build"
FLEET, PROXY = "Fleet", "EPDProxy"  # the names of our deployments


class ServeFile(NamedTuple):
    serve: dict[str, Any]  # the whole file
    config: Config  # our application's `args`
    host: str | None
    port: int
    route_prefix: str


class Reading(NamedTuple):
    served: ServeFile | None  # without the faulty keys; None if the file does not even name a model
    mistakes: list[str]
    doubts: list[str]  # warnings about keys that have no effect, which may be intended


def read(path: Path) -> ServeFile:
    """Reads and validates a Serve config file.

    Raises DeploymentError if the file cannot be read, lacks our application, or has mistakes. The message has one line
    for each mistake.
    """
    served, mistakes, _ = examine(path)
    if mistakes or served is None:
        raise DeploymentError("the config has mistakes:\n" + "\n".join(f"  {line}" for line in mistakes))
    return served


def examine(path: Path) -> Reading:
    """Reads the file and collects all its mistakes. Raises DeploymentError only if it cannot be read as YAML."""
    serve, document = _load(path)
    ignored = list(serve_keys.ignored(serve, document)) if document else []
    mistakes, doubts = [str(key) for key in ignored if key.is_slip], [str(key) for key in ignored if not key.is_slip]
    try:
        application = next(app for app in serve["applications"] if app.get("import_path") == IMPORT_PATH)
    except (TypeError, KeyError, AttributeError, StopIteration):
        return Reading(None, [*mistakes, f"{path} has no application with `import_path: {IMPORT_PATH}`"], doubts)
    config, in_args = _valid_part(application.get("args") or {})
    mistakes += in_args
    http = serve.get("http_options") or {}
    port = str(http.get("port", 8000)) if isinstance(http, dict) else ""
    if not (port.isdecimal() and 0 < int(port) < 65536):
        mistakes.append(f"http_options.port in {path} must be a number from 1 to 65535")
        http, port = {}, "8000"
    prefix = str(application.get("route_prefix") or "/")
    if not re.fullmatch(r"/|/[^{}]*[^{}/]", prefix):  # Serve would say so only once it builds the application
        mistakes.append(f"route_prefix: '{prefix}' must begin with a slash, not end with one, and hold no braces")
    served = ServeFile(serve, config, http.get("host"), int(port), prefix) if config else None
    return Reading(served, mistakes, doubts)


def _load(path: Path) -> tuple[Any, yaml.Node | None]:
    """Returns the file's values, and its nodes, which still show anchors and repeated keys."""
    try:
        data = path.read_bytes()  # once, since it may be a pipe
        # Parsed from a stream, so that YAML's errors do not quote the line, which may hold an API key.
        return yaml.safe_load(BytesIO(data)), yaml.compose(data, yaml.SafeLoader)
    except yaml.reader.ReaderError as error:
        raise DeploymentError(
            f"cannot read {path}: byte {error.position} is not text; save the file as UTF-8"
        ) from None
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise DeploymentError(f"cannot read {path}: {str(error).replace('<file>', path.name)}") from None


def _valid_part(args: Any) -> tuple[Config | None, list[str]]:
    """Returns the config without its faulty keys, and all mistakes.

    One mistake can hide another, so this removes the faulty keys and validates again until the rest is valid.
    """
    args, mistakes = deepcopy(args), dict[str, None]()
    while True:
        try:
            return parse(args), list(mistakes)
        except DeploymentError as error:
            mistakes |= dict.fromkeys(line.strip() for line in str(error).splitlines()[1:] or [str(error)])
        try:
            return _with_usable_arguments(Config.model_validate(args)), list(mistakes)
        except ValidationError as error:
            removed = [_remove(args, detail["loc"]) for detail in error.errors()]
            if not any(removed) or "model" not in args:
                return None, list(mistakes)


def _remove(section: Any, place: tuple[int | str, ...]) -> bool:
    """Follows the path `place` as far as its keys exist, and removes the last of them. Returns False if none exists."""
    if not (place and isinstance(section, dict) and place[0] in section):
        return False
    if not _remove(section[place[0]], place[1:]):
        del section[place[0]]
    return True


def _with_usable_arguments(config: Config) -> Config:
    def usable(section: vllm_args.Section, arguments: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in arguments.items() if not vllm_args.problem_with(section, key, value)}

    roles: dict[str, Any] = {
        r: config.role(r).model_copy(update={"engine": usable("engine", config.role(r).engine)}) for r in ROLES
    }
    shared = {"engine": usable("engine", config.engine), "api": usable("api", config.api)}
    return config.model_copy(update={**shared, **roles})
