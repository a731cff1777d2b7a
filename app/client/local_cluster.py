"""A private Ray cluster on this machine. It listens only on loopback, sends no telemetry, and cleans up on exit."""

import ctypes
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
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self

import psutil

from ray_epd.app.client.connection import RequestError
from ray_epd.app.client.dashboard import TIMEOUT_S, DashboardClient
from ray_epd.configs import haproxy
from ray_epd.configs.errors import DeploymentError

HOST = "127.0.0.1"
_START_TIMEOUT_S = 120
_TRACKER_GRACE_S = 10
_OBJECT_STORE_BYTES = 256 << 20  # small, since pixels, embeddings and KV do not pass through Ray's store
_PR_SET_PDEATHSIG = 1  # from <linux/prctl.h>
# The `ray` command, patched to give up two fixed ports, which no flag can do. As under `ray.init()`, the dashboard then
# binds the first free port from 8265 on, and there is no Ray Client server on port 10001.
_RAY_COMMAND = """
from ray.scripts import scripts
from ray_epd.connectors.upstream.patches.ray_serve import DASHBOARD_PORT, RAY_CLIENT_SERVER
DASHBOARD_PORT.replace(next(option for option in scripts.start.params if option.name == "dashboard_port"), None)
RAY_CLIENT_SERVER.replace(scripts, lambda: "not wanted")
scripts.main()
"""
_DASHBOARD_LINE = re.compile(r"view the dashboard at\s.*?(127\.0\.0\.1:\d+)\D", re.DOTALL)
# Ray's default periods suit a cluster with cores to spare. Here its housekeeping would take CPU time from the engines.
_SLOWER_HOUSEKEEPING = {
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.4",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "5000",
    "RAY_raylet_report_resources_period_milliseconds": "1000",
    "RAY_raylet_check_gc_period_milliseconds": "5000",
    "RAY_task_events_report_interval_ms": "5000",
    "RAY_memory_monitor_refresh_ms": "1000",
}
# By default, each library listens on a network card's address. Loopback costs no speed, since data between the devices
# of one machine still moves through NVLink, PCIe, HCCS or shared memory.
_ON_LOOPBACK = {
    "VLLM_HOST_IP": HOST,
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "HCCL_SOCKET_IFNAME": "lo",
    "HCCL_IF_IP": HOST,
    "UCX_NET_DEVICES": "lo",
}
# HAProxy's files go into the cluster's folder. By default, Serve would leave them in /tmp/haproxy-serve.
_HAPROXY_FILES = {
    "CONFIG_FILE_LOC": "haproxy.cfg",
    "SOCKET_PATH": "admin",
    "EXPORTER_SOCKET_PATH": "exporter",
    "METRICS_SOCKET_PATH": "metrics",
    "SERVER_STATE_BASE": "",
    "SERVER_STATE_FILE": "state",
    # Nothing reads this log. With Serve's default, syslog over UDP, each HAProxy thread would bind all interfaces.
    "LOG_TARGET": "log",
}


def private_environment(home: Path) -> dict[str, str]:
    """Returns the whole environment for a Ray cluster that contacts no other machine, and that no other can reach.

    Even with usage statistics off, Ray queries the clouds' metadata addresses to learn where it runs. It skips that if
    a file in its HOME describes the cluster, so this function writes such a file into `home`. Ray also posts one last
    usage report, which we direct to the discard port on loopback.

    In the result, the user's variables override the entries before `os.environ`, but not those after it.
    """
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    cache = os.environ.get("XDG_CACHE_HOME", str(Path.home() / ".cache"))
    return {
        "PYTHONUSERBASE": str(Path.home() / ".local"),
        "TRITON_HOME": str(Path.home()),  # compiled kernels outlive the cluster
        "FLASHINFER_WORKSPACE_BASE": str(Path.home()),
        **_SLOWER_HOUSEKEEPING,
        **haproxy.settings(),
        **{f"RAY_SERVE_HAPROXY_{name}": str(home / "hap" / file) for name, file in _HAPROXY_FILES.items()},
        "RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH": "ray_epd.app.serve_proxy.middleware",
        **os.environ,
        "HOME": str(home),
        "XDG_CACHE_HOME": cache,  # models and tokens stay where the user has them
        # Marks the cluster's processes, for `descendants` and for those processes themselves.
        "RAY_EPD_CLUSTER": str(home),
        "SPT_NOENV": "1",  # otherwise setproctitle overwrites the environment that `descendants` reads
        "RAY_AUTH_TOKEN": _ray_token(),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # otherwise Ray replaces 127.0.0.1 with the machine's address
        "RAY_worker_niceness": "0",  # Ray's default of 15 leaves little room to give decode the best CPU priority
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": f"http://{HOST}:9/",
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
        "VLLM_NO_USAGE_STATS": "1",
        **_ON_LOOPBACK,
        **_with_entry("RAY_preload_python_modules", "ray_epd.actors.loopback_servers"),
        # If VLLM_PLUGINS is unset, vLLM loads all plugins. If it is set, our plugin must be added to it here, since a
        # rank that Ray starts inherits the cluster's environment and not its worker's.
        **(_with_entry("VLLM_PLUGINS", "ray_epd_loopback") if "VLLM_PLUGINS" in os.environ else {}),
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }


def _with_entry(name: str, entry: str) -> dict[str, str]:
    """Returns the comma-separated environment variable `name`, with `entry` added to the user's entries."""
    entries = dict.fromkeys([*os.environ.get(name, "").split(","), entry])
    return {name: ",".join(filter(None, entries))}


