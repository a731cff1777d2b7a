"""Everything that one of our processes says to another. Each group lists calls first, then their replies.

May import from connectors: layout, records.
"""

from typing import Any, Literal

from ray_epd.configs.schema import Role
from ray_epd.connectors.layout.layout import Layout, Tables
from ray_epd.connectors.layout.prefix_keys import CacheSpec, Page
from ray_epd.connectors.messages.engine_limits import EngineLimits
from ray_epd.connectors.records import Address as Address
from ray_epd.connectors.records import EngineFacts, Family, Record, Usage
from ray_epd.connectors.records import Message as Message
from ray_epd.connectors.records import Shape as Shape
from ray_epd.connectors.records import Speeds as Speeds

Frames = list[bytearray]  # a request or an output, in vLLM's own encoding
POOL = "pool"  # the transport of a cached prefix


class GetStatus(Message, frozen=True):
    pass


class GetMetrics(Message, frozen=True):
    """To a worker or a proxy, or to the fleet for those of all proxies."""


class Drain(Message, frozen=True):
    """To a proxy, or to the worker itself. Returns when it has no more work for that worker."""

    worker: str


class Follow(Message, frozen=True):
    """To a worker or a connector actor. Answered with a Report now and after each change."""


class Metrics(Message, frozen=True):
    families: list[Family]


class Report(Message, frozen=True):
    held: list[str]  # brief keys: at first all that the cache has, then those that came
    gone: list[str]
    speeds: Speeds = Speeds()
    tokens: int = 0  # of prompts that other proxies have sent and that are still to be computed
    jobs: int = 0  # of other proxies


# To a connector actor


class Lease(Message, frozen=True):
    """Holds entries in this pool while the call is open, first fetching from `source` those that it lacks."""

    keys: tuple[str, ...]
    user: str
    source: Address | None = None


class Reserve(Message, frozen=True):
    """Holds room for entries while the call is open. Others see them once the ticket is committed."""

    ticket: str
    shapes: dict[str, Shape]
    user: str
    optional: bool = False  # nobody waits for them, so they displace only what is worth less


class Commit(Message, frozen=True):
    ticket: str
    supersedes: tuple[str, ...] = ()  # entries that are not worth keeping any more


class Credit(Message, frozen=True):
    """Room for KV while the call is open. Answered with itself if the rank's buffer has it, else with an Extent."""

    buffer: str
    capacity: int
    nbytes: int


class Read(Message, frozen=True):
    key: str


class Claim(Message, frozen=True):
    """Waits until nobody else has claimed the key, and keeps others waiting while the call is open."""

    key: str


class Announce(Message, frozen=True):
    key: str
    pool: Address


class Extent(Message, frozen=True):
    path: str  # opens the pool's memory on its own node
    offset: int
    shape: Shape
    endpoint: str | None = None  # with `address`, reads it from another node through Mooncake
    address: int = 0


class Extents(Message, frozen=True):
    found: dict[str, Extent]
    fetched: int = 0  # bytes that came from another node


class Claimed(Message, frozen=True):
    pool: Address | None  # where the key was last announced


class Blob(Message, frozen=True):
    data: bytes


class PoolStatus(Message, frozen=True):
    bytes_used: int
    bytes_total: int
    leases: int
    kv_bytes_spilled: int = 0


# To a worker


class HeldKV(Message, frozen=True):
    """A prompt's KV pages, which the worker keeps while its prefill job is open."""

    worker: Address
    job: str
    engine: int  # which engine of a data-parallel group
    tokens: int
    cached_tokens: int
    cacheable_tokens: int
    tables: Tables = ()  # none while prefill still runs; see AwaitKV
    preemptions: int = 0
    stock: dict[str, Any] = {}  # in place of the tables, for a stock connector


class Computed(Message, frozen=True):
    """The start of a prompt whose prefill still runs. What is read of it counts only if it is not preempted again."""

    job: str
    engine: int
    tokens: int
    total: int
    tables: Tables  # empty for the groups whose pages may still change
    preemptions: int


class AwaitKV(Message, frozen=True):
    """Answered with Computed as a prefill job goes on, and at last with its HeldKV."""

    job: str


