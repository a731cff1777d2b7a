"""The Serve application and its driver. Only the names in `__all__` are public."""

from collections.abc import Mapping
from importlib import import_module
from typing import TYPE_CHECKING, Any

from ray_epd.app.client.batch.stage import ChatStage
from ray_epd.app.client.client import Answer, Client, connect
from ray_epd.app.client.connection import RequestError
from ray_epd.app.client.launch import launch
from ray_epd.configs.errors import DeploymentError
from ray_epd.configs.platform.gateway import parse_gateway
from ray_epd.configs.schema import parse

if TYPE_CHECKING:
    from ray.serve import Application

__all__ = ["Answer", "ChatStage", "Client", "DeploymentError", "RequestError", "build", "connect", "gateway", "launch"]

# The package `gateway` has the name of the function below. Python binds a package's name here when it first imports the
# package, so that must happen before the function is defined.
import_module(f"{__name__}.gateway")


def build(args: Mapping[str, Any]) -> "Application":
    """Builds the application from the `args` of a Serve config. A mistake in them raises at once."""
    from ray_epd.app.deployments import bind  # not at the top: a client need not wait for Ray Serve's import

    return bind(parse(args))


def gateway(args: Mapping[str, Any]) -> "Application":
    """Builds a gateway, which serves the models of several applications at one URL. A mistake in `args` raises."""
    from ray_epd.app.deployments import bind_gateway

    return bind_gateway(parse_gateway(args))