def _ray_token() -> str:
    """Returns the user's Ray token, so that their `serve status` can reach the cluster.

    Like `ray.init()`, this creates the token's file if there is none.
    """
    if token := os.environ.get("RAY_AUTH_TOKEN"):
        return token
    path = Path(os.environ.get("RAY_AUTH_TOKEN_PATH") or Path.home() / ".ray" / "auth_token")
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft, suppress(FileExistsError):
            draft.write(secrets.token_hex(32))
            draft.flush()
            os.link(draft.name, path)  # atomic: no reader sees half a token, and the first of several writers wins
    return path.read_text().strip()


def descendants(home: Path) -> list[psutil.Process]:
    """Returns the processes that inherited `private_environment(home)`, including orphans."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get("RAY_EPD_CLUSTER") == str(home):
                found.append(process)
    return found


def kill_descendants(home: Path) -> None:
    """Kills the processes that `descendants` finds, and returns when none is left.

    Python's resource trackers get some time to exit by themselves, since they unlink the shared memory of the others.
    """
    deadline = time.monotonic() + _TRACKER_GRACE_S
    while processes := descendants(home):
        for process in processes:
            with suppress(psutil.Error):
                if "resource_tracker" not in " ".join(process.cmdline()) or time.monotonic() > deadline:
                    process.kill()
        time.sleep(0.1)


def free_port(preferred: int = 0) -> int:
    """Returns `preferred` if it is free on loopback, or else any free port. The port is not reserved."""
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((HOST, preferred))
        except OSError:
            return free_port()
        return int(probe.getsockname()[1])


class LocalCluster:
    """A context manager that starts a one-node Ray cluster, and kills all its processes at the end.

    The cluster's folder, with the logs, is kept only if the block ends with an error or `keep_logs` is set. Ray picks
    its ports by binding them and we read them afterwards, so two clusters that start together never get the same port.
    """

    address: str  # known once it has started, as is the dashboard's URL
    dashboard: str

    def __init__(self, *ray_options: str, environment: Mapping[str, str] = {}) -> None:
        self.home = Path(tempfile.mkdtemp(prefix="epd-", dir="/tmp"))  # short, for Ray's socket paths
        self.environment = {**private_environment(self.home), **environment}
        self.logs = self.home / "ray" / "session_latest" / "logs"
        self.keep_logs = False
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
                with suppress(OSError, RequestError):  # Ray's files or its dashboard are not there yet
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
            if not self.keep_logs and (kind is None or not issubclass(kind, Exception)):
                shutil.rmtree(self.home, ignore_errors=True)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked)

    def hold_port(self, port: int = 0) -> int:
        """Reserves a port for Serve's HTTP proxy until the cluster ends, and returns it. The default is any free port.

        Serve binds the port only many seconds later, and with SO_REUSEPORT, so two clusters could silently share one
        port. Two sockets prevent that. A TCP socket stays bound to the port, so that the kernel does not hand it out as
        a free one. An abstract Unix socket, named after the port, locks out any other `LocalCluster` that asks for this
        very port. Raises DeploymentError if the port is taken.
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
        """Blocks until `ray start` exits, and returns its exit status, or None if it was never started."""
        return self._head.wait() if self._head else None

    def exit_status(self) -> int | None:
        """Returns the exit status of `ray start`, or None while it runs."""
        return self._head.poll() if self._head else None

    def processes(self) -> list[psutil.Process]:
        return descendants(self.home)

    def deploy(self, serve_config: Mapping[str, Any]) -> None:
        """Reserves the config's HTTP port, and submits the config without waiting. Raises RequestError if refused."""
        if port := (serve_config.get("http_options") or {}).get("port"):
            self.hold_port(port)
        self._dashboard_client().deploy(serve_config)

    def applications(self, timeout: float = TIMEOUT_S) -> dict[str, Any]:
        return self._dashboard_client().applications(timeout)

    def listing(self, kind: str) -> list[dict[str, Any]]:
        return self._dashboard_client().listing(kind)

    def _dashboard_client(self) -> DashboardClient:
        return DashboardClient(self.dashboard, self.environment["RAY_AUTH_TOKEN"])

    def _learn_addresses(self) -> bool:
        """Sets `address` and `dashboard` from Ray's files. Returns False or raises OSError until both are there."""
        self.address = (self.home / "ray" / "ray_current_cluster").read_text()
        if line := _DASHBOARD_LINE.search((self.home / "ray.log").read_text(errors="replace")):
            self.dashboard = f"http://{line[1]}"
        return bool(self.address and line)

    def _start_head(self, *options: str) -> "subprocess.Popen[bytes]":
        command: Sequence[str] = (
            *(sys.executable, "-c", _RAY_COMMAND, "start", "--head", "--block", f"--node-ip-address={HOST}"),
            *("--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"),
            *(f"--object-store-memory={_OBJECT_STORE_BYTES}", *options),
        )
        with (self.home / "ray.log").open("ab") as log:
            return _start_with_death_signal(
                command,
                env=self.environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                process_group=0,  # so that Ctrl-C in the terminal reaches only us, and we stop Ray
            )


def _start_with_death_signal(command: Sequence[str], **options: Any) -> "subprocess.Popen[bytes]":
    """Starts a process that gets SIGTERM when our process ends.

    The kernel really sends that signal when the thread that started the process ends, and the caller may be a
    short-lived thread of a pool. So a dedicated thread starts the process, and lives as long as the process does.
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
                os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)  # leaves the exit status for `Popen.wait`

    threading.Thread(target=run, name="ray-epd-head", daemon=True).start()
    return started.result()