class Job(Message, frozen=True):
    """One stage of one attempt at a request. Closing the call stops the work and frees all that it holds."""

    id: str
    stage: Role
    request: Frames
    pool: Address | None = None  # the pool on the worker's node
    borrow: dict[str, Address] = {}  # embeddings to use: key, and the pool that has it
    publish: dict[str, str] = {}  # embeddings to compute and store: the engine's name for the item, and its key
    kv: HeldKV | None = None
    engine: int | None = None  # the data-parallel rank that the client asked for
    attempt: str = ""  # the same in all stages
    tokens: int = 0  # how much of the prompt it is expected to compute
    token_seconds: float = 0.0  # the speed of the worker that computes the prompt
    pages: tuple[str, ...] = ()  # a cached prefix to load
    pages_at: Address | None = None  # the pool that has it
    boundary: int = 0  # where other prompts part from this one, so that a hybrid model must keep its state there
    fingerprint: str = ""  # of what it brings to the engine
    trial: int = 0  # if it is suspected of crashing engines, how many outputs prove that it does not
    replayed: int = 0  # tokens that the client already has, and that it generates again


class Confirm(Message, frozen=True):
    """Answered with itself only if the job's KV is still held."""

    job: str


class GetRanks(Message, frozen=True):
    engine: int


class Describe(Message, frozen=True):
    """Answered with a Description."""


class Description(Message, frozen=True):
    """What a worker runs on, for `epd verify`. Its environment may hold secrets."""

    engine: EngineFacts
    versions: dict[str, str]
    environment: dict[str, str]
    layouts: list[dict[str, Any]]  # without addresses


class Published(Message, frozen=True):
    sizes: dict[str, int]


class Missing(Message, frozen=True):
    """The job did not start, because these embeddings could not be had."""

    keys: tuple[str, ...]


class Crashed(Message, frozen=True):
    """The engine has failed by itself, and the worker is about to exit. One that is killed says nothing."""

    cause: str
    running: bool = False  # the engine had this job
    suspect: str | None = None  # the job's fingerprint, if it may be to blame
    alone: bool = False  # no job with another fingerprint may be
    outputs: int = 0  # that the job had given


class Loaded(Message, frozen=True):
    """How a KV transfer, or a copy from or to the pool, ended: from each rank, and summed from the worker."""

    job: str
    transport: str
    tokens: int
    nbytes: int
    seconds: float
    error: str | None = None
    unsettled: bool = False  # a failed copy may still write to the pages
    waited: float = 0.0  # those of the seconds that were spent waiting for prefill


class Output(Message, frozen=True):
    frames: Frames
    timestamp: float
    finished: bool
    weight_version: str | None = None


class WorkerStatus(Message, frozen=True):
    running: int
    waiting: int
    kv_blocks_held: int
    kv_blocks_total: int = 0
    usage: Usage = Usage()


# Between a worker and the ranks of its engine


class Rank(Message, frozen=True):
    engine: int
    layout: Layout
    endpoint: str


class RankList(Message, frozen=True):
    ranks: tuple[Rank, ...]


class Prefetch(Message, frozen=True):
    """Has a decode rank fetch KV before it has pages for it, and keep it while the call is open."""

    job: str
    kv: HeldKV
    pool: Address


class Settle(Message, frozen=True):
    """Returns when no failed copy can write any more."""


class AwaitJobs(Message, frozen=True):
    """Returns when these jobs have ended."""

    jobs: tuple[str, ...]


class CacheShape(Message, frozen=True):
    """From an engine's scheduler."""

    spec: CacheSpec


class CacheChanged(Message, frozen=True):
    added: list[str]
    removed: list[str]


class JoinPrefixRanks(Message, frozen=True):
    """A rank that copies pages to and from the pool. Answered with Ranks once all of its engine have called."""

    rank: Rank
    ranks: int


class Save(Message, frozen=True):
    """From a scheduler, which answers Confirm for the id only if the blocks were not given to anybody else."""

    id: str
    engine: int
    attempt: str
    pages: list[Page]
    supersedes: list[str]


class WritePages(Message, frozen=True):
    """Ends a rank's part in a save. Answered with Loaded."""

    id: str
    path: str
    offsets: list[int | None]


class Exporter(Message, frozen=True):
    """Sent by the rank that hands out the embeddings of its engine."""


