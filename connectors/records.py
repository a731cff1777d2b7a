"""The base classes of all messages, and the records that several kinds of message carry."""

from msgspec import Struct


class Record(Struct, frozen=True):
    """A part of a message."""


class Message(Struct, frozen=True, tag=True, array_like=True):
    """A call or a reply. On the wire it is an array: the name of its class, then its fields."""


class Address(Record, frozen=True):
    """Where a process takes calls.

    The token is the password for those calls. It also distinguishes the process from a later one on the same port.
    """

    host: str
    port: int
    token: str

    def __repr__(self) -> str:
        return f"{self.host}:{self.port}"


class Shape(Message, frozen=True):
    """Describes an entry of a pool, which is an embedding or a page of a cached prefix."""

    dtype: str
    dims: tuple[int, ...]
    nbytes: int
    worth: float = 1e-9  # seconds of compute that each byte saves
    parent: str | None = None  # the key of the previous page of the prefix; this page is useless without that one


class Usage(Record, frozen=True):
    """How loaded a worker is. All but `busy_seconds` are means over the last few seconds."""

    busy: float = 0.0  # the share of the time in which the engine had work
    queued: float = 0.0  # jobs that have no output yet, not counting the one that is being computed
    streams: float = 0.0
    busy_seconds: float = 0.0  # the total time with work, since the worker's start
    last_minute: "Usage | None" = None  # the same means over about a minute


class EngineFacts(Record, frozen=True, kw_only=True):
    """Settings as vLLM and its platform have resolved them."""

    dtype: str
    kv_dtype: str
    quantization: str | None
    block: int  # tokens in a page
    chunk: int  # the most tokens in one step
    max_model_len: int
    caches_prefixes: bool


class Sample(Record, frozen=True, array_like=True):
    """One time series of a Prometheus metric, with its current value."""

    name: str
    labels: dict[str, str]
    value: float


class Family(Record, frozen=True, array_like=True):
    """One Prometheus metric, or one process's part of it."""

    name: str
    kind: str
    meaning: str
    samples: list[Sample]
