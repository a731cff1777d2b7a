"""Calls to Ray that outlast the loss of its head node, and the names under which Ray knows our actors."""

import asyncio
import logging
import re
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import ray
from ray.exceptions import GetTimeoutError, RaySystemError, RpcError
from ray.util.placement_group import get_placement_group, placement_group_table, remove_placement_group

logger = logging.getLogger(__name__)

NAMESPACE = "serve"  # of our actors, as of Serve's own. The job that started Serve may have an anonymous one
_T = TypeVar("_T")
_RETRY_S = 1.0
_WORKER_OR_CONNECTOR = re.compile(r"(encoder|prefill|decode|connector)-[^/]+")


async def ask_ray(call: Callable[[], _T]) -> _T:
    """Runs a blocking call on a thread, and repeats it until Ray's global control store (GCS) answers."""
    while True:
        try:
            return await asyncio.to_thread(call)
        except (GetTimeoutError, RpcError, RaySystemError) as error:
            logger.warning("Ray's head node does not answer: %s", error)
            await asyncio.sleep(_RETRY_S)


def name_of(application: str, actor: str) -> str:
    """The name of an actor, and of its placement group."""
    return f"{application}/{actor}"


def actor_names() -> list[str]:
    """The names of all living actors. Blocks."""
    return [actor["name"] for actor in ray.util.list_named_actors(all_namespaces=True)]


def actors_of(application: str) -> list[str]:
    """The ids of the application's workers and connectors that have an actor or a placement group. Blocks."""
    groups = [group["name"] for group in placement_group_table().values() if group["state"] != "REMOVED"]
    parts = (name.rpartition("/") for name in dict.fromkeys([*actor_names(), *groups]))
    return [actor for owner, _, actor in parts if owner == application and _WORKER_OR_CONNECTOR.fullmatch(actor)]


def kill(name: str) -> None:
    """Kills the actor of this name and removes its placement group, if they exist. Blocks."""
    with suppress(ValueError):
        ray.kill(ray.get_actor(name, NAMESPACE))
    with suppress(ValueError):
        remove_placement_group(get_placement_group(name))
