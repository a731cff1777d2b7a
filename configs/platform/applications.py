"""The entries of a Serve file's `applications`, and the checks of whether they can run side by side."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import permutations
from typing import Any

from ray_epd.configs.errors import DeploymentError
from ray_epd.configs.platform.gateway import GATEWAY_IMPORT_PATH, parse_gateway

ServeEntry = Mapping[str, Any]

_OUR_ROUTES = ("v1", "epd", "health", "metrics")  # the first segments of the paths that every client needs


def entries(serve: Any) -> list[ServeEntry]:
    """Returns the file's applications. One that is no mapping becomes an empty one, so that positions stay the same."""
    given = serve.get("applications") if isinstance(serve, dict) else None
    return [entry if isinstance(entry, dict) else {} for entry in given] if isinstance(given, list) else []


def name_of(entry: ServeEntry) -> str:
    return str(entry.get("name", "default"))  # as Serve names it


def prefix_of(entry: ServeEntry) -> str | None:
    """Returns the application's route prefix, or None if Serve gives it no HTTP route."""
    prefix = entry.get("route_prefix", "/")
    return None if prefix is None else str(prefix)


def is_gateway(entry: ServeEntry) -> bool:
    return entry.get("import_path") == GATEWAY_IMPORT_PATH


def conflicts(applications: Sequence[ServeEntry], ours: Collection[str]) -> Iterator[str]:
    """Yields each mistake that lies between applications. `ours` are the names of those that serve a model."""
    applications = [entry for entry in applications if entry]
    for name, count in Counter(map(name_of, applications)).items():
        if count > 1:
            yield f"applications: {count} are named '{name}'; give each a `name` of its own"
    routed = [(entry, prefix) for entry in applications if (prefix := prefix_of(entry))]
    for prefix in dict.fromkeys(prefix for _, prefix in routed):
        if len(names := [name_of(entry) for entry, other in routed if other == prefix]) > 1:
            yield f"applications: {' and '.join(names)} are at '{prefix}'; give each a `route_prefix` of its own"
    for (outer, above), (inner, below) in permutations(routed, 2):
        hides_routes = any(below == f"{above.rstrip('/')}/{route}" for route in _OUR_ROUTES)
        if hides_routes and (is_gateway(outer) or name_of(outer) in ours):
            yield f"{name_of(inner)}: route_prefix: '{below}' hides routes of {name_of(outer)}; choose another"
    for gateway in filter(is_gateway, applications):
        yield from (f"{name_of(gateway)}: {mistake}" for mistake in _gateway_mistakes(gateway, ours))


def _gateway_mistakes(gateway: ServeEntry, ours: Collection[str]) -> Iterator[str]:
    try:
        named = parse_gateway(gateway.get("args") or {}).applications
    except DeploymentError as error:
        yield from (line.strip() for line in str(error).splitlines()[1:] or [str(error)])
        return
    for name in named:
        if name not in ours:
            yield f"applications: '{name}' is no ray-epd application of this file, which has {', '.join(ours)}"
