"""The actor that creates every worker, connector and placement group. It has no logic that could fail.

Ray ends actors and placement groups when their creator ends. Since this actor lives as long as the application, the
engines survive a restart of the fleet or of a proxy, and go away with the application.
"""

from typing import Any

import ray
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy


class Owner:
    def __init__(self) -> None:
        self._actors: dict[str, Any] = {}
        self._groups: dict[str, PlacementGroup] = {}
        self._notes: dict[str, Any] = {}

    def create(
        self, name: str, cls: type, args: tuple[Any, ...], options: dict[str, Any], bundles: list[dict[str, float]]
    ) -> Any:
        """Returns a new actor's handle before it is placed. With bundles, it gets a placement group of its name."""
        if bundles:
            group = self._groups[name] = placement_group(bundles, strategy="PACK", name=name)
            options["scheduling_strategy"] = PlacementGroupSchedulingStrategy(group, 0)
        self._actors[name] = ray.remote(cls).options(name=name, **options).remote(*args)
        return self._actors[name]

    def remove(self, name: str) -> None:
        if actor := self._actors.pop(name, None):
            ray.kill(actor)
        if group := self._groups.pop(name, None):
            remove_placement_group(group)

    def actors(self) -> dict[str, Any]:
        return self._actors

    def notes(self, **changes: Any) -> dict[str, Any]:
        """Stores what a fleet leaves for its successor, and returns all that is stored."""
        self._notes |= changes
        return self._notes
