"""The fleet that is to be simulated."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from ray_epd.actors.autoscale.capacity import FleetCapacity, RoleCapacity
from ray_epd.app.planner.simulator.workload import Arrival
from ray_epd.app.proxy.routing import targets
from ray_epd.app.proxy.routing.route import Targets
from ray_epd.configs.schema import ROLES, Role, Split, TargetsConfig
from ray_epd.connectors.messages import Speeds
from ray_epd.connectors.step_time import MOST_PREPROCESSORS, Work, preprocessors_for


@dataclass(frozen=True)
class Launches:
    """The host's time to launch a step's kernels, in seconds. It is a lower bound on the step's time."""

    graph_tokens: int = 0  # the most tokens in a step that is launched as one CUDA graph
    graph: float = 0.0
    eager: float = 0.0  # for a larger step, which runs in eager mode
    tower: float = 0.0  # for the vision encoder, on one batch of images

    def seconds(self, work: Work) -> float:
        tokens = work.streams + work.tokens
        language = self.eager if tokens > self.graph_tokens else self.graph if tokens else 0.0
        return language + (self.tower if work.embeddings else 0.0)


@dataclass(frozen=True)
class Workers:
    """The workers of one role, which are all alike."""

    count: int  # of replicas
    speeds: Speeds  # with nothing else running on its device or cores
    kv_tokens: int = 1 << 20
    batch_tokens: int = 8192  # vLLM's `max_num_batched_tokens`
    streams: int = 1024  # vLLM's `max_num_seqs`
    devices: float = 1  # per replica; a value below 1 means that the worker shares a device with others
    longest: int = 1 << 30  # vLLM's `max_model_len`
    launches: Launches = Launches()  # zero for measured speeds, which already include launch times
    per_replica: int = 1  # vLLM's `data_parallel_size`
    cuts_prompts: bool = True  # vLLM's `enable_chunked_prefill`
    is_gang: bool = False  # a replica's workers step together; `speeds` then hold if all have the same work
    shared_token: float = 0.0  # the part of `speeds.token` that a gang's ranks share, whichever of them has the prompt

    @property
    def sequence(self) -> int:
        """The most tokens of one prompt with its answer."""
        return min(self.kv_tokens, self.longest)


@dataclass(frozen=True)
class Proxies:
    """The API layer, ours or a plain server's. Its costs are in seconds of one core."""

    request: float = 0.0
    image: float = 0.0
    token: float = 0.0  # per output token
    replicas: int = 1  # each routes by its own view of the fleet
    cores: int = 1  # of each replica
    text_token: float = 0.0  # per prompt token, to tokenize and hash it
    image_token: float = 0.0  # per image token, to decode, resize and hash the pixels
    # If set, the workers preprocess images, at their `Speeds.preprocess`. An image token then costs a proxy only this.
    file_token: float | None = None

    def preparing(self, arrival: Arrival) -> float:
        images = self.image * len(arrival.images) + self.image_token * sum(arrival.images)
        return self.request + images + self.text_token * arrival.text


@dataclass(frozen=True)
class Machine:
    """The cores that all engines and proxies share, as on a machine with no accelerator."""

    cores: int
    speedup: float = 1.0  # how much faster prompts and images are on all cores than on one
    stream_speedup: float = 1.0  # the same for the rest of a step, which is more memory-bound


@dataclass(frozen=True)
class Disk:
    """Each node's disk cache. The default speeds are those of one NVMe SSD on PCIe 4."""

    size: int
    read_bytes_per_s: float = 6e9

    @property
    def write_bytes_per_s(self) -> float:
        return self.read_bytes_per_s / 2


@dataclass(frozen=True)
class Elasticity:
    """The `autoscale` settings. With them, each role's `count` is only its initial number of workers."""

    max_devices: int
    bounds: Mapping[Role, tuple[int, int]]  # the fewest and the most workers
    start_s: float = 120.0
    relabels: bool = True  # whether a worker can switch between prefill and decode without a restart


@dataclass(frozen=True)
class SimulationConfig:
    roles: Mapping[Role, Workers]
    targets: TargetsConfig
    # `plain` is not ray-epd: the decode workers are vLLM servers behind a cache-aware router.
    split: Split | Literal["plain"] = "auto"
    token_bytes: int = 1 << 16  # bytes of KV per token
    embedding_bytes: int = 1 << 13
    devices_per_node: int = 8
    pool_bytes: int = 2 << 30
    disk: Disk | None = None
    offload_bytes: int = 0  # for `plain`: each replica's cache in host memory, as vLLM's `kv_offloading_size`
    share_prefixes: bool = True
    call_s: float = 0.0  # the one-way latency of a job to its engine, and of a stage's result back to the proxy
    proxies: Proxies = Proxies()
    machine: Machine | None = None  # None if the workers have accelerators
    elasticity: Elasticity | None = None
    has_mps: bool = False  # workers that share a device run side by side, and not in turns

    def __post_init__(self) -> None:
        if not self.count("decode"):
            raise ValueError("a fleet needs at least one decode worker")
        if self.split == "plain" and (self.count("encoder") or self.count("prefill") or self.elasticity):
            raise ValueError("plain replicas have no roles and do not scale; list them all as decode workers")

    @property
    def sends_files(self) -> bool:
        return self.split != "plain" and self.proxies.file_token is not None

    @cached_property
    def api_layer(self) -> Proxies:
        """The costs that fall on a proxy, or on a plain replica's API server."""
        return replace(self.proxies, image_token=self.proxies.file_token or 0.0) if self.sends_files else self.proxies

    @property
    def preprocessors(self) -> int:
        """Of each worker."""
        return preprocessors_for(self.machine.cores) if self.machine else MOST_PREPROCESSORS

    def count(self, role: Role) -> int:
        return self.roles[role].count if role in self.roles else 0

    def kind(self, role: Role) -> Workers:
        """Returns a role's workers, or decode's if the role is not listed."""
        return self.roles.get(role, self.roles["decode"])

    def targets_of(self, arrival: Arrival) -> Targets:
        """Returns a request's TTFT and ITL targets. Unset ones are derived from the speeds, as in a proxy."""
        return targets.of_sizes(arrival.prompt, sum(arrival.images), self.targets, self._speeds_in_use)

    @property
    def kv_tokens(self) -> int:
        """The capacity of the smaller of the prefill and decode KV caches."""
        return min(self.kind("prefill").kv_tokens, self.kind("decode").kv_tokens)

    @cached_property
    def gap(self) -> float:
        return self.targets_of(Arrival(0, 0, 0)).token_gap

    @cached_property
    def supply(self) -> FleetCapacity:
        """The fleet as the autoscaler sees it."""
        bounds = self.elasticity.bounds if self.elasticity else {}
        kinds = {
            role: RoleCapacity(kind.speeds, kind.devices, kind.kv_tokens, kind.streams, *bounds.get(role, ())).times(
                kind.per_replica
            )
            for role, kind in zip(ROLES, map(self.kind, ROLES), strict=True)
        }
        return FleetCapacity(kinds, "never" if self.split == "plain" else self.split, self.gap)

    @cached_property
    def _speeds_in_use(self) -> dict[Role, Speeds]:
        return {role: self.roles[role if self.count(role) else "decode"].speeds for role in ROLES}
