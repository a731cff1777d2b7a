"""A Ray cluster on this machine that stays on loopback, reports to nobody, and leaves nothing behind."""

import ctypes
import json
import os
import re
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self

import psutil

from ray_epd.configs.errors import DeploymentError

HOST = "127.0.0.1"
_START_TIMEOUT_S = 120
_PR_SET_PDEATHSIG = 1
# This is the `ray` command without its two fixed ports, which no flag can ask for. As under `ray.init()`, the dashboard
# then binds the first free port from 8265 on, and there is no client server on port 10001.
_RAY_COMMAND = """
from ray.scripts import scripts
next(option for option in scripts.start.params if option.name == "dashboard_port").default = None
scripts.get_ray_client_dependency_error = lambda: "not wanted"
scripts.main()
"""
_DASHBOARD_LINE = re.compile(r"view the dashboard at\s.*?(127\.0\.0\.1:\d+)\D", re.DOTALL)
# Ray's own periods suit a cluster with cores to spare. Here its housekeeping would take them from the engines.
_CALM = {
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.4",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "5000",
    "RAY_raylet_report_resources_period_milliseconds": "1000",
    "RAY_raylet_check_gc_period_milliseconds": "5000",
    "RAY_task_events_report_interval_ms": "5000",
    "RAY_memory_monitor_refresh_ms": "1000",
}


def private_environment(home: Path) -> dict[str, str]:
    """The variables for a Ray that contacts nothing. Writes one file into `home`.

    Even with usage statistics off, Ray asks cloud metadata addresses where it runs unless its HOME describes the
    cluster, and posts one last report.
    """
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    cache = os.environ.get("XDG_CACHE_HOME", str(Path.home() / ".cache"))
    return {
        "PYTHONUSERBASE": str(Path.home() / ".local"),
        "TRITON_HOME": str(Path.home()),  # compiled kernels outlive the cluster
        "FLASHINFER_WORKSPACE_BASE": str(Path.home()),
        **_CALM,
        "RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH": "ray_epd.app.serve_proxy.middleware",
        **os.environ,
        "HOME": str(home),
        "XDG_CACHE_HOME": cache,  # models and tokens stay where the user has them
        "RAY_EPD_CLUSTER": str(home),
        "SPT_NOENV": "1",  # or setting a process's title would erase that mark
        "RAY_AUTH_TOKEN": _ray_token(),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # or Ray replaces 127.0.0.1 with the machine's address
        "RAY_worker_niceness": "0",  # Ray's 15 would leave little room to put decode before the other roles
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": f"http://{HOST}:9/",
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": HOST,
        "GLOO_SOCKET_IFNAME": "lo",
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }


def _ray_token() -> str:
    """The user's own, so that `serve status` is let in. Like `ray.init()`, this makes one if there is none."""
    if token := os.environ.get("RAY_AUTH_TOKEN"):
        return token
    path = Path(os.environ.get("RAY_AUTH_TOKEN_PATH") or Path.home() / ".ray" / "auth_token")
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft, suppress(FileExistsError):
            draft.write(secrets.token_hex(32))
            draft.flush()
            os.link(draft.name, path)  # it appears whole, and of several that start at once, one wins
    return path.read_text().strip()


def descendants(home: Path) -> list[psutil.Process]:
    """The processes that inherited `private_environment(home)`, orphans too."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get("RAY_EPD_CLUSTER") == str(home):
                found.append(process)
    return found


def kill_descendants(home: Path) -> None:
    """Python's resource trackers are spared for a while: they unlink the shared memory of the others, then exit."""
    deadline = time.monotonic() + 10
    while processes := descendants(home):
        for process in processes:
            with suppress(psutil.Error):
                if "resource_tracker" not in " ".join(process.cmdline()) or time.monotonic() > deadline:
                    process.kill()
        time.sleep(0.1)


def free_port(preferred: int = 0) -> int:
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((HOST, preferred))
        except OSError:
            return free_port()
        return int(probe.getsockname()[1])


def fetch(url: str, body: Any = None, *, method: str | None = None, key: str | None = None, timeout: float = 10) -> Any:
    """JSON from a local server, past any HTTP proxy. Raises OSError on failure."""
    headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
    request = urllib.request.Request(url, body and json.dumps(body, default=str).encode(), headers, method=method)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=timeout) as response:
        return json.loads(response.read() or "null")


