"""Reads and rewrites our application's entry in Serve's config, so that it stays accurate after `epd apply`.

Serve replaces every replica when an entry's `args` change. So `args` are rewritten only if new proxies are needed.
Otherwise the new `args` go into the fleet's `user_config`, where they override the entry's until the next `serve
deploy` of a file.
"""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import ray
from ray.serve.context import _get_global_client
from ray.serve.schema import ServeDeploySchema, ServeInstanceDetails

from ray_epd.configs.file import FLEET, IMPORT_PATH, PROXY

NO_USER_CONFIG = {"args": None}
Entry = Mapping[str, Any]


def get(application: str) -> Entry | None:
    """Returns the application's entry, or None unless Serve builds it from a config with our `import_path`. Blocks."""
    entry = _entries(_details()).get(application)
    return entry if entry and entry["import_path"] == IMPORT_PATH else None


def put(application: str, entry: Entry) -> None:
    """Deploys the application's entry, and blocks meanwhile.

    Serve takes only a whole config, so the other applications are sent unchanged.
    """
    details = _details()
    if application in (entries := _entries(details)):  # if not, it is being deleted
        config = {"applications": [*(entries | {application: entry}).values()]}
        schema = ServeDeploySchema.model_validate(config | {"target_capacity": details.target_capacity})
        ray.get(_client()._controller.apply_config.remote(schema))


def args_of(entry: Entry) -> Mapping[str, Any]:
    fleet: Entry = next((d for d in entry.get("deployments", ()) if d["name"] == FLEET), {})
    args: Mapping[str, Any] = (fleet.get("user_config") or {}).get("args") or entry.get("args", {})
    return args


def with_args(entry: Entry, args: Mapping[str, Any], *, new_proxies: bool, proxies: int | None) -> Entry:
    """The entry that runs `args`. `proxies` is their new number, if that changes."""
    overrides = {d["name"]: deepcopy(d) for d in entry.get("deployments", ())}
    fleet = overrides.setdefault(FLEET, {"name": FLEET})
    fleet["user_config"] = NO_USER_CONFIG if new_proxies else {"args": args}
    if proxies is not None:
        overrides.setdefault(PROXY, {"name": PROXY})["num_replicas"] = proxies
    return {**entry, "deployments": [*overrides.values()]} | ({"args": args} if new_proxies else {})


def other_differences(running: Entry, given: Entry) -> list[str]:
    """The keys beside `args` in which two entries differ, apart from what `with_args` writes."""

    def plain(entry: Entry) -> dict[str, Any]:
        ours = {FLEET: "user_config", PROXY: "num_replicas"}
        overrides = {
            (deployment.get("name"), key): value
            for deployment in entry.get("deployments") or ()
            for key, value in deployment.items()
            if key not in ("name", ours.get(deployment.get("name")))
        }
        return {**entry, "deployments": overrides, "route_prefix": entry.get("route_prefix") or "/"}

    old, new = plain(running), plain(given)
    keys = (old.keys() | new.keys()) - {"name", "args", "import_path"}
    if "logging_config" not in given:  # Serve copies the one at the top of a file into each entry
        keys -= {"logging_config"}
    return sorted(key for key in keys if (old.get(key) or None) != (new.get(key) or None))


def _client() -> Any:
    return _get_global_client()


def _details() -> ServeInstanceDetails:
    return ServeInstanceDetails(**_client().get_serve_details())


def _entries(details: ServeInstanceDetails) -> dict[str, Entry]:
    return {
        name: found.deployed_app_config.model_dump(exclude_unset=True)
        for name, found in details.applications.items()
        if found.deployed_app_config and found.status != "DELETING"
    }
