"""Reads a Serve config file, and finds our application in it."""

from pathlib import Path
from typing import Any, NamedTuple

import yaml

from ray_epd.configs.errors import DeploymentError
from ray_epd.configs.schema import Config, parse

IMPORT_PATH = "ray_epd.app:build"


class ServeFile(NamedTuple):
    serve: dict[str, Any]  # the whole file
    config: Config  # our application's `args`
    host: str | None
    port: int
    route_prefix: str


def read(path: Path) -> ServeFile:
    """Raises DeploymentError if the file cannot be read, lacks our application, or has a mistake in its config."""
    try:
        with path.open("rb") as file:
            serve = yaml.safe_load(file)
    except yaml.reader.ReaderError as error:
        raise DeploymentError(
            f"cannot read {path}: byte {error.position} is not text; save the file as UTF-8"
        ) from None
    except (OSError, yaml.YAMLError) as error:
        raise DeploymentError(f"cannot read {path}: {error}") from None
    try:
        application = next(app for app in serve["applications"] if app["import_path"] == IMPORT_PATH)
    except (TypeError, KeyError, StopIteration):
        raise DeploymentError(f"{path} has no application with `import_path: {IMPORT_PATH}`") from None
    config, http = parse(application.get("args") or {}), serve.get("http_options") or {}
    port = str(http.get("port", 8000)) if isinstance(http, dict) else ""
    if not (port.isdecimal() and 0 < int(port) < 65536):
        raise DeploymentError(f"http_options.port in {path} must be a number from 1 to 65535")
    return ServeFile(serve, config, http.get("host"), int(port), application.get("route_prefix") or "/")
