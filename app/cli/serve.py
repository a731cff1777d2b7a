"""`epd serve`: runs a config on a private cluster, and prints its applications' events until Ctrl-C."""

import json
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from http import HTTPStatus
from pathlib import Path
from typing import Any, NoReturn

from ray_epd.app.client import deploy
from ray_epd.app.client.connection import RequestError, fetch
from ray_epd.app.client.local_cluster import HOST, LocalCluster, free_port
from ray_epd.app.client.progress_printer import ProgressPrinter
from ray_epd.app.client.remote import keys_in, keys_of
from ray_epd.app.proxy.media.addresses import is_loopback
from ray_epd.configs import file, haproxy
from ray_epd.configs.errors import DeploymentError
from ray_epd.configs.platform.applications import ServeEntry, entries, is_gateway, name_of, prefix_of

_START_POLL_S = 0.5
_POLL_S = 2.0

_Show = Callable[[str], None]


class _Watched:
    """An application of the file, and what has been said about it."""

    def __init__(self, entry: ServeEntry, root_url: str, key: str | None, show: _Show, *, is_alone: bool) -> None:
        self.name, self.key, self._is_alone = name_of(entry), key, is_alone
        self.has_workers, self.is_gateway = entry.get("import_path") == file.IMPORT_PATH, is_gateway(entry)
        prefix = prefix_of(entry)
        self.url = None if prefix is None else f"{root_url}{prefix}".rstrip("/")
        self.show: _Show = show if is_alone else lambda line: show(f"{self.name}: {line}")
        self.printer = ProgressPrinter(self.url or root_url, self.show, key)
        self.has_served = False
        self.failure: str | None = None

    def poll(self, in_serve: Mapping[str, Any]) -> None:
        """Prints what is new. `in_serve` is the application's entry in `serve status`, or empty if that is unknown.

        Only Serve knows about a config that failed before it reached the fleet, and about a newly deployed API key.
        """
        if in_serve:
            self.failure = deploy.failure(in_serve) if in_serve["status"] == "DEPLOY_FAILED" else None
        if self.has_served or not self._is_alone:  # otherwise the failure ends the command, as its error
            self.printer.problem("Serve", self.failure and f"FAILURE Ray Serve: {self.failure}")
        if self.has_workers and self.url:
            self.printer.poll(keys_in(in_serve.get("deployed_app_config") or {}))
        if not self.has_served and in_serve.get("status") == "RUNNING" and self._answers():
            self.has_served = True
            if not self._is_alone:
                self.show(f"serves at {self.url}" if self.url else "runs, with no HTTP route")

    def _answers(self) -> bool:
        try:
            if self.url and (self.has_workers or self.is_gateway):
                fetch(f"{self.url}/health")
        except RequestError as error:  # a gateway may be unhealthy only because its applications are
            return self.is_gateway and error.status == HTTPStatus.SERVICE_UNAVAILABLE
        return True


def run(path: Path, *, with_haproxy: bool = False, without_key: bool = False) -> NoReturn:
    """Serves the config until Ctrl-C. Raises DeploymentError if Ray exits, or if none of the models starts."""
    ours, show = file.read_all(path), deploy.progress(sys.stdout)
    serve, host, port = ours[0].serve, ours[0].host or HOST, ours[0].port
    if not (is_loopback(host) or without_key):
        _require_keys(ours, host)
    http = (serve.get("http_options") or {}) | {"host": host, "port": port}
    if free_port(port) != port:
        raise DeploymentError(f"port {port} is in use: change `http_options.port` in {path}")
    root_url, keys = f"http://{_host_in_url(host)}:{port}", {one.name: next(iter(keys_of(one)), None) for one in ours}
    applications = [
        _Watched(entry, root_url, keys.get(name_of(entry)), show, is_alone=len(entries(serve)) == 1)
        for entry in entries(serve)
    ]

    show("Starting Ray")
    cluster = LocalCluster(environment={haproxy.SWITCH: "1"} if with_haproxy else {})
    if haproxy.is_on(cluster.environment):
        show("HAProxy takes the requests")
    try:
        with cluster:
            show(f"Dashboard: {cluster.dashboard}, logs: {cluster.logs}")
            show(f"For Ray drivers: export RAY_ADDRESS={cluster.address} RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0")
            try:
                deploy.submit(cluster, {"logging_config": deploy.QUIET, **serve, "http_options": http})
                _await_start(cluster, applications)
                _greet(applications, show)
                while True:
                    _poll(cluster, applications)
                    time.sleep(_POLL_S)
            except KeyboardInterrupt:
                with suppress(KeyboardInterrupt, DeploymentError):  # a second Ctrl-C skips this last poll
                    _poll(cluster, applications)
                cluster.keep_logs = any(one.printer.saw_failure or one.failure for one in applications)
                raise
    except KeyboardInterrupt:
        if cluster.logs.exists():
            show(f"Something failed in this run, so its logs stay in {cluster.logs}")
        raise


