"""The actor that ends an application's workers and connectors, and deletes its state, once it has been deleted.

They are detached, so that they outlive every fleet, and so nothing else would end them. The janitor holds no state:
Ray restarts it when it dies, and meanwhile nothing else is affected.
"""

import asyncio
import logging
from typing import Any

import ray
from ray.exceptions import ActorDiedError

from ray_epd.actors.fleet import ray_calls
from ray_epd.actors.fleet.ray_store import RayRevisions

logger = logging.getLogger(__name__)

_POLL_S = 1.0


class Janitor:
    async def __init__(self, application: str) -> None:  # type: ignore[misc]
        self._application = application
        self._waiting = asyncio.create_task(self._clean_up_at_the_end())

    async def _clean_up_at_the_end(self) -> None:
        """The application also counts as deleted if another has taken its name since."""
        was_deleting = False
        while True:
            await asyncio.sleep(_POLL_S)
            try:
                status = await asyncio.to_thread(self._status)
            except Exception:  # not knowing is no reason to end every engine
                logger.exception("Serve did not give its status")
                continue
            if status == "NOT_STARTED" or (was_deleting and status != "DELETING"):
                break
            was_deleting = status == "DELETING"
        revisions = RayRevisions(self._application)
        for number in await revisions.numbers():
            await revisions.delete(number)
        await ray_calls.ask_ray(self._kill_all)

    def _status(self) -> str:
        from ray.serve.context import _get_global_client  # not at the top, so that the janitor starts sooner

        try:
            # `serve.status()` describes every replica of every application, and would take 4% of a core.
            client = _get_global_client(raise_if_no_controller_running=False)
            return client.get_serve_status(self._application).app_status.status if client else "NOT_STARTED"
        except ActorDiedError:  # Ray restarts Serve's controller until Serve is shut down
            return "NOT_STARTED"

    def _kill_all(self) -> None:
        for actor in (*ray_calls.actors_of(self._application), "janitor"):
            ray_calls.kill(ray_calls.name_of(self._application, actor))


def start(application: str) -> Any:
    """Starts the application's janitor unless it has one. It runs on the head node, with Serve's controller. Blocks."""
    return (
        ray.remote(Janitor)
        .options(
            name=ray_calls.name_of(application, "janitor"),
            namespace=ray_calls.NAMESPACE,
            lifetime="detached",
            get_if_exists=True,
            max_restarts=-1,
            num_cpus=0,
            resources={"node:__internal_head__": 0.001},
        )
        .remote(application)
    )