class Importer(Message, frozen=True):
    """Sent by each rank that feeds embeddings to its model."""

    engine: int
    machine: str  # if the worker's is the same, the rank can open the pool


class FetchEmbeddings(Message, frozen=True):
    """From a scheduler. Answered with itself once every rank has them at hand."""

    id: str
    job: str
    names: tuple[str, ...]


class Import(Message, frozen=True):
    """Has a rank read embeddings, and keep them at most while the call is open. Answered with Imported."""

    id: str
    job: str
    extents: dict[str, Extent]
    opens_pool: bool  # if not, it asks its worker with ReadEmbedding


class Imported(Message, frozen=True):
    pass


class ReadEmbedding(Message, frozen=True):
    """Answered with a Blob."""

    job: str
    name: str
    start: int
    nbytes: int


class Inspect(Message, frozen=True):
    """Answered with the embedding's Shape, once the device has computed it."""

    name: str


class Export(Message, frozen=True):
    name: str
    to: Extent


class Forget(Message, frozen=True):
    names: tuple[str, ...]


# Between two ranks, for the p2p transport


class Pair(Message, frozen=True):
    """Keeps a channel while the call is open. Answered with Meet, and with itself once the channel is up."""

    name: str


class Send(Message, frozen=True):
    pair: str
    addresses: bytes
    sizes: bytes


class Meet(Message, frozen=True):
    port: int


# To the fleet


class Member(Record, frozen=True):
    id: str
    role: Role
    state: Literal["placing", "configuring", "loading", "probing", "ready", "draining", "failed"]
    actor: str
    node: str | None = None
    pid: int | None = None
    devices: tuple[str, ...] = ()
    address: Address | None = None
    kv_tokens: int = 0  # the size of its cache
    cache: CacheSpec | None = None  # unless it shares no prefixes
    error: str | None = None
    takes_media: bool = False
    limits: EngineLimits = EngineLimits()  # known once it has loaded


class ConnectorInfo(Record, frozen=True):
    id: str
    node: str
    pid: int
    address: Address


class Charge(Record, frozen=True):
    """A content was a suspect when this worker's engine crashed."""

    worker: str
    at: float  # by the wall clock
    cause: str
    alone: bool
    sent: int  # tokens that the client had by then
    outputs: int  # that the job had given


class Charged(Message, frozen=True):
    """Adds to the charges against each fingerprint. No charges at all are an acquittal."""

    charges: dict[str, tuple[Charge, ...]]


class FollowCharges(Message, frozen=True):
    """Answered with Charged: all of them now, and then each change."""


class Try(Message, frozen=True):
    """Answered when no other copy of this content is on trial, and keeps the others waiting while the call is open."""

    fingerprint: str


class Watch(Message, frozen=True):
    """Answered with the members now and after each change."""


class ProxyStarted(Message, frozen=True):
    error: str | None


class PutTraces(Message, frozen=True):
    traces: dict[str, bytes]


class GetTrace(Message, frozen=True):
    ids: tuple[str, ...]  # any of these


class GetRecent(Message, frozen=True):
    """Answered with the latest traces: of one proxy, or by the fleet, of all."""


class Scale(Message, frozen=True):
    """Answered with the numbers that are wanted from now on, or with Refused."""

    replicas: dict[Role, int]


class FindMedia(Message, frozen=True):
    """To a proxy, or to the fleet, which asks them all. Answered with MediaAt if one has that processed item."""

    name: bytes  # vLLM's hash of it


class ReadMedia(Message, frozen=True):
    """To the proxy that MediaAt names. Answered with a Blob."""

    name: bytes


class MediaAt(Message, frozen=True):
    proxy: Address


class Recent(Message, frozen=True):
    traces: list[bytes]


class Refused(Message, frozen=True):
    reason: str


class Members(Message, frozen=True):
    workers: tuple[Member, ...] = ()
    connectors: tuple[ConnectorInfo, ...] = ()
    started: bool = False  # every configured worker has been ready
    wanted: dict[Role, int] = {}
    relabels: bool = False  # a worker can move between prefill and decode as it is
    guarded: bool = False  # the fleet has an API key


ALL: tuple[Any, ...] = tuple(Message.__subclasses__())
