"""What routing knows of the fleet at one moment. `load.py` keeps it current, and `policy.py` decides from it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from ray_epd.app.proxy.routing.cache_index import CacheIndex
from ray_epd.configs.schema import Role
from ray_epd.connectors.layout.prefix_keys import embedding_key
from ray_epd.connectors.messages import Address, Burden, DiskSpeed, Member, Report, Speeds
from ray_epd.connectors.messages.engine_limits import EngineLimits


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
    cache_used: float = 0.0  # the share of its KV cache in use, at its last report
    recent: float = 0.0  # seconds of prompts that this proxy has given it lately, finished or not

    def add(self, burden: Burden, sign: int = 1) -> None:
        self.tokens += sign * burden.tokens
        self.embeddings += sign * burden.embeddings
        self.jobs += sign * burden.jobs
        self.context += sign * burden.context
        self.reserved += sign * burden.reserved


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

    def embedding_holders(self, item: str) -> int:
        """The bits of the pools and disks that have this media item's embedding."""
        return self.index.holders(embedding_key(item, self.weights))
