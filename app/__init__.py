"""The Serve application and its driver. Only the names in `__all__` are public."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ray_epd.app.client.batch.stage import ChatStage
from ray_epd.app.client.client import Answer, Client, connect
from ray_epd.app.client.connection import RequestError
from ray_epd.app.client.launch import launch
from ray_epd.configs.errors import DeploymentError
from ray_epd.configs.schema import parse

if TYPE_CHECKING:
    from ray.serve import Application

__all__ = ["Answer", "ChatStage", "Client", "DeploymentError", "RequestError", "build", "connect", "launch"]


def build(args: Mapping[str, Any]) -> "Application":
    """Builds the application from the `args` of a Serve config. A mistake in them raises at once."""
    from ray_epd.app.deployments import bind  # not at the top: a client need not wait for Ray Serve's import

    return bind(parse(args))
