"""`epd apply` and `epd rollback`: each shows what would change in a running application, and follows the rollout."""

import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from http import HTTPStatus
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from ray_epd.app.client import deploy
from ray_epd.app.client.client import Client, ask
from ray_epd.app.client.connection import RequestError, base_url
from ray_epd.app.client.remote import connect_with_any_key, keys_in, read_status
from ray_epd.app.client.status_diff import StatusDiff
from ray_epd.configs import file
from ray_epd.configs.errors import DeploymentError

_POLL_S = 0.5
_PATIENCE_S = 300.0  # how long the rollout's status may be unavailable, as it is while proxies are replaced
_REQUEST_TIMEOUT_S = 120


class _NoRouteError(DeploymentError):
    """No ray-epd application answers at a URL."""


def apply(path: Path, url: str, name: str | None = None, *, dry_run: bool) -> None:
    """Prints the changes, applies them unless this is a dry run, and returns once they are in effect.

    Only one application of the file is sent: the one with this `name`, or the only one, or the one that `url` leads to.
    A failure raises DeploymentError or RequestError, and Ctrl-C exits with 1.
    """
    url = base_url(url)
    served = file.read(path, name, _path_in(url))
    application, prefix = dict(served.entry), served.route_prefix.rstrip("/")
    if len(served.serve["applications"]) > 1:
        application["name"] = served.name  # the server refuses a config that has another application's name

    def apply_at(target: str) -> None:
        _change(connect_with_any_key(target, keys_in(application)), "/epd/apply", {"application": application}, dry_run)

    if not _path_in(url).endswith(prefix):
        # If nothing is there, `url` may still be right: an ingress may add the prefix, or the file may have a new one.
        with suppress(_NoRouteError):
            return apply_at(url + prefix)
    return apply_at(url)


def _path_in(url: str) -> str:
    try:
        return urlsplit(url).path
    except ValueError as error:
        raise DeploymentError(f"--url: {error}") from None


def rollback(url: str, *, dry_run: bool) -> None:
    """Like `apply`, for the config that served before the present one."""
    _change(connect_with_any_key(url), "/epd/rollback", {}, dry_run)


def _change(client: Client, route: str, body: Mapping[str, Any], dry_run: bool) -> None:
    consequence = "Nothing was changed."
    try:
        print(plan := _plan(_send(client, route, body, dry_run=True)), flush=True)
        if not dry_run:
            consequence = "The update goes on; `epd status` shows it."
            if _plan(answer := _send(client, route, body, dry_run=False)) != plan:
                print(f"The application has changed meanwhile, so this is what happens.\n{_plan(answer)}", flush=True)
            _await_update(client, answer)
    except KeyboardInterrupt:
        sys.exit(f"Stopped. {consequence}")


def _plan(answer: Mapping[str, Any]) -> str:
    changes = [f"  {change['key']}: {change['old']} -> {change['new']}" for change in answer["changes"]]
    costs = [f"  {cost}" for cost in answer["costs"]]
    lines = ["Changes:", *changes] if changes else ["The config has no changes."]
    return "\n".join(lines + (["Costs:", *costs] if costs else []))


def _send(client: Client, route: str, body: Mapping[str, Any], *, dry_run: bool) -> Mapping[str, Any]:
    try:
        return ask(client, route, "changes", {**body, "dry_run": dry_run}, timeout=_REQUEST_TIMEOUT_S)
    except RequestError as error:
        if error.status == HTTPStatus.NOT_FOUND:
            advice = "check --url, or use `serve deploy`. With several applications, --url ends in one's `route_prefix`"
            raise _NoRouteError(f"{client.url} has no {route}: {advice}") from None
        if error.status is None and not dry_run:
            raise DeploymentError(f"{error}\nThe update may have begun; `epd status` shows it.") from None
        raise


def _await_update(client: Client, answer: Mapping[str, Any]) -> None:
    if (update_id := answer["update"]) is None:
        latest = read_status(client)["update"]
        if not latest or latest["state"] != "running":
            return
        update_id = latest["id"]  # an earlier command has sent the same config, which is not in effect yet
    _follow(client, update_id, StatusDiff(answer["last_event"]))


def _follow(client: Client, update_id: int, diff: StatusDiff) -> None:
    """Prints the rollout's progress until it is done. Raises DeploymentError if it ends in any other way."""
    show, last_status_at = deploy.progress(sys.stdout), time.monotonic()
    while True:
        try:
            status = read_status(client)
            update = status["update"]
            if not update or update["id"] < update_id:
                raise RequestError(None, f"{client.url} does not know of it")  # a proxy replica may lag behind
        except RequestError as error:
            if time.monotonic() - last_status_at > _PATIENCE_S:
                silence = f"no word of the update for {_PATIENCE_S:.0f} s"
                raise DeploymentError(f"{silence}: {error}\nIt may go on; `epd status` shows it.") from None
        else:
            last_status_at = time.monotonic()
            for line in diff.lines(status):
                show(line)
            if update["id"] > update_id:
                raise DeploymentError("a later update has superseded this one; `epd status` shows it")
            if update["state"] == "failed":
                raise DeploymentError(f"the update failed: {update['error']}")
            if update["state"] == "done":
                return show("The update is done.")
        time.sleep(_POLL_S)
