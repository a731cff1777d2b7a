"""`epd doctor`: finds what would keep applications from starting on this machine, and says how to fix it."""

import json
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib import metadata
from pathlib import Path

import psutil

from ray_epd.actors import placement
from ray_epd.actors.transport_choice import Obstacles, choose
from ray_epd.app.cli import doctor_ingress, doctor_together
from ray_epd.app.cli.doctor_config import by_serve, by_vllm
from ray_epd.app.cli.findings import OK, PROBLEM, WARNING, Finding, python
from ray_epd.app.client.local_cluster import HOST, free_port
from ray_epd.app.client.remote import keys_of
from ray_epd.app.proxy.media.addresses import is_loopback
from ray_epd.configs import file
from ray_epd.configs.errors import DeploymentError
from ray_epd.configs.file import ServeFile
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


def run(path: Path | None, name: str | None = None) -> bool:
    """Prints each finding. Returns True unless one of them is a problem."""
    healthy = True
    for level, topic, seen, remedy in findings(path, name):
        print(f"{level:<9}{topic + ':':<15}{seen}" + (f"\n{'':<24}To mend it: {remedy}" if remedy else ""), flush=True)
        healthy &= level != PROBLEM
    return healthy


def findings(path: Path | None, name: str | None = None) -> Iterator[Finding]:
    """Checks the install, the config file at `path`, and whether the workers fit this machine or the cluster.

    All of the file's applications are checked together, unless `name` chooses one. Without a usable file, a default
    config is checked instead.
    """
    applications, of_file = _file(path, name) if path else ([], [])
    configs = [served.config for served in applications] or [Config(model="any")]
    yield _ray()
    yield from (of_vllm := _vllm(min(configs, key=lambda config: config.allow_untested_vllm)))
    # A config with unknown arguments repeats the refusal of an untested vLLM.
    yield from (finding for finding in of_file if not finding.seen.endswith(f"{of_vllm[0].seen}: {of_vllm[0].remedy}"))
    if applications and name is None:
        yield from doctor_together.gateways(applications)
    yield from _libraries(configs)
    yield _shared_memory()
    address = os.environ.get("RAY_ADDRESS", "").removesuffix("local")  # to Ray, "local" means a new cluster
    is_local = not address or address.startswith(f"{HOST}:")  # the cluster of `epd serve` is local too
    here = {device: _devices(device) for device in dict.fromkeys(map(placement.resolve_device, configs))}
    if address:
        yield from _on_cluster(configs, applications, address)
    else:
        yield from (finding for finding, _ in here.values())
        node = {resource: amount for _, resources in here.values() for resource, amount in resources.items()}
        yield from _room(configs, applications, [node], "this machine")
    if len(applications) > 1:
        yield from doctor_together.disk_caches(applications, is_local)
    ingress = doctor_ingress.of_cluster if address else doctor_ingress.of_this_machine
    yield from dict.fromkeys(
        finding for served in applications for finding in ingress(served, placement.resolve_device(served.config))
    )
    if applications and of_vllm[0].level == PROBLEM:
        yield Finding(WARNING, "not checked", "the model and vLLM's arguments, since this vLLM cannot be used")
    else:  # last, since it takes longest
        yield from _engines(applications, [device for device in here if here[device][0].level == OK], is_local)


def _libraries(configs: Sequence[Config]) -> Iterator[Finding]:
    devices = [placement.resolve_device(config) for config in configs]
    yield _torchvision()
    yield (mooncake := _mooncake(is_required=any(config.transfer.backend == "mooncake" for config in configs)))
    if mooncake.level == OK:
        with_rdma = [(config, device) for config, device in zip(configs, devices, strict=True) if device != "npu"]
        yield from dict.fromkeys(finding for config, device in with_rdma for finding in _rdma(config, device))
    if "cuda" in devices:
        yield from _cuda_kernels()
    if "npu" in devices and not _HCCN.exists():
        yield Finding(WARNING, "Ascend links", f"{_HCCN} is missing", "mount the host's file into the container")


def _engines(applications: Sequence[ServeFile], present: Sequence[Device], is_local: bool) -> Iterator[Finding]:
    """Has vLLM check each application. `present` are the kinds of devices that this machine has."""
    cache_bytes: dict[str, int] = {}
    for served in applications:
        device = placement.resolve_device(served.config)
        found = by_vllm(served, device, has_device=device in present, is_local=is_local, cache_bytes=cache_bytes)
        yield from _about(served, found, applications)
    if cache_bytes:
        memory = psutil.virtual_memory()
        yield from doctor_together.cpu_caches(cache_bytes, memory.total, memory.available)


