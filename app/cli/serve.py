"""`epd serve`: runs a config on a private cluster, and prints the application's events until Ctrl-C."""

import json
import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from ray_epd.app.client import deploy
from ray_epd.app.client.connection import RequestError, fetch
from ray_epd.app.client.local_cluster import HOST, LocalCluster, free_port
from ray_epd.app.client.progress_printer import ProgressPrinter
from ray_epd.app.client.remote import keys_in, our_application
from ray_epd.app.proxy.media.addresses import is_loopback
from ray_epd.configs import file, haproxy
from ray_epd.configs.errors import DeploymentError

_POLL_S = 2.0


def run(path: Path, *, with_haproxy: bool = False, without_key: bool = False) -> NoReturn:
    """Serves the config until Ctrl-C. Raises DeploymentError if the first start fails or Ray exits."""
    served, show = file.read(path), deploy.progress(sys.stdout)
    keys, host = keys_in(our_application(served.serve)) or served.config.api_keys(), served.host or HOST
    key = next(iter(keys), None)
    if not (is_loopback(host) or without_key):
        _require_keys(served, host)
    http = (served.serve.get("http_options") or {}) | {"host": host, "port": served.port}
    if free_port(served.port) != served.port:
        raise DeploymentError(f"port {served.port} is in use: change `http_options.port` in {path}")
    url = f"http://{_host_in_url(host)}:{served.port}{served.route_prefix}".rstrip("/")

    show("Starting Ray")
    cluster = LocalCluster(environment={haproxy.SWITCH: "1"} if with_haproxy else {})
    printer = ProgressPrinter(url, show, key)
    if haproxy.is_on(cluster.environment):
        show("HAProxy takes the requests")
    try:
        with cluster:
            show(f"Dashboard: {cluster.dashboard}, logs: {cluster.logs}")
            show(f"For Ray drivers: export RAY_ADDRESS={cluster.address} RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0")
            try:
                deploy.deploy(
                    cluster, {"logging_config": deploy.QUIET, **served.serve, "http_options": http}, url, printer
                )
                _greet(url, key, show)
                while cluster.exit_status() is None:
                    _poll(cluster, printer)
                    time.sleep(_POLL_S)
            except KeyboardInterrupt:
                with suppress(KeyboardInterrupt):  # a second Ctrl-C skips this last poll
                    _poll(cluster, printer)
                cluster.keep_logs = printer.saw_failure
                raise
            raise DeploymentError(f"Ray exited with status {cluster.exit_status()}; the logs are in {cluster.logs}")
    except KeyboardInterrupt:
        if cluster.logs.exists():
            show(f"Something failed in this run, so its logs stay in {cluster.logs}")
        raise


def _require_keys(served: file.ServeFile, host: str) -> None:
    """Raises DeploymentError unless each of our applications in the file has a key, and none that is empty."""
    for application in served.serve["applications"]:
        is_ours = isinstance(application, dict) and application.get("import_path") == file.IMPORT_PATH
        if is_ours and not all(keys_in(application) or [os.environ.get("VLLM_API_KEY")]):
            raise DeploymentError(
                f"`http_options.host` is {host} and there is no API key, so anyone on the network could use the model "
                "and resize the fleet: set VLLM_API_KEY (`docker run -e VLLM_API_KEY`), or `http_options.host: "
                f"{HOST}`, or run `epd serve --without-key` if only trusted clients can reach the port"
            )


def _greet(url: str, key: str | None, show: Callable[[str], None]) -> None:
    model = fetch(f"{url}/v1/models", key=key)["data"][0]["id"]
    chat = {"model": model, "messages": [{"role": "user", "content": "Say hello."}], "max_tokens": 32}
    headers = "-H 'Content-Type: application/json'" + (' -H "Authorization: Bearer $API_KEY"' if key else "")
    show(f"Ready. Ctrl-C stops everything. Watch it at {url}/epd/ and try:")
    print(f"\ncurl {url}/v1/chat/completions {headers} -d '{json.dumps(chat)}'\n", flush=True)


def _poll(cluster: LocalCluster, printer: ProgressPrinter) -> None:
    """Prints new events from /epd/status, and failures from Serve's own status.

    Only Serve knows about a config that failed before it reached the fleet, and about a newly deployed API key.
    """
    keys = []
    with suppress(RequestError):
        for name, application in cluster.applications(timeout=5).items():
            keys += keys_in(application.get("deployed_app_config") or {})
            failed = application["status"] == "DEPLOY_FAILED"
            printer.problem(f"Serve's {name}", f"FAILURE Ray Serve: {deploy.failure(application)}" if failed else None)
    printer.poll(keys)


def _host_in_url(host: str) -> str:
    """Returns the host part of a URL with which this machine reaches a server that listens on `host`."""
    if host == "0.0.0.0":
        return HOST
    is_bare_ipv6 = ":" in host and not host.startswith("[")
    return f"[{host}]" if is_bare_ipv6 else host
