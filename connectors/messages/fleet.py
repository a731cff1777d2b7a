"""Who is serving, and what proxies report to the fleet. Each proxy dials the fleet, which calls back over that link.

During an upgrade, a fleet talks to proxies of the release before. So add a field only at the end, with a default.
"""

from typing import Any, Literal, NamedTuple

from msgspec.structs import astuple

from ray_epd.configs.schema import Role, Split
from ray_epd.connectors.layout.prefix_keys import CacheSpec
from ray_epd.connectors.messages.engine_limits import EngineLimits
from ray_epd.connectors.messages.traffic import HistoryPoint
from ray_epd.connectors.records import Address, Message, Record


class ProxyFiles(NamedTuple):
    """Digests of a model's folder, by which a proxy tells whether its own files fit the workers' weights."""

    tokenizer: str = ""
    api_settings: str = ""  # the chat template and the like
    weights: str = ""
    written: str = ""  # a digest of the files' sizes and modification times


Sharing = Literal["mps", "turns"]  # how a worker with a `device_fraction` runs beside the others on its GPU or NPU


class Member(Record, frozen=True, kw_only=True):
    """A worker, as the fleet lists it. The optional fields are filled in as it starts."""

    id: str
    role: Role
    state: Literal["placing", "configuring", "loading", "probing", "ready", "draining", "failed"]
    node: str | None = None
    pid: int | None = None
    devices: tuple[str, ...] = ()
    address: Address | None = None
    kv_tokens: int = 0  # the size of its cache
    cache: CacheSpec | None = None  # None if it shares no prefixes
    error: str | None = None
    takes_media: bool = False
    limits: EngineLimits = EngineLimits()
    tasks: tuple[str, ...] = ()  # the tasks that vLLM supports with its model
    sharing: Sharing | None = None
    # Digests of its config and weights; see `configs/digests.py`.
    settings: str = ""
    model: str = ""
    handoff: str = ""
    embeddings: str = ""  # only an encoder has it
    weights: str = ""  # names the content of the model's folder, once the worker has read it
    files: ProxyFiles = ProxyFiles()  # digests of that folder
    unfit: tuple[str, ...] = ()  # the `settings` digests of the peers with which a test hand-off has failed
    step: str | None = None  # what it is doing, until it is ready
    since: float = 0.0  # when that step began, by the wall clock
    rank: int = 0  # its data-parallel rank
    gang: str = ""  # the id of its gang's rank 0; empty for a worker that steps by itself

    def shares_kv_with(self, other: "Member") -> bool:
        """Whether the two compute the same KV, and move it in the same way."""
        return self.handoff == other.handoff and self.weights == other.weights

    def fits(self, other: "Member") -> bool:
        """Whether KV may move between the two."""
        return self.shares_kv_with(other) and other.settings not in self.unfit and self.settings not in other.unfit


class ConnectorInfo(Record, frozen=True):
    """A connector, as the fleet lists it. Its address is that of its node's pool."""

    id: str
    node: str
    pid: int
    address: Address
    pool_bytes: int = 0
    disk_bytes: int = 0  # 0 without a disk cache


FleetState = Literal["starting", "ready", "updating", "degraded", "failed"]
EventKind = Literal["start", "death", "update", "resize", "drain", "adapter", "autoscale"]
RolloutPhase = Literal["checking", "replacing", "canary", "switching", "undoing"]


class FleetEvent(Record, frozen=True, kw_only=True):
    """Something that an operator would want to know has happened."""

    id: int  # counts up for as long as the application lives
    time: float  # by the wall clock
    kind: EventKind
    message: str
    worker: str | None = None
    failure: bool = False


class UpdateStatus(Record, frozen=True, kw_only=True):
    id: int
    state: Literal["running", "done", "failed"]
    step: str | None = None
    error: str | None = None
    phase: RolloutPhase | None = None  # while it runs


class Difference(Record, frozen=True):
    key: str
    old: str
    new: str


class ServedVersion(Record, frozen=True, kw_only=True):
    """A config that serves or has served, with its secrets hidden."""

    update: int  # the id of the update that brought it
    since: float  # when that ended, by the wall clock
    cause: str
    config: dict[str, Any]
    changes: tuple[Difference, ...]  # from the version before


class Live(Record, frozen=True):
    """The parts of the config that a running proxy takes from the fleet."""

    limits: str  # JSON
    split: Split
    targets: str  # JSON
    config: str = ""  # all of it as JSON, for the report of `epd verify`
    tenants: str = "{}"  # JSON


