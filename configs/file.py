"""Reads a Serve config file, and finds our applications in it."""

import re
from collections.abc import Sequence
from copy import deepcopy
from io import BytesIO
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from pydantic import ValidationError

from ray_epd.configs import serve_keys, vllm_args
from ray_epd.configs.errors import DeploymentError
from ray_epd.configs.platform.applications import ServeEntry, conflicts, entries, is_gateway, name_of, prefix_of
from ray_epd.configs.schema import ROLES, Config, parse

IMPORT_PATH = "ray_epd.app:build"
FLEET, PROXY = "Fleet", "EPDProxy"  # the names of our deployments


class ServeFile(NamedTuple):
    """A Serve file, with one of our applications in it singled out."""

    serve: dict[str, Any]  # the whole file
    config: Config  # the application's `args`
    host: str | None
    port: int
    route_prefix: str
    position: int = 0  # of the application in the file's list

    @property
    def entry(self) -> ServeEntry:
        return entries(self.serve)[self.position]

    @property
    def name(self) -> str:
        return name_of(self.entry)


class Reading(NamedTuple):
    applications: list[ServeFile]  # without their faulty keys, and without those that do not even name a model
    mistakes: list[str]
    doubts: list[str]  # warnings about keys that have no effect, which may be intended


class ChoiceError(DeploymentError):
    """The file may be sound, but the application that was asked for is not clear, or is not one of ours."""


def read(path: Path, name: str | None = None, route_prefix: str | None = None) -> ServeFile:
    """Reads one of our applications: the one with this `name`, or else the only one, or else the one at `route_prefix`.

    Raises DeploymentError if the file cannot be read, lacks that application, or has mistakes outside the other
    applications. The message has one line for each mistake.
    """
    serve, document = _load(path)
    return _without_mistakes(_examine(path, serve, document, _choose(path, serve, name, route_prefix)))[0]


def read_all(path: Path) -> list[ServeFile]:
    """Like `read`, for all of our applications. It also checks that the file's applications can run side by side."""
    return _without_mistakes(examine(path))


def examine(path: Path, name: str | None = None) -> Reading:
    """Reads the file and collects all its mistakes, or with a `name`, all that concern that application.

    Raises DeploymentError only if the file cannot be read as YAML, or lacks the named application.
    """
    serve, document = _load(path)
    return _examine(path, serve, document, None if name is None else _choose(path, serve, name, None))


def _without_mistakes(reading: Reading) -> list[ServeFile]:
    if reading.mistakes or not reading.applications:
        raise DeploymentError("the config has mistakes:\n" + "\n".join(f"  {line}" for line in reading.mistakes))
    return reading.applications


def _ours(serve: Any) -> dict[int, ServeEntry]:
    """Returns the applications that serve a model, by their position in the file."""
    return {position: entry for position, entry in enumerate(entries(serve)) if entry.get("import_path") == IMPORT_PATH}


def _choose(path: Path, serve: Any, name: str | None, route_prefix: str | None) -> int | None:
    """Returns the position of the application that is meant, or None if the file has none of ours."""
    ours = _ours(serve)
    if not ours or (name is None and len(ours) == 1):
        return next(iter(ours), None)
    if name is None:
        meant = [position for position, entry in ours.items() if route_prefix and prefix_of(entry) == route_prefix]
    else:
        meant = [position for position, entry in ours.items() if name_of(entry) == name]
    if len(meant) == 1:
        return meant[0]
    choices = " or ".join(f"`--app {name_of(entry)}`" for entry in ours.values())
    if name is None:
        raise ChoiceError(f"{path} has several applications: choose one with {choices}")
    if meant:
        raise ChoiceError(f"{path} has {len(meant)} applications named '{name}': give each a `name` of its own")
    if any(is_gateway(entry) and name_of(entry) == name for entry in entries(serve)):
        raise ChoiceError(
            f"'{name}' is a gateway, which has no workers. To change its applications or their shares, edit the file "
            f"and run `serve deploy {path}`. For a model, use {choices}"
        )
    raise ChoiceError(f"{path} has no ray-epd application named '{name}': use {choices}")


def _examine(path: Path, serve: Any, document: yaml.Node | None, only: int | None) -> Reading:
    """With `only`, the position of an application, this leaves out what is wrong with the others."""
    ignored = [key for key in serve_keys.ignored(serve, document) if _concerns(key.place, only)] if document else []
    mistakes, doubts = [str(key) for key in ignored if key.is_slip], [str(key) for key in ignored if not key.is_slip]
    if not (ours := _ours(serve)):
        return Reading([], [*mistakes, f"{path} has no application with `import_path: {IMPORT_PATH}`"], doubts)
    http = serve.get("http_options") or {}
    port = str(http.get("port", 8000)) if isinstance(http, dict) else ""
    if not (port.isdecimal() and 0 < int(port) < 65536):
        mistakes.append(f"http_options.port in {path} must be a number from 1 to 65535")
        http, port = {}, "8000"
    applications = []
    for position in ours if only is None else [only]:
        config, own = _valid_part(ours[position].get("args") or {})
        prefix = prefix_of(ours[position]) or "/"
        if not re.fullmatch(r"/|/[^{}]*[^{}/]", prefix):  # Serve would say so only once it builds the application
            own.append(f"route_prefix: '{prefix}' must begin with a slash, not end with one, and hold no braces")
        mistakes += [f"{name_of(ours[position])}: {mistake}" for mistake in own] if len(ours) > 1 else own
        if config:
            applications.append(ServeFile(serve, config, http.get("host"), int(port), prefix, position))
    if only is None:
        mistakes += conflicts(entries(serve), [name_of(entry) for entry in ours.values()])
    return Reading(applications, mistakes, doubts)


def _concerns(place: Sequence[str], only: int | None) -> bool:
    is_in_an_application = len(place) > 2 and place[0] == "applications"
    return only is None or not is_in_an_application or place[1] == str(only)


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
