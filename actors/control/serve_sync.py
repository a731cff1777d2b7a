"""Which entry Serve's config should have for our application, so that it stays accurate after `epd apply`. Pure.

Serve replaces every replica when an entry's `args` change. So `args` are rewritten only if new proxies are needed.
Otherwise the new `args` go into the fleet's `user_config`, where they override the entry's until the next `serve
deploy` of a file.

Both operators and the fleet write that config. Serve notes the time of each write, and the fleet's writes keep the time
that they find. So a time names one `serve deploy`, even one that repeats the config. The fleet writes only when its
spec accounts for the last deploy, and so never overwrites one that it has not seen.

When a deploy fails, Serve keeps its config, so that `serve status` shows the failure; `left_with_serve` in the
status names it. That ends with the next update, or as soon as Serve must replace a replica, which it does not do for
a failed deployment. Serve then gets the last good config back.
"""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

from ray_epd.actors.control.spec import Entry, Version
from ray_epd.actors.control.state import State
from ray_epd.configs import digests
from ray_epd.configs.file import FLEET, PROXY

NO_USER_CONFIG = {"args": None}


def entry_to_write(state: State) -> Entry | None:
    """The entry that Serve should be given now. None if it has that one, or is to be left as it is."""
    update, serve = state.update, state.status.serve
    if not serve.entry or has_unseen_deploy(state) or state.status.left_with_serve:
        return None
    version = state.target if state.needs_new_proxies else state.current
    if update and update.phase == "checking" and not update.by_serve:
        # Serve tries a config that has failed again only after it has had another.
        version = state.current if serve.failed else None
    return version.entry if version and version.entry and digests.digest(version.entry) != serve.entry else None


def has_unseen_deploy(state: State) -> bool:
    """Whether Serve has had a deploy that the spec does not account for yet."""
    return state.status.serve.deploy not in ("", state.spec.deploy)


def runs_fleet_of(state: State, version: Version) -> bool:
    """Whether Serve has this version, and has finished replacing the fleet for it."""
    serve = state.status.serve
    return serve.has_its_fleet and (not (serve.entry and version.entry) or serve.entry == digests.digest(version.entry))


def has_unwanted_config(state: State) -> bool:
    """Whether Serve has a config that has failed, or that is not in the spec."""
    return bool(state.status.left_with_serve or state.status.serve.failed == "build" or has_unseen_deploy(state))


def update_error(state: State) -> str | None:
    """Why the update's new proxies will never come, if Serve has given up."""
    serve, target = state.status.serve, state.target
    if not (serve.error and target and target.entry and state.needs_new_proxies):
        return None
    if serve.entry == digests.digest(target.entry):
        return f"Serve could not deploy it: {serve.error}"
    if has_unseen_deploy(state) and all(proxy.report.version != target.id for proxy in state.status.proxies.values()):
        return f"a later `serve deploy` took its place, and failed: {serve.error}"
    return None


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
