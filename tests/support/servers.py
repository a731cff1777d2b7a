"""Real servers for tests and benchmarks: ours on a local cluster, and plain vLLM with the same flags."""

import json
import re
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import openai
import psutil

from ray_epd.app.client import deploy
from ray_epd.app.client.local_cluster import HOST, LocalCluster, kill_descendants, private_environment
from ray_epd.app.client.progress_printer import ProgressPrinter
from ray_epd.configs import haproxy

ROOT = Path(__file__).parents[2]
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
# Spelt out for both sides, so that they run with the same flags.
CPU_FLAGS = {
    "dtype": "float32",
    "enforce_eager": True,
    "block_size": 32,
    "kv_cache_memory_bytes": 256 << 20,
    "skip_mm_profiling": True,
    "max_model_len": 1024,
}
AS_ON_ACCELERATORS = {"VLLM_WORKER_MULTIPROC_METHOD": "spawn"}  # servers live in their actors, and nothing is forked
SMOLVLM_FLAGS = CPU_FLAGS | {"mm_processor_kwargs": {"do_image_splitting": False}}


def eventually(condition, timeout=30, period=0.1):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout} s"
        time.sleep(period)
    return result


@contextmanager
def no_shared_memory_left():
    before = set(Path("/dev/shm").iterdir())
    yield
    assert set(Path("/dev/shm").iterdir()) <= before


class Server:
    def __init__(self, url, model, key=None):
        self.url, self.model = url, model
        self.openai = openai.OpenAI(base_url=f"{url}/v1", api_key=key or "none", max_retries=0, timeout=600)
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        self.http = httpx.Client(base_url=url, headers=headers, timeout=600, trust_env=False)

    def healthy(self):
        with suppress(httpx.TransportError):
            return self.http.get("/health").status_code == 200
        return False


class Split(Server):
    def trace(self, response_id):
        return self.http.get(f"/epd/requests/{response_id}").raise_for_status().json()

    def status(self):
        return self.http.get("/epd/status").raise_for_status().json()

    def workers(self, role):
        return [worker for worker in self.status()["workers"] if worker["role"] == role]

    def holdings(self):
        status = self.status()
        held = {w["id"]: w["running"] + w["waiting"] + w["kv_blocks_held"] for w in status["workers"]}
        return {name: n for name, n in (held | {c["id"]: c["leases"] for c in status["connectors"]}).items() if n}

    def wait_until_idle(self, timeout=5):
        with suppress(AssertionError):
            eventually(lambda: not self.holdings(), timeout)
        assert self.holdings() == {}

    def wait_until_saved(self):
        """An answer's pages are saved after it has ended, and the proxy hears of them a little later still."""
        for _ in range(2):
            self.wait_until_idle()
            time.sleep(0.5)


class Cluster(LocalCluster):
    def __init__(self, *ray_options, environment=None, session=None):
        """With a pytest session, the logs are kept if a test has failed."""
        self._session = session
        super().__init__(
            *ray_options,
            environment={"PYTHONPATH": str(ROOT), "UCX_TLS": "tcp,sm,self", "UCX_NET_DEVICES": "lo"}
            | (environment or {}),
        )
        if haproxy.is_on(self.environment):
            assert [*psutil.net_if_addrs()] == ["lo"], "HAProxy binds all interfaces: use `make test-haproxy`"
        self.port = self.hold_port()

    def __exit__(self, kind=None, *_):
        super().__exit__(AssertionError if self._session and self._session.testsfailed else kind)

    def add_node(self, **options):
        before = len(self.listing("nodes"))
        command = [sys.executable, "-m", "tests.support.node", self.address, json.dumps(options)]
        node = subprocess.Popen(command, env=self.environment)
        eventually(lambda: node.poll() or len(self.listing("nodes")) > before, 120, 0.5)
        assert node.poll() is None
        return node

    @contextmanager
    def split(self, model, environment=None, deployments=(), **args):
        args = {"model": str(model), "routing": {"split": "always"}} | args
        url = f"http://{HOST}:{self.port}"
        key = args.get("api", {}).get("api_key") or (environment or {}).get("VLLM_API_KEY")
        key = key[0] if isinstance(key, list) else key
        config = deploy.serve_config(args, self.port)
        config["applications"][0]["deployments"] = deployments
        if args.get("engine", {}).get("dtype") == "bfloat16":  # in which another number of threads changes logprobs
            environment = {"OMP_NUM_THREADS": "1"} | (environment or {})
        if environment:
            config["applications"][0]["runtime_env"] = {"env_vars": environment}
        try:
            deploy.deploy(self, config, url, ProgressPrinter(url, print, key))
            server = Split(url, str(model), key)
            server.serve_config = config
            yield server
        finally:
            self.deploy(config | {"applications": []})
            eventually(lambda: not self.applications(), timeout=120, period=0.5)
            self.wait_until_empty()

    def leftovers(self):
        actors = [a["name"] for a in self.listing("actors") if a["state"] != "DEAD" and a["name"].startswith("epd/")]
        groups = [group["name"] for group in self.listing("placement_groups") if group["state"] != "REMOVED"]
        return actors + groups + [title for title in self.titles().values() if re.search("VLLM|ray-epd::|fork_", title)]

    def titles(self):
        titles = {}
        for process in self.processes():
            with suppress(psutil.Error):
                titles[process] = " ".join(process.cmdline())
        return titles

    def wait_until_empty(self):
        with suppress(AssertionError):
            eventually(lambda: not self.leftovers(), period=0.5)
        assert self.leftovers() == []


def flags(arguments):
    for key, value in arguments.items():
        yield f"--{'no-' if value is False else ''}{key.replace('_', '-')}"
        if not isinstance(value, bool):
            for item in value if isinstance(value, list) else [value]:
                yield json.dumps(item) if isinstance(item, dict) else str(item)


@contextmanager
def plain(model, arguments, threads=1, environment=None):
    """Yields at once, so that it starts beside the split server. Call `wait()` on the result."""
    with tempfile.TemporaryDirectory() as folder, socket.socket() as holder:
        # vLLM binds its port only after its imports. Until then, this keeps the kernel from giving it to another.
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((HOST, 0))
        port, home = holder.getsockname()[1], Path(folder)
        environment = private_environment(home) | {
            "OMP_NUM_THREADS": str(threads),
            "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
            "VLLM_CPU_OMP_THREADS_BIND": "nobind",
            **(environment or {}),
        }
        command = [sys.executable, "-m", "vllm.entrypoints.launchers.api_server.entry", "--model", str(model)]
        with (home / "log").open("w") as log:
            options = flags({"host": HOST, "port": port} | arguments)
            process = subprocess.Popen([*command, *options], env=environment, stdout=log, stderr=log)
        server = Server(f"http://{HOST}:{port}", str(model))

        def wait():
            eventually(lambda: process.poll() is not None or server.healthy(), timeout=600, period=0.5)
            assert process.poll() is None, (home / "log").read_text()[-8000:]
            return server

        server.wait, server.home = wait, home
        try:
            yield server
        finally:
            kill_descendants(home)
            process.wait()
