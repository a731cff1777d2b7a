"""What routing knows of the fleet at one moment. `load.py` keeps it current, and `policy.py` decides from it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from math import inf

from ray_epd.app.proxy.routing.cache_index import CacheIndex
from ray_epd.configs.schema import Role
from ray_epd.connectors.layout.prefix_keys import CacheSpec, embedding_key
from ray_epd.connectors.messages import Address, Burden, DiskSpeed, Member, Report, Speeds
from ray_epd.connectors.messages.engine_limits import EngineLimits

MAX_CACHE_SHARE = 0.95  # how far routing fills a KV cache; the rest is for running streams to grow into


@dataclass(slots=True, eq=False)
class Gang:
    """Workers that step together, so that each step takes what the busiest of them takes."""

    ranks: list["WorkerState"] = field(default_factory=list)
    jobs: int = 0  # this and the next are the sums over its ranks
    context: int = 0


@dataclass(slots=True)
class WorkerState:
    """What one proxy knows about a worker. The load fields, as in `Burden`, include other proxies' requests."""

    member: Member
    holder: int = 0  # its bit in the cache index
    speeds: Speeds = field(default_factory=Speeds)
    tokens: int = 0
    embeddings: int = 0
    jobs: int = 0
    context: int = 0
    reserved: int = 0
    pairs: int = 0
    late_ms: int = 0
    cache_used: float = 0.0  # the share of its KV cache in use, at its last report
    recent: float = 0.0  # seconds of prompts that this proxy has given it lately, finished or not
    gang: Gang | None = field(default=None, repr=False)

    @property
    def streams_beside(self) -> int:
        """How many streams wait for each of its steps."""
        return self.gang.jobs if self.gang else self.jobs

    def has_room_for(self, tokens: int) -> bool:
        """Whether a prompt fits into what is free of its KV cache. An idle worker takes any."""
        return self.excess_tokens(tokens) <= 0 or not (self.cache_used or self.reserved)

    def excess_tokens(self, tokens: int) -> float:
        """How many tokens would have to leave its KV cache for a prompt to fit."""
        free_share, capacity = MAX_CACHE_SHARE - self.cache_used, self.member.kv_tokens
        return self.reserved + tokens - free_share * capacity if capacity else -free_share

    def add(self, burden: Burden, sign: int = 1) -> None:
        self.tokens += sign * burden.tokens
        self.embeddings += sign * burden.embeddings
        self.jobs += sign * burden.jobs
        self.context += sign * burden.context
        self.reserved += sign * burden.reserved
        self.pairs += sign * burden.pairs
        self.late_ms += sign * burden.late_ms
        if self.gang:
            self.gang.jobs += sign * burden.jobs
            self.gang.context += sign * burden.context


@dataclass(slots=True)
class DiskState:
    holder: int  # the bit in the cache index for all that the disk or the pool above it has
    speed: DiskSpeed = field(default_factory=DiskSpeed)

    def take(self, report: Report) -> None:
        self.speed = report.disk


@dataclass(frozen=True)
class PoolState:
    holder: int  # its bit in the cache index
    address: Address
    disk: DiskState | None = None
    capacity_bytes: int = 0  # of the pool, or of its disk

    @property
    def holders(self) -> int:
        return self.holder | (self.disk.holder if self.disk else 0)


@dataclass(frozen=True)
class Snapshot:
    """The fleet as routing sees it. It refers to live state without copying, so use it before the next `await`."""

    workers: Mapping[Role, Sequence[WorkerState]]  # ready to serve; ties go to the earlier one
    pools: Mapping[str | None, PoolState]  # by node
    index: CacheIndex
    # The different limits among each role's workers, including those that are not in `workers` for the moment.
    limits: Mapping[Role, Collection[EngineLimits]] = field(default_factory=dict)
    mixed: bool = False  # the workers differ by more than their roles, as during a rollout
    weights: str = ""  # the weights whose embeddings are looked up; during a rollout, estimates may be off

    @property
    def generators(self) -> list[WorkerState]:
        return [*self.workers["decode"], *self.workers["prefill"]]

    @property
    def cache_spec(self) -> CacheSpec | None:
        """That of any one worker that generates. They differ only during a rollout."""
        return next((worker.member.cache for worker in self.generators), None)

    @property
    def cache_tokens(self) -> float:
        """About how many tokens the fleet can keep. The pools have what the devices have, so the two do not add up."""
        spec = self.cache_spec
        pooled = sum(pool.capacity_bytes for pool in self.pools.values())
        in_pools = pooled / max(1.0, spec.token_bytes) if spec and spec.pooled else 0.0
        return max(in_pools, sum(worker.member.kv_tokens or inf for worker in self.generators))

    def embedding_holders(self, item: str) -> int:
        """The bits of the pools and disks that have this media item's embedding."""
        return self.index.holders(embedding_key(item, self.weights))
