"""What each worker asks Ray for, and what to say when the cluster does not have it."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from importlib.util import find_spec
from math import floor, gcd
from typing import Any

from ray_epd.configs.errors import DeploymentError
from ray_epd.configs.schema import ROLES, Config, Device, Role

Bundle = dict[str, float]

RESOURCE: dict[Device, str] = {"cpu": "CPU", "cuda": "GPU", "npu": "NPU"}
_GIB = 1 << 30
# What each rank reserves on a CPU. It is only a minimum, since workers there share all cores by priority.
_CPU_RANK: Bundle = {"CPU": 0.25, "memory": 2 * _GIB}
SEEING_ALL_DEVICES = {  # a `runtime_env` in which Ray hides none of the node's devices
    "env_vars": {
        "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1",
        "RAY_EXPERIMENTAL_NOSET_ASCEND_RT_VISIBLE_DEVICES": "1",
    }
}
# Ray lists a node's accelerator type as a resource. Its own `accelerator_type` option asks for this amount of it.
_ACCELERATOR_TYPE = 0.001
_DEEPEP_NODE = 8  # DeepEP takes each eight ranks in a row to be on one node, and lets them share memory
_ROUNDING = 1e-6  # the tolerance in sums of fractional resources


@dataclass(frozen=True)
class Placement:
    """The placement group of a worker or a gang, which Ray places whole or not at all.

    It has a bundle for each worker. A worker that spans nodes has one for each of its ranks, and lives in the first.
    Ray gets the bundles of `neighbours` workers as one, which they share.
    """

    bundles: tuple[Bundle, ...]
    spans_nodes: bool = False  # the one worker does
    on_one_node: bool = True
    neighbours: int = 1  # of a gang on several nodes, so many workers in a row must share a node

    @property
    def blocks(self) -> tuple[Bundle, ...]:
        """The amounts of resources that must each come from a single node."""
        size = len(self.bundles) if self.on_one_node else self.neighbours
        return tuple({name: amount * size for name, amount in first.items()} for first in self.bundles[::size])

    def actor_options(self) -> dict[str, Any]:
        """The options for a worker's actor. It takes all of its bundle, unless the worker spans nodes."""
        if self.spans_nodes:
            # vLLM starts an actor for each rank, which takes its bundle's device. Those actors inherit the devices
            # that ours sees, so Ray must hide none from ours.
            return {"num_cpus": self.bundles[0]["CPU"], "runtime_env": SEEING_ALL_DEVICES}
        rest = dict(self.bundles[0])
        named = {"num_cpus": rest.pop("CPU", 0), "num_gpus": rest.pop("GPU", 0), "memory": rest.pop("memory", None)}
        return named | {"resources": rest}


def resolve_device(config: Config) -> Device:
    """Returns the kind of device. `auto` means the one kind that the installed build of vLLM can drive."""
    return _installed_device() if config.device == "auto" else config.device


@cache
def _installed_device() -> Device:
    if find_spec("vllm_ascend"):
        return "npu"
    cuda_build = any("cpu" not in build.version for build in metadata.distributions(name="vllm"))
    return "cuda" if cuda_build and os.environ.get("VLLM_TARGET_DEVICE") != "cpu" else "cpu"


def gang_size(config: Config, role: Role, *, is_moe: bool | None) -> int:
    """How many workers step together, and so are placed together.

    Only the experts of an MoE model tie data-parallel ranks to each other, and an encoder loads none. Until vLLM has
    said whether the model has experts, it is assumed to.
    """
    return 1 if role == "encoder" or is_moe is False else config.parallel_size(role, "data")