def _require_keys(ours: Sequence[file.ServeFile], host: str) -> None:
    """Raises DeploymentError unless each of our applications in the file has a key, and none that is empty."""
    for served in ours:
        if not (served.config.tenants or (keys_of(served) and all(keys_in(served.entry)))):
            where = f" for {served.name}" if len(ours) > 1 else ""
            raise DeploymentError(
                f"`http_options.host` is {host} and there is no API key{where}, so anyone on the network could use the "
                "model and resize the fleet: set VLLM_API_KEY (`docker run -e VLLM_API_KEY`), or `http_options.host: "
                f"{HOST}`, or run `epd serve --without-key` if only trusted clients can reach the port"
            )


def _await_start(cluster: LocalCluster, applications: Sequence[_Watched]) -> None:
    """Returns once each application serves or has failed. Raises DeploymentError if all with a model have failed."""
    models = [one for one in applications if one.has_workers]
    while True:
        _poll(cluster, applications)
        if all(one.failure and not one.has_served for one in models):
            reasons = [f"{one.name}: " * (len(applications) > 1) + str(one.failure) for one in models]
            raise DeploymentError("\n".join([*reasons, f"The logs are in {cluster.logs}"]))
        if all(one.has_served or one.failure for one in applications):
            return
        time.sleep(_START_POLL_S)


def _greet(applications: Sequence[_Watched], show: _Show) -> None:
    """Says what serves, and prints a request to try. It goes through a gateway if one has the model."""
    failed = [one.name for one in applications if not one.has_served]
    if failed:
        show(f"FAILURE {' and '.join(failed)} did not start, and the rest goes on. Mend the file and `serve deploy` it")
    ready = f"Ready{' in part' if failed else ''}. Ctrl-C stops everything."
    models = [one for one in applications if one.has_served and one.has_workers and one.url]
    gateways = [one for one in applications if one.has_served and one.is_gateway and one.url]
    for target, one in ((target, one) for target in (*gateways, *models) for one in models):
        with suppress(RequestError, IndexError):  # a gateway has no model for this key, or not yet
            model = fetch(f"{target.url}/v1/models", key=one.key)["data"][0]["id"]
            chat = {"model": model, "messages": [{"role": "user", "content": "Say hello."}], "max_tokens": 32}
            headers = "-H 'Content-Type: application/json'" + ' -H "Authorization: Bearer $API_KEY"' * bool(one.key)
            show(f"{ready} Watch it at {' and '.join(f'{each.url}/epd/' for each in models)} and try:")
            print(f"\ncurl {target.url}/v1/chat/completions {headers} -d '{json.dumps(chat)}'\n", flush=True)
            return
    show(ready)


def _poll(cluster: LocalCluster, applications: Sequence[_Watched]) -> None:
    """Prints each application's news. Raises DeploymentError if Ray has exited."""
    if (status := cluster.exit_status()) is not None:
        raise DeploymentError(f"Ray exited with status {status}; the logs are in {cluster.logs}")
    in_serve: Mapping[str, Any] = {}
    with suppress(RequestError):
        in_serve = cluster.applications(timeout=5 if any(one.has_served for one in applications) else 30)
    for one in applications:
        one.poll(in_serve.get(one.name, {}))
    for name in in_serve.keys() - {one.name for one in applications}:  # a later `serve deploy` has added it
        failed = in_serve[name]["status"] == "DEPLOY_FAILED"
        text = f"FAILURE Ray Serve: {name}: {deploy.failure(in_serve[name])}" if failed else None
        applications[0].printer.problem(f"Serve's {name}", text)


def _host_in_url(host: str) -> str:
    """Returns the host part of a URL with which this machine reaches a server that listens on `host`."""
    if host == "0.0.0.0":
        return HOST
    is_bare_ipv6 = ":" in host and not host.startswith("[")
    return f"[{host}]" if is_bare_ipv6 else host
