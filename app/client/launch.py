"""Starts an application for as long as a `with` block lasts."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any
from uuid import uuid4

from ray_epd.app.client import deploy
from ray_epd.app.client.client import Client, connect
from ray_epd.app.client.connection import over_handle
from ray_epd.app.client.local_cluster import HOST, LocalCluster
from ray_epd.app.client.progress_printer import ProgressPrinter
from ray_epd.configs.errors import DeploymentError, our_error
from ray_epd.configs.schema import Config, parse


@contextmanager
def launch(model: str | os.PathLike[str], **args: Any) -> Iterator[Client]:
    """Starts an application, yields a client once it serves, and stops the application when the block ends.

    `args` are the keys of the config. Raises DeploymentError if they have a mistake, or the workers do not start. After
    `ray.init`, the application runs on that cluster. Otherwise it gets a private one on this machine.
    """
    args = {"model": os.fspath(model)} | args
    config = parse(args)
    on_cluster = "ray" in sys.modules and sys.modules["ray"].is_initialized()
    with _on_this_cluster(config) if on_cluster else _on_a_private_cluster(args, config) as client:
        yield client


@contextmanager
def _on_a_private_cluster(args: Mapping[str, Any], config: Config) -> Iterator[Client]:
    show, key = deploy.progress(sys.stderr), config.api_key
    show(f"Starting {config.model}")
    with LocalCluster() as cluster:
        port = cluster.hold_port()
        url = f"http://{HOST}:{port}"
        deploy.deploy(cluster, deploy.serve_config(args, port), url, printer := ProgressPrinter(url, show, key))
        show(f"Ready. Status: {url}/epd/, dashboard: {cluster.dashboard}")
        try:
            yield connect(url, api_key=key)
        except KeyboardInterrupt:
            printer.poll()
            cluster.keep_logs = printer.saw_failure
            if cluster.keep_logs:
                show(f"Something failed in this run, so its logs stay in {cluster.logs}")
            raise


@contextmanager
def _on_this_cluster(config: Config) -> Iterator[Client]:
    """Deploys under a random name and route prefix, so that no other application on the cluster is replaced."""
    from ray import serve
    from ray.serve.context import _get_global_client

    from ray_epd.app.deployments import bind

    with suppress(ValueError):  # another launch has just created Serve's controller, whose name is then taken
        serve.start()
    name = f"epd-{uuid4().hex[:4]}"
    try:
        try:
            handle = serve.run(bind(config), name=name, route_prefix=f"/{name}")
        except RuntimeError as error:
            raise DeploymentError(our_error(str(error))) from None
        controller = _get_global_client()  # Serve has no public way to ask for its URL
        yield Client(f"{controller.root_url}/{name}" if controller else None, over_handle(handle))
    finally:
        serve.delete(name)
