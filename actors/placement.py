"""What each worker asks Ray for, and what to say when the cluster does not have it."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from importlib import metadata
from importlib.util import find_spec
from math import prod
from typing import Any

from ray_epd.configs.errors import DeploymentError
from ray_epd.configs.schema import ROLES, Config, Device, Role

Bundle = dict[str, float]

RESOURCE: dict[Device, str] = {"cpu": "CPU", "cuda": "GPU", "npu": "NPU"}
_GIB = 1 << 30
# On a CPU, workers share cores by priority, so what they reserve is a floor and not a share.
_CPU_RANK: Bundle = {"CPU": 0.25, "memory": 2 * _GIB}
_PARALLELISM = ("tensor_parallel_size", "pipeline_parallel_size", "prefill_context_parallel_size", "data_parallel_size")


@dataclass(frozen=True)
class Placement:
    bundles: tuple[Bundle, ...]  # the actor lives in the first

    def actor_options(self) -> dict[str, Any]:
        rest = dict(self.bundles[0])
        named = {"num_cpus": rest.pop("CPU", 0), "num_gpus": rest.pop("GPU", 0), "memory": rest.pop("memory", None)}
        return named | {"resources": rest}


def resolve_device(config: Config) -> Device:
    """`auto` follows the installed build of vLLM, which can only drive one kind of device."""
    if config.device != "auto":
        return config.device
    if find_spec("vllm_ascend"):
        return "npu"
    cuda_build = any("cpu" not in build.version for build in metadata.distributions(name="vllm"))
    return "cuda" if cuda_build and os.environ.get("VLLM_TARGET_DEVICE") != "cpu" else "cpu"


def ranks(config: Config, role: Role) -> int:
    try:
        return prod(int(config.engine_of(role).get(key, 1)) for key in _PARALLELISM)
    except (TypeError, ValueError):
        raise DeploymentError(f"{role}: {', '.join(_PARALLELISM)} must be whole numbers") from None


def place(config: Config, role: Role, device: Device) -> Placement:
    count = ranks(config, role)
    if device == "cpu":
        return Placement(({name: amount * count for name, amount in _CPU_RANK.items()},))
    return Placement(({"CPU": 1, RESOURCE[device]: count},))


def cpu_threads(config: Config, cluster_cpus: float) -> int:
    """Each rank's even share of the cores."""
    return max(1, int(cluster_cpus // sum(config.role(role).replicas * ranks(config, role) for role in ROLES)))


def shortage(placements: Iterable[Placement], nodes: list[Mapping[str, float]]) -> str | None:
    """What a cluster with these nodes lacks, even when it runs nothing else."""
    bundles = [bundle for placement in placements for bundle in placement.bundles]
    needed: Counter[str] = Counter()
    for bundle in bundles:
        needed.update(bundle)
    lacking = [
        f"the workers need {_amount(name, amount)} and the cluster has {_amount(name, have)}"
        for name, amount in needed.items()
        if (have := sum(node.get(name, 0) for node in nodes)) < amount - 1e-6
    ]
    if lacking:
        return "; ".join(lacking)
    for bundle in bundles:
        if not any(all(node.get(name, 0) >= amount for name, amount in bundle.items()) for node in nodes):
            return f"one worker needs {describe(bundle)} on a single node, and no node has that"
    return None


def describe(bundle: Mapping[str, float]) -> str:
    return ", ".join(_amount(name, amount) for name, amount in bundle.items())


def _amount(name: str, amount: float) -> str:
    return f"{amount / _GIB:.1f} GiB of memory" if name == "memory" else f"{amount:g} {name}"
