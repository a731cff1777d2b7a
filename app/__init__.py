"""The Serve application. Only the names in `__all__` are public."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ray.serve import Application

__all__ = ["build"]


def build(args: Mapping[str, Any]) -> "Application":
    """Builds the application from the `args` of a Serve config. A mistake in them raises at once."""
    from ray_epd.app.deployments import bind  # not at the top: the `epd` command sets Ray's environment first
    from ray_epd.configs.schema import parse

    return bind(parse(args))
