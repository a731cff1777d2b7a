"""`epd doctor`: finds what would keep an application from starting on this machine, and says how to fix it."""

import json
import os
import shutil
from collections.abc import Iterator, Mapping
from importlib import metadata
from pathlib import Path

import psutil

from ray_epd.actors import placement
from ray_epd.actors.transport_choice import Obstacles, choose
from ray_epd.app.cli import doctor_ingress
from ray_epd.app.cli.doctor_config import by_serve, by_vllm
from ray_epd.app.cli.findings import OK, PROBLEM, WARNING, Finding, python
from ray_epd.app.client.local_cluster import HOST, free_port
from ray_epd.app.proxy.media.addresses import is_loopback
from ray_epd.configs import file
from ray_epd.configs.errors import DeploymentError
from ray_epd.configs.plain_text import one_line
from ray_epd.configs.schema import ROLES, Config, Device
from ray_epd.configs.vllm_args import installed_vllm
from ray_epd.connectors.transports import rdma
from ray_epd.connectors.transports.mooncake import SYSTEM_LIBRARIES
from ray_epd.connectors.upstream.registry import CHANGED, installed_changes

_MIN_SHARED_MEMORY_BYTES = 1 << 30  # needed for Ray's object store and the queues between an engine's ranks
_HCCN = Path("/etc/hccn.conf")  # the addresses of the NPUs' own network ports
_SUPPORTED_RAY = "2.61"
_COUNT_DEVICES = {"cpu": "0", "cuda": "torch.cuda.device_count()", "npu": "__import__('torch_npu').npu.device_count()"}
_LIST_NODES = """import json, ray
ray.init(log_to_driver=False)
print(json.dumps([node["Resources"] for node in ray.nodes() if node["Alive"]]))"""


def run(path: Path | None) -> bool:
    """Prints each finding. Returns True unless one of them is a problem."""
    healthy = True
    for level, topic, seen, remedy in findings(path):
        print(f"{level:<9}{topic + ':':<15}{seen}" + (f"\n{'':<24}To mend it: {remedy}" if remedy else ""), flush=True)
        healthy &= level != PROBLEM
    return healthy


def findings(path: Path | None) -> Iterator[Finding]:
    """Checks the install, the config file at `path`, and whether the workers fit this machine or the cluster.

    Without a usable file, a default config is checked instead.
    """
    yield _ray()
    served, of_file = _file(path) if path else (None, [])
    config = served.config if served else Config(model="any")
    yield from (of_vllm := _vllm(config))
    # A config with unknown arguments repeats the refusal of an untested vLLM.
    yield from (finding for finding in of_file if finding.seen != f"{of_vllm[0].seen}: {of_vllm[0].remedy}")
    device = placement.resolve_device(config)
    yield _torchvision()
    yield (mooncake := _mooncake(config))
    if mooncake.level == OK and device != "npu":
        yield from _rdma(config, device)
    if device == "cuda":
        yield from _cuda_kernels()
    if device == "npu" and not _HCCN.exists():
        yield Finding(WARNING, "Ascend links", f"{_HCCN} is missing", "mount the host's file into the container")
    yield _shared_memory()
    address = os.environ.get("RAY_ADDRESS", "").removesuffix("local")  # to Ray, "local" means a new cluster
    devices, node = _devices(device)
    if address:
        yield _on_cluster(config, device, address)
    else:
        yield devices
        yield _fit(config, device, [node], "this machine")
    if served:
        yield from (doctor_ingress.of_cluster if address else doctor_ingress.of_this_machine)(served, device)
    if served and of_vllm[0].level == PROBLEM:
        yield Finding(WARNING, "not checked", "the model and vLLM's arguments, since this vLLM cannot be used")
    elif served:  # last, since it takes longest
        is_local = not address or address.startswith(f"{HOST}:")  # the cluster of `epd serve` is local too
        yield from by_vllm(served, device, has_device=devices.level == OK, is_local=is_local)


def _devices(device: Device) -> tuple[Finding, dict[str, float]]:
    """Returns a finding about this machine's devices, and the machine's resources as Ray would count them."""
    loads, count = python(f"import torch; print({_COUNT_DEVICES[device]})") if device != "cpu" else (True, "0")
    node: dict[str, float] = {"CPU": len(os.sched_getaffinity(0)), "memory": psutil.virtual_memory().available}
    if device == "cpu" or (loads and int(count)):
        node.setdefault(placement.RESOURCE[device], int(count))
        return Finding(OK, "devices", f"{device}: {placement.describe(node)} free"), node
    remedy = "install the driver and give the container its devices, or use the `cpu` extra with `device: cpu`"
    return Finding(
        PROBLEM, "devices", f"torch finds no {device} device" + ("" if loads else f" ({count})"), remedy
    ), node


