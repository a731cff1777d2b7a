"""The input of routing, a `Demand`, and its output, a `Route`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from math import inf

from ray_epd.app.proxy.routing.snapshot import WorkerState
from ray_epd.connectors.layout.prefix_keys import Hashing
from ray_epd.connectors.messages import Address
from ray_epd.connectors.messages.engine_limits import EngineLimits, Item


@dataclass(frozen=True)
class Targets:
    """A request's SLO, in seconds: `first_token` is the TTFT target, and `token_gap` the ITL target."""

    first_token: float = inf
    token_gap: float = inf


@dataclass(frozen=True)
class SessionTurn:
    """What routing knows of a request that is, or probably starts, a session; see `sessions.py`."""

    home: str | None  # the worker that gave the session's last answer
    sessions_dominate: bool  # they are most of the traffic, so every worker's memory is needed for their histories
    active_tokens: Mapping[str, int]  # of the active sessions on each worker


@dataclass(frozen=True)
class Demand:
    """What routing needs to know of a request."""

    tokens: int  # of its prompt
    media: Mapping[str, int] = field(default_factory=dict)  # the bytes of each embedding, by key
    unsplittable: str | None = None  # why its prompt must be computed where it is decoded
    # returns the prompt's block hashes in their brief form; if there are none, no cache matches
    hashes: Callable[[Hashing], Sequence[str]] = lambda _: ()
    items: Sequence[Item] = ()  # all media, whether or not it can travel as embeddings
    sequence: int = 0  # tokens of prompt and answer, if the client has said how long the answer may be
    targets: Targets = Targets()  # the TTFT target here is the time that is left from now
    turn: SessionTurn | None = None
    rank: int | None = None  # the data-parallel rank of decode that the client has asked for

    def obstacle(self, limits: EngineLimits) -> str | None:
        """Why an engine with these limits could never compute the request, or None if it can."""
        return limits.obstacle(self.tokens, self.sequence, self.items)


@dataclass(frozen=True)
class PromptPlan:
    """How one worker would get through the prompt."""

    worker: WorkerState
    cached: int  # tokens that it need not compute, because its own cache or a pool has them
    pool: Address | None  # the pool from which to load the cached tokens that its own cache lacks
    pooled: int  # tokens of the prefix in that pool
    # Tokens of the longest prefix that any worker or pool has. A hybrid model saves its state at that position, so that
    # the next request with this prefix can resume there.
    shared: int
    work: float = 0.0  # the seconds that the prompt would take if the worker were idle
    seconds: float = 0.0  # until the prompt is computed, with the worker's present load
    cost: tuple[bool, float] = (False, 0.0)  # whether it would be late, and `cost.py`'s formula
    on_disk: bool = False  # `pool` has a part of its prefix only on its disk


@dataclass(frozen=True)
class Route:
    use_encoders: bool  # if not, media that no pool has travels as pixels
    prompt: PromptPlan
    decode: WorkerState  # the worker that answers, of either role; after a prefill it is chosen again
    reason: str  # why the request is split or not, for its trace
    first_token: float = 0.0  # the predicted TTFT, in seconds
    work: float = 0.0  # the predicted TTFT if the workers were idle
    flexible: bool = False  # whether a stage may run on a worker of another role (`routing.split` is auto)

    @property
    def prefill(self) -> WorkerState | None:
        """None if the worker that answers also computes the prompt."""
        return None if self.prompt.worker is self.decode else self.prompt.worker