def place(config: Config, role: Role, device: Device, workers: int = 1) -> Placement:
    """`workers` is the size of the gang."""
    ranks, settings, on_one_node = config.engine_ranks(role), config.role(role), not config.replica_spans_nodes(role)
    sharers = config.parallel_size(role, "data") if on_one_node else 1
    extra = {name: _share(amount, sharers) for name, amount in settings.resources.items()}
    if device == "cpu":
        if config.spans_nodes(role):
            raise DeploymentError(f"{role}.span_nodes: vLLM only spans nodes with GPUs or NPUs")
        bundle = {name: amount * ranks for name, amount in _CPU_RANK.items()} | extra
        return Placement((bundle,) * workers, on_one_node=on_one_node)
    if settings.accelerator_type:
        extra[f"accelerator_type:{settings.accelerator_type}"] = _ACCELERATOR_TYPE
    if config.spans_nodes(role):
        rank = {RESOURCE[device]: 1.0} | extra
        return Placement(({"CPU": 1.0} | rank, *[rank] * (ranks - 1)), spans_nodes=True, on_one_node=False)
    bundle = {"CPU": 1.0, RESOURCE[device]: ranks * settings.device_fraction} | extra
    uses_deepep = str(config.engine_of(role).get("all2all_backend")).startswith("deepep")
    neighbours = gcd(workers, max(1, _DEEPEP_NODE // ranks)) if uses_deepep and not on_one_node else 1
    return Placement((bundle,) * workers, on_one_node=on_one_node, neighbours=neighbours)


def _share(amount: float, workers: int) -> float:
    """One worker's part of its replica's `resources`. Ray takes four decimals, and only whole amounts above 1."""
    if workers == 1:
        return amount
    return amount // workers or max(floor(amount / workers * 1e4), amount > 0) / 1e4


def cpu_threads(config: Config, role: Role, cluster_cpus: float) -> int:
    """The threads for each rank on a CPU: an even share of the cluster's cores.

    An encoder gets twice that. It runs at the lowest priority, so the extra threads mostly use cores that are idle.
    """
    share = max(1, int(cluster_cpus // sum(config.role(other).replicas * config.ranks(other) for other in ROLES)))
    return 2 * share if role == "encoder" else share


def shortage(placements: Iterable[Placement], nodes: list[Mapping[str, float]]) -> str | None:
    """Says why these workers would not fit on these nodes even if the nodes were empty. None if they seem to fit."""
    bundles = [bundle for placement in placements for bundle in placement.blocks]
    needed: Counter[str] = Counter()
    for bundle in bundles:
        needed.update(bundle)
    lacking = [
        f"the workers need {_amount(name, amount)} and the cluster has {_amount(name, have)}"
        for name, amount in needed.items()
        if (have := sum(node.get(name, 0) for node in nodes)) < amount - _ROUNDING
    ]
    if lacking:
        return "; ".join(lacking)
    for bundle in bundles:
        if not any(fits(bundle, node) for node in nodes):
            return f"one replica needs {describe(bundle)} on a single node, and no node has that"
    return _unpacked(bundles, nodes)


def _unpacked(bundles: list[Bundle], nodes: list[Mapping[str, float]]) -> str | None:
    """Packs the bundles with devices onto the nodes as the fleet would, and describes the first that finds no room."""
    free = {str(number): dict(node) for number, node in enumerate(nodes)}
    for bundle in sorted(filter(devices, bundles), key=lambda bundle: packing_order(bundle, nodes)):
        if (chosen := fullest_node(bundle, free)) is None:
            return f"one replica needs {describe(bundle)} on a single node, and the others leave no node with that"
        for name, amount in bundle.items():
            free[chosen][name] -= amount - _ROUNDING
    return None


def packing_order(bundle: Bundle, nodes: Iterable[Mapping[str, float]]) -> tuple[int, float]:
    """Returns the sort key for placing workers.

    Workers that few nodes can take go first, and then the largest, since smaller ones fit into what they leave.
    """
    return (sum(fits(bundle, node) for node in nodes), -devices(bundle)) if devices(bundle) else (0, 0)


def fullest_node(bundle: Bundle, free: Mapping[str, Mapping[str, float]]) -> str | None:
    """Of the nodes that have room for the bundle, returns the one with the fewest free devices.

    Ray by itself would spread the workers, and leave no node entirely free.
    """
    roomy = (node for node, has in free.items() if fits(bundle, has))
    return min(roomy, key=lambda node: devices(free[node]), default=None)


def devices(resources: Mapping[str, float]) -> float:
    """The GPUs and NPUs among these resources."""
    return resources.get(RESOURCE["cuda"], 0) + resources.get(RESOURCE["npu"], 0)


def fits(bundle: Bundle, node: Mapping[str, float]) -> bool:
    """Whether a node with these resources could hold the bundle, if it ran nothing else."""
    return all(node.get(name, 0) >= amount for name, amount in bundle.items())


def describe(bundle: Mapping[str, float]) -> str:
    return ", ".join(_amount(name, amount) for name, amount in bundle.items())


def _amount(name: str, amount: float) -> str:
    if name.startswith("accelerator_type:"):
        return f"{'devices' if amount else 'no device'} of type {name.partition(':')[2]}"
    return f"{amount / _GIB:.1f} GiB of memory" if name == "memory" else f"{amount:g} {name}"