class Adapter(Record, frozen=True, kw_only=True):
    """A LoRA."""

    name: str
    path: str  # empty if it has been unloaded
    base: str  # `digests.base` of the config that it was loaded for
    id: int = 0  # a hash of its name and files, by which engines and caches know it; 0 until they are read
    base_model_name: str | None = None
    is_3d: bool = False
    is_configured: bool = False  # it comes from the config, and not from a load at run time


class Watch(Message, frozen=True):
    """Makes a proxy known to the fleet for as long as the call is open.

    Replies: Members at once, and again after each change.
    """


class Members(Message, frozen=True, kw_only=True):
    workers: tuple[Member, ...] = ()
    connectors: tuple[ConnectorInfo, ...] = ()
    started: bool = False  # every configured worker has been ready
    wanted: dict[Role, int] = {}  # replicas
    relabels: bool = False  # a worker can change between the prefill and decode roles without a restart
    guarded: bool = False  # the fleet has an API key
    state: FleetState = "starting"
    error: str | None = None
    events: tuple[FleetEvent, ...] = ()  # the latest, oldest first
    departed: tuple[Member, ...] = ()  # the workers that left last, so that their logs can be found
    event_counts: tuple[tuple[EventKind, bool, int], ...] = ()  # by kind and `failure`, since the start
    update: UpdateStatus | None = None  # the latest
    outdated: tuple[str, ...] = ()  # the workers that will be replaced
    models: tuple[str, ...] = ()  # digests of the models that are served, or about to be
    weights: str = ""  # the name of the weights that new workers load
    apis: dict[str, tuple[str, ...]] = {}  # the `settings` digests of the workers that go with each `api` digest
    live: Live | None = None
    adapters: tuple[Adapter, ...] = ()  # the loaded LoRAs, and any LoRAs of the config that have been unloaded
    history: tuple[HistoryPoint, ...] = ()  # the last hour, oldest first
    start_seconds: float = 0.0  # how long the slowest role's last worker took to start
    # The ready workers of a version that is being rolled out, or whose update has failed.
    unproven: tuple[str, ...] = ()
    canary_roles: tuple[Role, ...] = ()  # the roles whose unproven workers must get their share of the requests
    versions: tuple[ServedVersion, ...] = ()  # the latest, oldest first
    leaving_weights: tuple[str, ...] = ()  # like `weights`, for those of `models` that are on their way out
    workers_per_replica: dict[Role, int] = {}  # each role's `data_parallel_size`

    def wanted_workers(self, role: Role) -> int:
        return self.wanted.get(role, 0) * self.workers_per_replica.get(role, 1)


class Sync(Message, frozen=True):
    """From the fleet to a proxy, so that an operator's call returns only when every proxy knows of the change.

    Replies: nothing. The call ends when the proxy has received a Members that includes this event.
    """

    event: int


class ProxyReport(Message, frozen=True, kw_only=True):
    """A proxy's heartbeat to the fleet, sent every second.

    Its phase is `built` once its API layer could serve, and `leaving` once it has finished its last request.

    Replies: Admitted if a new proxy may take traffic, Refused if it never will, or nothing if it must wait.
    """

    id: str
    version: str  # this and the next two are digests of the config; see `configs/digests.py`
    api: str
    model: str
    phase: Literal["starting", "built", "serving", "leaving", "failed"] = "starting"
    error: str | None = None


class Admitted(Message, frozen=True):
    pass


class GetFrontEnd(Message, frozen=True):
    """Asks for vLLM's resolved config, from which a proxy with this `api` digest builds its API layer.

    Replies: a Blob, or nothing if the fleet has none.
    """

    api: str


class Tally(Record, frozen=True, array_like=True):
    """How many requests a worker has had, and how many of them went wrong."""

    requests: int = 0
    errors: int = 0  # the worker answered with an error
    recomputes: int = 0  # KV or an embedding was lost on the request's route
    crashes: int = 0  # the fleet counts these itself

    def plus(self, other: "Tally") -> "Tally":
        return Tally(*map(sum, zip(astuple(self), astuple(other), strict=True)))


class Tallies(Message, frozen=True):
    """The attempts that have ended on each worker since a proxy's last such message. Sent each second with traffic.

    A worker that only has running requests is listed with zeros.

    Replies: nothing.
    """

    by_worker: dict[str, Tally]
