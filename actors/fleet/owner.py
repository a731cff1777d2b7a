"""The actor that creates every worker, connector and placement group, and stores the fleet's state.

Ray ends actors and placement groups when their creator ends, and Serve ends its replicas with each new version of an
application. So the creator is this detached actor, which ends itself once the application is gone. Engines thus survive
a new fleet and a new version.
"""

import asyncio
import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import ActorDiedError, RayError
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from ray_epd.actors.control.launcher import SupersededError
from ray_epd.configs import redact
from ray_epd.configs.errors import our_error

logger = logging.getLogger(__name__)

_POLL_S = 1.0


class Owner:
    """Creates and removes actors for the fleet, and stores its notes: its address, the roster and the API configs.

    Each method that changes something takes the calling fleet's `term`, a fencing token. Only the latest is accepted.
    """

    def __init__(self, application: str | None) -> None:
        self._actors: dict[str, Any] = {}
        self._groups: dict[str, PlacementGroup] = {}
        self._notes: dict[str, Any] = {}
        self._term = 0
        self._build_error: str | None = None
        if application:
            threading.Thread(target=_end_with, args=(application, self._note_status), daemon=True).start()

    def take_over(self) -> tuple[int, list[str]]:
        """Begins a new term. Returns it, and the names of the environment variables that the owner's actors inherit."""
        self._term += 1
        return self._term, list(ray.get_runtime_context().runtime_env.get("env_vars", {}))

    def confirm(self, term: int) -> None:
        if term != self._term:
            raise SupersededError

    def build_error(self, term: int) -> str | None:
        """Why Serve could not build the application from its latest config, if that is so."""
        self.confirm(term)
        return self._build_error

    def _note_status(self, status: Any) -> None:
        """Records Serve's build error, if any. The failure of a deployment is left out, as the fleet reports it."""
        own, deployments = status.app_status, status.deployment_statuses
        failed = own.status == "DEPLOY_FAILED" and all(d.status != "DEPLOY_FAILED" for d in deployments)
        self._build_error = redact.text(" ".join(our_error(own.message).split())[-1000:]) if failed else None

    def create(
        self,
        term: int,
        name: str,
        cls: type,
        args: tuple[Any, ...],
        options: dict[str, Any],
        bundles: list[dict[str, float]],
        node: str | None = None,
    ) -> tuple[Any, PlacementGroup | None]:
        """Returns a new actor's handle before it is placed. With bundles, it gets a placement group of its name.

        A group of one bundle goes to `node` if that has room, and else wherever Ray finds some.
        """
        self.confirm(term)
        if bundles:
            group = self._groups[name] = placement_group(
                bundles, strategy="STRICT_PACK" if node else "PACK", name=name, _soft_target_node_id=node
            )
            options["scheduling_strategy"] = PlacementGroupSchedulingStrategy(group, 0)
        self._actors[name] = ray.remote(cls).options(name=name, **options).remote(*args)
        return self._actors[name], self._groups.get(name)

    def remove(self, term: int, name: str) -> None:
        self.confirm(term)
        if actor := self._actors.pop(name, None):
            ray.kill(actor)
        if group := self._groups.pop(name, None):
            remove_placement_group(group)

    def actors(self, term: int) -> dict[str, Any]:
        self.confirm(term)
        return self._actors

    def write(self, term: int, notes: dict[str, Any]) -> None:
        self.confirm(term)
        self._notes |= notes

    def read(self, key: str) -> Any:
        return self._notes.get(key)


def name_of(application: str) -> str:
    return f"{application}/owner"


async def read_note(application: str, key: str) -> Any:
    """Reads one of the fleet's notes, for a proxy. None if there is no such note, or no owner at the moment."""
    with suppress(ValueError, RayError):
        owner = await asyncio.to_thread(ray.get_actor, name_of(application))
        return await owner.read.remote(key)
    return None


def _end_with(application: str, note_status: Callable[[Any], None]) -> None:
    """Ends this process once the application has been deleted, even if another has taken its name since."""
    from ray.serve.context import _get_global_client  # not at the top, so that the owner starts sooner

    deleting = False
    while True:
        time.sleep(_POLL_S)
        try:
            # `serve.status()` describes every replica of every application, and would take 4% of a core.
            client = _get_global_client(raise_if_no_controller_running=False)
            found = client.get_serve_status(application) if client else None
        except ActorDiedError:  # Ray restarts Serve's controller until Serve is shut down
            break
        except Exception:  # not knowing is no reason to end every engine
            logger.exception("Serve did not give its status")
            continue
        if found is None or (state := found.app_status.status) == "NOT_STARTED" or (deleting and state != "DELETING"):
            break
        deleting = state == "DELETING"
        note_status(found)
    ray.kill(ray.get_runtime_context().current_actor)
