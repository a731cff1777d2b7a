"""Deploys a Serve config on a local cluster and waits until it serves, for `epd serve` and `launch`."""

import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, TextIO

from ray_epd.app.client.connection import RequestError, fetch
from ray_epd.app.client.local_cluster import HOST, LocalCluster
from ray_epd.app.client.progress_printer import ProgressPrinter
from ray_epd.configs.errors import DeploymentError, our_error
from ray_epd.configs.file import IMPORT_PATH

QUIET = {"log_level": "WARNING"}  # at INFO, Serve logs the application's arguments, including any API key


def serve_config(args: Mapping[str, Any], port: int) -> dict[str, Any]:
    """Returns a Serve config that runs one application with these `args` on a loopback port."""
    application = {"name": "epd", "import_path": IMPORT_PATH, "args": args}
    return {"http_options": {"host": HOST, "port": port}, "logging_config": QUIET, "applications": [application]}


def progress(out: TextIO) -> Callable[[str], None]:
    """Returns a function that prints a line to `out`, with the seconds since this call."""
    began = time.monotonic()
    return lambda line: print(f"[{time.monotonic() - began:4.0f} s] {line}", file=out, flush=True)


def submit(cluster: LocalCluster, config: Mapping[str, Any]) -> None:
    """Hands the config to Serve, and does not wait. Raises DeploymentError if Serve refuses it."""
    try:
        cluster.deploy(config)
    except RequestError as error:
        if error.status is None:  # the dashboard gave no answer, which says nothing about the config
            raise
        raise DeploymentError(f"Ray Serve refuses the config: {error}") from None


def deploy(cluster: LocalCluster, config: Mapping[str, Any], url: str, printer: ProgressPrinter) -> None:
    """Deploys the config, and prints progress until `url` is healthy. Raises DeploymentError if the deploy fails."""
    submit(cluster, config)
    while True:
        applications = cluster.applications().values()
        for application in applications:
            if application["status"] == "DEPLOY_FAILED":
                raise DeploymentError(f"{failure(application)}\nThe logs are in {cluster.logs}")
        printer.poll()
        with suppress(RequestError):  # the proxy is not healthy yet
            if all(application["status"] == "RUNNING" for application in applications):
                fetch(f"{url}/health")
                return
        time.sleep(0.5)


def failure(application: Mapping[str, Any]) -> str:
    """Returns why an application failed, given its entry in `serve status`."""
    return our_error("\n".join([application["message"], *(d["message"] for d in application["deployments"].values())]))