def _file(path: Path) -> tuple[file.ServeFile | None, list[Finding]]:
    """Returns the config file without its faulty keys, or None if it is unusable, and the file's mistakes."""
    try:
        served, mistakes, doubts = file.examine(path)
    except DeploymentError as error:
        served, mistakes, doubts = None, [one_line(str(error))], []
    found = [Finding(PROBLEM, "config", mistake) for mistake in mistakes]
    if served is None:
        found.append(
            Finding(WARNING, "not checked", "the model and vLLM's arguments; the rest is for a default config")
        )
    else:
        found += by_serve(served, mistakes)
        found = [*(found or [Finding(OK, "config", f"{path} serves {served.config.model}")]), *_address(served)]
    return served, [*found, *(Finding(WARNING, "config", doubt) for doubt in doubts)]


def _ray() -> Finding:
    if (ray := metadata.version("ray")).startswith(f"{_SUPPORTED_RAY}."):
        return Finding(OK, "Ray", ray)
    return Finding(PROBLEM, "Ray", f"{ray} is not supported", f"pip install 'ray[serve]=={_SUPPORTED_RAY}.*'")


def _vllm(config: Config) -> list[Finding]:
    """Runs the check that a worker begins with. Each change to a part that we rely on is a finding of its own."""
    try:
        vllm = installed_vllm()
    except DeploymentError as error:
        return [Finding(PROBLEM, "vLLM", *str(error).split(": ", 1))]
    if not (vllm.is_tested or config.allow_untested_vllm):
        return [Finding(PROBLEM, "vLLM", *vllm.refusal.split(": ", 1))]
    if changes := installed_changes():
        heading = Finding(PROBLEM, "vLLM", CHANGED.format(vllm.version))
        return [heading, *(Finding(PROBLEM, "changed", change) for change in changes)]
    if vllm.is_tested:
        return [Finding(OK, "vLLM", vllm.version)]
    seen = f"{vllm.version} is untested, though the parts that ray-epd relies on have kept their names and parameters"
    return [Finding(WARNING, "vLLM", seen, "run `epd verify` once the application serves")]


def _torchvision() -> Finding:
    loads, output = python("import torch, torchvision as v; print(f'{torch.__version__}, torchvision {v.__version__}')")
    if loads:
        return Finding(OK, "torch", output)
    remedy = (
        "install both from one source, as `make install` does; PyPI's torchvision does not load beside a +cpu torch"
    )
    return Finding(PROBLEM, "torch", f"torch and torchvision do not load ({output})", remedy)


def _mooncake(config: Config) -> Finding:
    loads, output = python("from ray_epd.connectors.transports.mooncake import load_engine; load_engine()")
    if loads:
        return Finding(OK, "Mooncake", "loads, and so do the libraries that it needs")
    remedy = "install the mooncake-transfer-engine build of your device, which each of ray-epd's extras brings"
    if any(library in output for library in SYSTEM_LIBRARIES):
        packages = " ".join(SYSTEM_LIBRARIES.values())
        remedy = f"sudo apt-get install {packages}, or sudo dnf install libibverbs libcurl numactl-libs"
    elif "libcuda.so" in output:
        remedy = "install NVIDIA's driver, and give the container its GPUs"
    level = PROBLEM if config.transfer.backend == "mooncake" else WARNING
    return Finding(level, "Mooncake", output.rpartition("TransferError: ")[2].partition(" (on Debian")[0], remedy)


