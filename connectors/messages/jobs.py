"""Calls from a proxy to a worker. `actors/worker/jobs.py` answers them."""

from typing import Any

from ray_epd.configs.schema import Role
from ray_epd.connectors.messages.handoff import AnyKV
from ray_epd.connectors.records import Address, EngineFacts, Message

Frames = list[bytearray]  # a request or an output, in vLLM's own encoding


class Job(Message, frozen=True, kw_only=True):
    """One stage of one attempt at a request. Closing the call stops the work and frees all that it holds.

    Replies: in this order, where [ ] marks those that come only if they apply.

        encoder   Published, Output
        prefill   [PrefixLoaded], [Computed], [Published], then HeldKV or StockKV
        decode    [Loaded or PrefixLoaded], [Published], then an Output for each step, up to the finished one

    A decode job gets a second Loaded if KV that was fetched early then fails to reach its pages.
    Missing may come in place of them all, and Crashed at any point.
    """

    id: str
    stage: Role
    request: Frames
    attempt: str = ""  # the same in all stages
    engine: int | None = None  # the data-parallel rank that the client asked for

    # Embeddings
    pool: Address | None = None  # the pool on the worker's node
    borrow: dict[str, Address] = {}  # to use: each key, and the pool that has it
    publish: dict[str, str] = {}  # to compute and store: the engine's name for each item, and its key

    # KV that the worker need not compute
    kv: AnyKV | None = None  # from prefill
    pages: tuple[str, ...] = ()  # the keys of a cached prefix
    pages_at: Address | None = None  # the pool that has them
    boundary: int = 0  # where other prompts part from this one, so that a hybrid model must keep its state there

    # For the worker's reports of its load and speed
    tokens: int = 0  # how much of the prompt it is expected to compute
    token_seconds: float = 0.0  # the speed of the worker that computes the prompt

    # For `actors/worker/witness.py`, should the engine crash
    fingerprint: str = ""  # of what it brings to the engine
    trial: int = 0  # how many outputs it must give before it is cleared of an earlier crash
    replayed: int = 0  # tokens that the client already has, and that it generates again


class Missing(Message, frozen=True):
    """The job did not start, because these embeddings could not be had."""

    keys: tuple[str, ...]


class Published(Message, frozen=True):
    """The embeddings that are now in the pool. They stay there at least until the job is closed."""

    sizes: dict[str, int]  # bytes, by key


class Output(Message, frozen=True):
    frames: Frames
    timestamp: float
    finished: bool
    weight_version: str | None = None


class Crashed(Message, frozen=True, kw_only=True):
    """The engine has failed by itself, and the worker is about to exit. One that is killed says nothing."""

    cause: str
    running: bool = False  # the engine had this job
    suspect: str | None = None  # the job's fingerprint, if it may be to blame
    alone: bool = False  # no job with another fingerprint may be to blame
    outputs: int = 0  # that the job had given


class Describe(Message, frozen=True):
    """Asks what a worker runs on, for `epd verify`.

    Replies: Description.
    """


class Description(Message, frozen=True):
    engine: EngineFacts
    versions: dict[str, str]
    environment: dict[str, str]  # may hold secrets
    layouts: list[dict[str, Any]]  # without addresses
