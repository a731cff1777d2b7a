"""ray-epd with its default config, and the stacks that users would pick instead. Each gets all cores."""

import os
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path

import yaml

from ray_epd.actors.cpu.defaults import cpu_defaults
from ray_epd.app.client.local_cluster import HOST, descendants, free_port
from ray_epd.configs.schema import parse
from tests.support.servers import ROOT, Cluster, Server, eventually, plain

CORES = len(os.sched_getaffinity(0))
ARGS = yaml.safe_load((ROOT / "serve_config.yaml").read_text())["applications"][0]["args"]
# The peers get what our decode worker gets. Above all its dtype, which follows the CPU.
FLAGS = cpu_defaults(parse(ARGS), "decode") | ARGS["engine"] | {"distributed_executor_backend": "uni"}
PACKAGES = ("vllm-router==0.1.17", "orjson", "matplotlib")


@cache
def tools():
    """The `bin` folder of an environment with what only benchmarks need."""
    folder = Path(sys.prefix) / "peers"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    install = [Path(sys.executable).parent / "uv", "pip", "install", "--quiet", "--python", folder / "bin/python"]
    subprocess.run([*install, *PACKAGES], check=True)
    return folder / "bin"


@contextmanager
def ray_epd(**args):
    with Cluster() as cluster, cluster.split(**ARGS | {"routing": {}} | args) as split:
        split.processes = cluster.processes
        yield split


@contextmanager
def one_server(threads=CORES):
    with plain(ARGS["model"], FLAGS, threads) as server:
        server.processes = lambda: descendants(server.home)
        yield server.wait()


@contextmanager
def both():
    """ray-epd with `token_gap: 1s` and one server, to take a load by turns."""
    with ray_epd(targets={"token_gap": 1}) as ours, one_server() as theirs:
        yield ours, theirs


@contextmanager
def two_behind_a_router():
    with _two_servers(FLAGS, dict) as urls, router("--policy", "power_of_two", "--worker-urls", *urls) as front:
        yield front


@contextmanager
def prefill_and_decode():
    """NIXL gets no threads of its own, since each would spin a whole core."""
    nixl = {"kv_connector": "NixlConnector", "kv_role": "kv_both", "kv_buffer_device": "cpu"}
    flags = FLAGS | {"kv_transfer_config": nixl | {"kv_connector_extra_config": {"num_threads": 0}}}

    def environment():
        side_channel = {"VLLM_NIXL_SIDE_CHANNEL_HOST": HOST, "VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port())}
        return side_channel | {"UCX_TLS": "tcp,sm,self", "UCX_NET_DEVICES": "lo"}

    with (
        _two_servers(flags, environment) as (prefill, decode),
        router("--vllm-pd-disaggregation", "--prefill", prefill, "--decode", decode) as front,
    ):
        yield front


@contextmanager
def _two_servers(flags, environment):
    with ExitStack() as running:
        threads = max(1, CORES // 2)
        servers = [running.enter_context(plain(ARGS["model"], flags, threads, environment())) for _ in range(2)]
        yield [server.wait().url for server in servers]


@contextmanager
def router(*options):
    port = free_port()
    addresses = f"--host {HOST} --port {port} --prometheus-host {HOST} --prometheus-port {free_port()}".split()
    command = [tools() / "vllm-router", *addresses, "--log-level", "error", "--worker-startup-check-interval", "1"]
    with subprocess.Popen([*command, *options], stdout=subprocess.DEVNULL) as process:
        try:
            server = Server(f"http://{HOST}:{port}", ARGS["model"])
            eventually(server.healthy, timeout=60)
            yield server
        finally:
            process.kill()


STACKS = {
    "ray-epd": ray_epd,
    "one vLLM server": one_server,
    "two behind vllm-router": two_behind_a_router,
    "vllm-router prefill/decode": prefill_and_decode,
}
