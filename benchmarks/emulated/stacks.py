"""Starts ray-epd, or plain vLLM replicas behind a router, on emulated devices."""

import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from benchmarks import stacks
from benchmarks.emulated import model_folder
from benchmarks.emulated.settings import Emulation
from ray_epd.app.client import deploy
from ray_epd.app.client.local_cluster import HOST, LocalCluster
from ray_epd.app.client.progress_printer import ProgressPrinter
from ray_epd.app.client.remote import keys_in, our_application
from ray_epd.app.planner import accelerators
from ray_epd.configs.packing import whole_devices
from ray_epd.configs.schema import ROLES, parse
from tests.support.servers import Split, plain

FIRST_PLAIN_DEVICE = 100  # ours have Ray's numbers


@contextmanager
def emulating(accelerator, slowdown, disk_bytes_per_s=0.0):
    with tempfile.TemporaryDirectory(prefix="epd-emulated-") as folder:
        yield Emulation(accelerators.named(accelerator).name, slowdown, folder, disk_bytes_per_s)


@contextmanager
def ray_epd(emulation, args, serve=None, show=print):
    """Serves our `args`, with their targets stretched by the slowdown. `serve` is their Serve config."""
    config = parse(args)
    model = model_folder.complete(config.model, emulation.folder)
    targets = {name: seconds * emulation.slowdown for name, seconds in config.targets if seconds}
    name = config.engine.get("served_model_name") or config.model
    args = args | {
        "model": model,
        "device": "cuda",
        "targets": targets,
        "engine": config.engine | {"served_model_name": name},
    }
    shares = [config.devices({role: 1}) for role in ROLES for _ in range(config.role(role).replicas)]
    devices = config.device_budget or whole_devices(shares)
    kinds = {config.role(role).accelerator_type for role in ROLES} - {None}
    resources = ", ".join(f'"accelerator_type:{kind}": 1' for kind in kinds)
    environment = emulation.environment()
    environment["RAY_preload_python_modules"] = "ray_epd.actors.loopback_servers,benchmarks.emulated.links"
    environment["RAY_preload_python_modules"] += ",benchmarks.emulated.disk" * bool(emulation.disk_bytes_per_s)
    environment["RAY_EPD_FORK_SERVER"] = Path(emulation.folder).name  # one import of vLLM for all preprocessors
    options = f"--num-gpus={devices}", f"--num-cpus={16 * devices}", f"--resources={{{resources}}}"
    # Ray starts an idle process for each CPU that it is told of.
    environment |= {"RAY_enable_worker_prestart": "0", "RAY_prestart_worker_first_driver": "0"}
    with LocalCluster(*options, environment=environment) as cluster:
        serve = serve or deploy.serve_config(args, cluster.hold_port())
        application = our_application(serve) | {"args": args}
        http = {"port": 8000} | (serve.get("http_options") or {}) | {"host": HOST}
        url = f"http://{HOST}:{http['port']}{application.get('route_prefix', '')}".rstrip("/")
        key = next(iter(keys_in(application) or config.api_keys()), None)
        serve = {"logging_config": deploy.QUIET, **serve, "http_options": http, "applications": [application]}
        deploy.deploy(cluster, serve, url, ProgressPrinter(url, show, key))
        server = Split(url, name, key)
        server.cluster, server.tokenizer, server.application = cluster, model, application
        yield server


@contextmanager
def replicas(emulation, model, count, flags):
    """Plain vLLM servers with one device each, behind `vllm-router`'s cache-aware policy if there are several."""
    folder = model_folder.complete(model, emulation.folder)
    with ExitStack() as running:
        servers = []
        for number in range(count):
            variables = {
                "CUDA_VISIBLE_DEVICES": f"{FIRST_PLAIN_DEVICE + number}",
                "VLLM_ENABLE_V1_MULTIPROCESSING": "1",
            }
            # The router gets each prompt's tokens from `/render`. Without that route it silently ignores prefixes.
            arguments = flags | {"served_model_name": model, "enable_scale_out": True}
            servers.append(running.enter_context(plain(folder, arguments, 1, emulation.environment() | variables)))
        urls = [server.wait().url for server in servers]
        front = servers[0]
        if count > 1:
            front = running.enter_context(stacks.router("--policy", "cache_aware", "--worker-urls", *urls))
        front.model, front.tokenizer, front.replicas = model, folder, servers
        yield front