class LocalCluster:
    """A context manager. The logs are kept only if it ends with an error.

    Ray binds its ports first and tells them after, so clusters that start at the same time cannot choose the same.
    """

    address: str  # known once it has started, as is the dashboard's URL
    dashboard: str

    def __init__(self, *ray_options: str, environment: Mapping[str, str] = {}) -> None:
        self.home = Path(tempfile.mkdtemp(prefix="epd-", dir="/tmp"))  # short, for Ray's socket paths
        self.environment = {**private_environment(self.home), **environment}
        self.logs = self.home / "ray" / "session_latest" / "logs"
        self._ports: set[int] = set()
        self._port_holders = ExitStack()
        self._ray_options = ray_options
        self._head: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        try:
            head = self._head = self._start_head(
                "--port=0",
                f"--dashboard-host={HOST}",
                f"--temp-dir={self.home / 'ray'}",
                *self._ray_options,
            )
            deadline = time.monotonic() + _START_TIMEOUT_S
            while head.poll() is None and time.monotonic() < deadline:
                with suppress(OSError):
                    if self._learn_addresses() and self.listing("nodes"):
                        return self
                time.sleep(0.2)
            raise DeploymentError(f"Ray did not start:\n{(self.home / 'ray.log').read_text()[-2000:]}")
        except BaseException as error:
            self.__exit__(type(error))
            raise

    def __exit__(self, kind: type[BaseException] | None = None, *_: object) -> None:
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})  # a second Ctrl-C waits
        try:
            kill_descendants(self.home)
            self.wait()
            self._port_holders.close()
            if kind is None or not issubclass(kind, Exception):
                shutil.rmtree(self.home, ignore_errors=True)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked)

    def hold_port(self, port: int = 0) -> int:
        """Keeps a port, by default any free one, for Serve's HTTP server until the cluster ends.

        Serve binds it many seconds later, and in a way that would silently share it with another cluster's server.
        While our socket is bound, the kernel gives the port to nobody who asks for a free one. The name of a second
        socket turns away those of our own clusters that ask for this very port.
        """
        if port not in self._ports:
            holder = self._port_holders.enter_context(socket.socket())
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            try:
                holder.bind((HOST, port))
                port = holder.getsockname()[1]
                self._port_holders.enter_context(socket.socket(socket.AF_UNIX)).bind(f"\0ray-epd-port-{port}")
            except OSError as error:
                raise DeploymentError(
                    f"port {port} cannot be used ({error.strerror}): change `http_options.port`"
                ) from None
            self._ports.add(port)
        return port

    def wait(self) -> int | None:
        return self._head.wait() if self._head else None

    def processes(self) -> list[psutil.Process]:
        return descendants(self.home)

    def deploy(self, serve_config: Mapping[str, Any]) -> None:
        """Does what `serve deploy` does."""
        if port := (serve_config.get("http_options") or {}).get("port"):
            self.hold_port(port)
        self._api("serve/applications/", serve_config, "PUT")

    def applications(self) -> dict[str, Any]:
        """What `serve status` shows."""
        return dict(self._api("serve/applications/")["applications"])

    def listing(self, kind: str) -> list[dict[str, Any]]:
        """What `ray list` shows."""
        return list(self._api(f"v0/{kind}?limit=10000&detail=1")["data"]["result"]["result"])

    def _api(self, path: str, body: Any = None, method: str = "GET") -> Any:
        key = self.environment["RAY_AUTH_TOKEN"]
        return fetch(f"{self.dashboard}/api/{path}", body, method=method, key=key, timeout=_START_TIMEOUT_S)

    def _learn_addresses(self) -> bool:
        """False, or an OSError, until Ray has told both."""
        self.address = (self.home / "ray" / "ray_current_cluster").read_text()
        if line := _DASHBOARD_LINE.search((self.home / "ray.log").read_text(errors="replace")):
            self.dashboard = f"http://{line[1]}"
        return bool(self.address and line)

    def _start_head(self, *options: str) -> "subprocess.Popen[bytes]":
        command: Sequence[str] = (
            *(sys.executable, "-c", _RAY_COMMAND, "start", "--head", "--block", f"--node-ip-address={HOST}"),
            *("--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"),
            *(f"--object-store-memory={256 << 20}", *options),  # pixels, embeddings and KV go past Ray's store
        )
        with (self.home / "ray.log").open("ab") as log:
            return _start_for_life(
                command,
                env=self.environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                process_group=0,  # Ctrl-C is ours to handle
            )


def _start_for_life(command: Sequence[str], **options: Any) -> "subprocess.Popen[bytes]":
    """Starts a process that gets SIGTERM when ours ends.

    The kernel sends that signal when the starting thread ends, and the caller's thread may be one of a pool. So the
    process is started by a thread of its own, which stays as long as the process does.
    """
    started: Future[subprocess.Popen[bytes]] = Future()
    prctl = ctypes.CDLL(None).prctl

    def run() -> None:
        try:
            process = subprocess.Popen(command, preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGTERM), **options)  # noqa: PLW1509
        except Exception as error:
            started.set_exception(error)
        else:
            started.set_result(process)
            with suppress(ChildProcessError):
                os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)  # its status is left for `wait`

    threading.Thread(target=run, name="ray-epd-head", daemon=True).start()
    return started.result()