def _rdma(config: Config, device: Device) -> Iterator[Finding]:
    """Tries to register memory for RDMA, as each worker does when it starts, and says what a failure leads to."""
    transfer = config.transfer
    if transfer.backend not in ("auto", "mooncake") or transfer.protocol not in ("auto", "rdma"):
        return
    if (failure := rdma.trial("127.0.0.1", device)) is None:
        yield Finding(OK, "RDMA", f"registers {device} memory")
        if limit := rdma.memory_limit():
            yield Finding(WARNING, "RDMA", "a whole cache or pool may be too much to register", limit)
    elif transfer.protocol == "rdma":
        yield Finding(PROBLEM, "RDMA", failure, "mend RDMA, or remove `transfer.protocol`")
    else:
        choice = choose(config, device, {"this machine": Obstacles(to_rdma=failure)})
        by_tcp = choice.backend == "mooncake"
        seen = f"KV will move {'over TCP' if by_tcp else 'by p2p'}, because {failure}"
        if by_tcp and device == "cuda":
            apart = "give prefill and decode GPUs of their own, and " if config.may_hand_off_within_a_device else ""
            yield Finding(WARNING, "RDMA", seen, f"TCP is slow from a GPU; {apart}set `transfer.backend: p2p`")
        else:
            yield Finding(WARNING if rdma.has_port() else OK, "RDMA", seen)


def _cuda_kernels() -> Iterator[Finding]:
    """Warns if FlashInfer's compiled kernels, or the tools that compile them, are missing.

    If both are missing, vLLM runs without FlashInfer. If only the kernels are, vLLM compiles them, which adds minutes
    to its start.
    """
    if not (_installed("flashinfer-cubin") and _installed("flashinfer-jit-cache")):
        yield Finding(WARNING, "kernels", "FlashInfer's compiled kernels are missing", "vllm download-kernels")
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH") or "/usr/local/cuda"
    missing = [tool for tool in ("nvcc", "ninja") if not (shutil.which(tool) or shutil.which(f"{home}/bin/{tool}"))]
    if missing:
        remedy = "install the CUDA 13 toolkit and set CUDA_HOME; activate the virtual environment, which has ninja"
        yield Finding(WARNING, "kernels", f"without {' and '.join(missing)}, vLLM cannot compile any more", remedy)


def _installed(distribution: str) -> bool:
    return any(metadata.distributions(name=distribution))


def _shared_memory() -> Finding:
    free = shutil.disk_usage("/dev/shm").free if Path("/dev/shm").is_dir() else 0
    if free >= _MIN_SHARED_MEMORY_BYTES:
        return Finding(OK, "shared memory", f"{free >> 20:,} MiB free in /dev/shm")
    remedy = "docker run --shm-size=8g; on Kubernetes, mount an emptyDir with `medium: Memory` there"
    return Finding(PROBLEM, "shared memory", f"/dev/shm has only {free >> 20} MiB free, of the 1,024 needed", remedy)


def _address(served: file.ServeFile) -> Iterator[Finding]:
    if not is_loopback(served.host) and not served.config.api_keys():
        seen = "`serve run` would let anyone on the network use the model"
        seen += ", and `epd serve` refuses to without `--without-key`" if served.host else ""
        remedy = "set VLLM_API_KEY, or `http_options.host: 127.0.0.1`"
        yield Finding(WARNING, "address", seen, remedy)
    if free_port(served.port) != served.port:
        remedy = "stop what listens there, or change `http_options.port`"
        yield Finding(WARNING, "address", f"port {served.port} is in use", remedy)


def _on_cluster(config: Config, device: Device, address: str) -> Finding:
    reached, output = python(_LIST_NODES)
    if reached:
        return _fit(config, device, json.loads(output), f"the cluster at {address}")
    remedy = "start it, or unset RAY_ADDRESS to check this machine; for `epd serve`, export all that it has printed"
    return Finding(PROBLEM, "cluster", f"{address} cannot be reached ({output})", remedy)


def _fit(config: Config, device: Device, nodes: list[Mapping[str, float]], where: str) -> Finding:
    """Says whether Ray could place all workers of the config on `nodes`, each given as its Ray resources."""
    sizes = {role: placement.gang_size(config, role, is_moe=None) for role in ROLES}
    try:
        workers = [
            placement.place(config, role, device, sizes[role])
            for role in ROLES
            for _ in range(config.role(role).replicas * config.parallel_size(role, "data") // sizes[role])
        ]
    except DeploymentError as error:
        return Finding(PROBLEM, "fit", str(error), "remove that key")
    if lack := placement.shortage(workers, nodes):
        return Finding(PROBLEM, "fit", f"on {where}, {lack}", "add nodes, or lower `replicas` or the parallel sizes")
    count = sum(config.role(role).replicas * config.parallel_size(role, "data") for role in ROLES)
    return Finding(OK, "fit", f"Ray can place {count} workers on {where}")