def _about(served: ServeFile, found: Iterable[Finding], applications: Sequence[ServeFile]) -> Iterator[Finding]:
    """Yields the findings, which begin with their application's name if there are several."""
    for finding in found:
        yield finding._replace(seen=f"{served.name}: {finding.seen}") if len(applications) > 1 else finding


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


def _file(path: Path, name: str | None) -> tuple[list[ServeFile], list[Finding]]:
    """Returns the file's usable applications without their faulty keys, and the file's mistakes."""
    try:
        applications, mistakes, doubts = file.examine(path, name)
    except file.ChoiceError:
        raise
    except DeploymentError as error:
        applications, mistakes, doubts = [], [one_line(str(error))], []
    found = [Finding(PROBLEM, "config", mistake) for mistake in mistakes]
    if not applications:
        found.append(
            Finding(WARNING, "not checked", "the model and vLLM's arguments; the rest is for a default config")
        )
    else:
        found += by_serve(applications, mistakes)
        models = [f"{served.config.model} as {served.name} at {served.route_prefix}" for served in applications]
        serves = ", and ".join(models) if len(models) > 1 else applications[0].config.model
        found = [*(found or [Finding(OK, "config", f"{path} serves {serves}")]), *_address(applications)]
    return applications, [*found, *(Finding(WARNING, "config", doubt) for doubt in doubts)]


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


def _mooncake(*, is_required: bool) -> Finding:
    loads, output = python("from ray_epd.connectors.transports.mooncake import load_engine; load_engine()")
    if loads:
        return Finding(OK, "Mooncake", "loads, and so do the libraries that it needs")
    remedy = "install the mooncake-transfer-engine build of your device, which each of ray-epd's extras brings"
    if any(library in output for library in SYSTEM_LIBRARIES):
        packages = " ".join(SYSTEM_LIBRARIES.values())
        remedy = f"sudo apt-get install {packages}, or sudo dnf install libibverbs libcurl numactl-libs"
    elif "libcuda.so" in output:
        remedy = "install NVIDIA's driver, and give the container its GPUs"
    level = PROBLEM if is_required else WARNING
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


def _address(applications: Sequence[ServeFile]) -> Iterator[Finding]:
    host, port = applications[0].host, applications[0].port
    for served in applications:
        if not is_loopback(host) and not (keys_of(served) or served.config.tenants):
            seen = "`serve run` would let anyone on the network use the model"
            seen += ", and `epd serve` refuses to without `--without-key`" if host else ""
            remedy = "set VLLM_API_KEY, or `http_options.host: 127.0.0.1`"
            yield from _about(served, [Finding(WARNING, "address", seen, remedy)], applications)
    if free_port(port) != port:
        remedy = "stop what listens there, or change `http_options.port`"
        yield Finding(WARNING, "address", f"port {port} is in use", remedy)


def _on_cluster(configs: Sequence[Config], applications: Sequence[ServeFile], address: str) -> Iterator[Finding]:
    reached, output = python(_LIST_NODES)
    if reached:
        yield from _room(configs, applications, json.loads(output), f"the cluster at {address}")
    else:
        remedy = "start it, or unset RAY_ADDRESS to check this machine; for `epd serve`, export all that it has printed"
        yield Finding(PROBLEM, "cluster", f"{address} cannot be reached ({output})", remedy)


def _room(
    configs: Sequence[Config], applications: Sequence[ServeFile], nodes: list[Mapping[str, float]], where: str
) -> Iterator[Finding]:
    """Says whether Ray could place the workers of all configs on `nodes`, each given as its Ray resources."""
    try:
        workers = [worker for config in configs for worker in _placements(config)]
    except DeploymentError as error:
        yield Finding(PROBLEM, "fit", str(error), "remove that key")
        return
    together = f", for {' and '.join(served.name for served in applications)} together" if len(configs) > 1 else ""
    if lack := placement.shortage(workers, nodes):
        remedy = "add nodes, or lower `replicas` or the parallel sizes"
        yield Finding(PROBLEM, "fit", f"on {where}{together}, {lack}", remedy)
        return
    count = sum(config.role(role).replicas * config.parallel_size(role, "data") for config in configs for role in ROLES)
    yield Finding(OK, "fit", f"Ray can place {count} workers on {where}{together}")
    if len(applications) > 1:
        reserved = sum(bundle.get("memory", 0) for worker in workers for bundle in worker.bundles)
        largest = max(node.get("memory", 0) for node in nodes)
        yield doctor_together.pools(applications, reserved if len(nodes) == 1 else 0, largest)


def _placements(config: Config) -> Iterator[placement.Placement]:
    for role in ROLES:
        size = placement.gang_size(config, role, is_moe=None)
        for _ in range(config.role(role).replicas * config.parallel_size(role, "data") // size):
            yield placement.place(config, role, placement.resolve_device(config), size)
