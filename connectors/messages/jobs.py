"""Calls from a proxy to a worker. `actors/worker/jobs.py` answers them."""

from typing import Any

from ray_epd.configs.schema import Role
from ray_epd.connectors.messages.handoff import AnyKV
from ray_epd.connectors.messages.media import FileWork
from ray_epd.connectors.records import Address, EngineFacts, Message, Record
from ray_epd.connectors.step_time import Speeds

Frames = list[bytearray]  # a request or an output, in vLLM's own encoding


class Urgency(Record, frozen=True, kw_only=True):
    """What decides a job's place in a worker's queue. It has no timestamp, since nodes' clocks differ."""

    slack: float  # the result is due in this many seconds, if the request is to meet its TTFT target
    gap: float  # the ITL target, in seconds
    priority: int = 0
    tenant: str = ""
    weight: float = 1.0  # the tenant's share of the queue, against the others'
    # For a video's segment: its slack counts anew in each queue, and it enters the engine only at the last moment.
    yields: bool = False


class Job(Message, frozen=True, kw_only=True):
    """One stage of one attempt at a request. Closing the call stops the work and frees all that it holds.

    Replies: in this order, where [ ] marks those that come only if they apply.

        encoder   Published, Output
        prefill   [PrefixLoaded], [Computed], [Published], then HeldKV or StockKV
        decode    [Loaded or PrefixLoaded], [Published], then an Output for each step, up to the finished one

    Other replies:

    - `Queued` comes first if the job must wait for its turn.
    - `Waited` follows each wait, in the queue or in the engine.
    - A second `Loaded` reports that decode prefetched the KV (see `Prefetch`), but could not copy it into its pages.
    - `Missing` is the only reply if the job's embeddings could not be fetched.
    - `NeedsPixels`, `NotPreprocessed` or `Crashed` may end the job at any point.
    """

    id: str
    stage: Role
    request: Frames
    attempt: str = ""  # the same in all stages
    is_head: bool = False  # it only prefills the prompt's start into the prefix cache; its HeldKV has no pages

    # Embeddings
    pool: Address | None = None  # the pool on the worker's node
    borrow: dict[str, Address] = {}  # embeddings to use: each key, and the pool that has it
    publish: dict[str, str] = {}  # embeddings to compute and put into the pool: each key, by the engine's name for it
    left_out: tuple[str, ...] = ()  # items sent with neither pixels nor an embedding, since their KV should be cached

    # KV that the worker need not compute
    kv: AnyKV | None = None  # from prefill
    pages: tuple[str, ...] = ()  # the keys of a cached prefix
    pages_at: Address | None = None  # the pool that has them
    boundary: int = 0  # the token at which other prompts diverge from this one; a hybrid model saves its state there

    compare_bytes: bool = False  # for `epd verify`: each copy of KV fails unless its target then equals its source

    # For the worker's queue, and its reports of its load and speed
    urgency: Urgency | None = None  # a job without one does not queue
    length: int = 0  # the prompt's length in tokens
    tokens: int = 0  # how many of those the worker is expected to compute
    embeddings: int = 0  # how many embeddings it is expected to encode
    # The worker's speeds as the proxy sees them, with unmeasured terms taken from its peers.
    speeds: Speeds | None = None
    gang_gap: float = 0.0  # how long a step with its prompt may hold up the other ranks of the worker's gang

    # For `actors/worker/suspect_tracker.py`, should the engine crash
    fingerprint: str = ""  # identifies the input that the job gives the engine
    trial: int = 0  # if the job is suspected of an earlier crash, the number of outputs after which it is cleared
    replayed: int = 0  # tokens that the client already has, and that the job generates again

    pages_on_disk: bool = False  # some of `pages` are only on the disk under that pool
    files: tuple[FileWork, ...] = ()  # the items that travel as files; see `HoldFile`


class Queued(Message, frozen=True):
    """The engine does not have the job yet."""


class Waited(Message, frozen=True):
    seconds: float


class Missing(Message, frozen=True):
    """The job did not start, because these embeddings could not be fetched."""

    keys: tuple[str, ...]


class NeedsPixels(Message, frozen=True):
    """The job has ended, because the engine has no cached KV for an item in `Job.left_out`, and cannot compute it."""


class Published(Message, frozen=True):
    """The embeddings that are now in the pool. They stay there at least until the job is closed."""

    sizes: dict[str, int]  # bytes, by key


class Output(Message, frozen=True, gc=False):
    """What one engine step has for one job. Most are *plain*: they have only `tokens`, and so need no `frames`."""

    frames: Frames  # the job's part of the step; see `actors/engine/step_outputs.py`
    timestamp: float
    finished: bool
    weight_version: str | None = None
    tokens: list[int] = []


class Outputs(Message, frozen=True):
    """A batch of plain outputs, and the call to which each is a reply. Only `connectors/rpc/wire.py` sees it."""

    calls: list[int]
    outputs: list[Output]


class Crashed(Message, frozen=True, kw_only=True):
    """The engine has crashed, and the worker is about to exit. A worker that is killed does not send this."""

    cause: str
    running: bool = False  # the engine had this job
    suspect: str | None = None  # the job's fingerprint, if it may be to blame
    alone: bool = False  # all suspects of this crash have this job's fingerprint
    outputs: int = 0  # outputs that the job had produced


class Describe(Message, frozen=True):
    """Asks what a worker runs on, for `epd verify`.

    Replies: Description.
    """


class Description(Message, frozen=True):
    engine: EngineFacts
    versions: dict[str, str]
    environment: dict[str, str]  # may hold secrets
    layouts: list[dict[str, Any]]  # without addresses
