"""What happened to one HTTP request. A trace holds no user content."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import msgspec

_STAGES_LISTED = 32  # later ones are summed up, in one entry for each name
_SEVERAL_WORKERS = "several"


class Stage(msgspec.Struct):
    """One worker's part in a request, such as encode or transfer. Times count from the request's arrival."""

    name: str
    worker: str
    start_ms: float
    end_ms: float | None = None
    bytes: int = 0
    count: int = 1  # how many stages this entry sums up


class RouteTaken(msgspec.Struct):
    encode: list[str] = []
    prefill: str | None = None
    decode: str | None = None


class Trace(msgspec.Struct, dict=True):
    """The record that /epd/requests/{id} shows; docs/api.md describes its fields. Create it on the event loop.

    With `n` > 1, several prompts or beams, counts are sums, and `route` names the workers that were chosen last.
    """

    id: str = ""
    route: RouteTaken = msgspec.field(default_factory=RouteTaken)
    reason: str = ""
    stages: list[Stage] = []
    transport: str | None = None
    kv_tokens_transferred: int = 0
    kv_bytes: int = 0
    cached_tokens: int = 0
    pool_tokens: int = 0
    media_encoded: int = 0
    media_reused: int = 0
    recomputes: int = 0
    preemptions: int = 0
    attempts: int = 0
    sequences: int = 0
    prompt_tokens: int = 0
    output_tokens: int = 0
    arrived_at: float = msgspec.field(default_factory=time.time)
    fetch_ms: tuple[float, float] | None = None
    prepared_ms: float | None = None
    first_token_ms: float | None = None
    end_ms: float | None = None
    error: str | None = None

    def __post_init__(self) -> None:
        self._clock = asyncio.get_running_loop().time
        self._arrival = self._clock()
        self._ended = 0
        self._unfinished: Counter[int] = Counter()  # stages under way, by their entry's place in `stages`
        self.key = ""  # the trace's key in `Traces`
        self.on_stage: Callable[[Stage], None] | None = None  # hears of every stage as it ends, listed or not
        # For `epd verify`. These are not msgspec fields, so no route shows them.
        self.kv_copy_seconds = 0.0  # of the transfer, without its waits for prefill
        self.pool_offered = 0  # tokens of its prefix that the pinned pool had
        self.last_loss: str | None = None  # why KV did not arrive

    def end_sequence(self) -> None:
        """Notes that one sequence has ended, and sets `end_ms` if no other is running."""
        self._ended += 1
        self.end_ms = self.now_ms() if self._ended >= self.sequences else None

    @contextmanager
    def fetching(self) -> Iterator[None]:
        """Widens `fetch_ms` to cover the block, unless the block raises."""
        start = self.now_ms()
        yield
        self.fetch_ms = (min(start, self.fetch_ms[0]) if self.fetch_ms else start, self.now_ms())

    def now_ms(self) -> float:
        """Returns the time since the request arrived."""
        return round((self._clock() - self._arrival) * 1000, 1)

    @contextmanager
    def stage(self, name: str, worker: str) -> Iterator[Stage]:
        """Records the block as a stage, even if it raises. The caller may set `bytes` on what is yielded."""
        stage = Stage(name, worker, self.now_ms())
        place = self._begin(stage)
        try:
            yield stage
        finally:
            stage.end_ms = self.now_ms()
            self._end(stage, place)

    def add_stage(self, stage: Stage) -> None:
        """Records a stage that has already ended."""
        self._end(stage, self._begin(stage))

    def _begin(self, stage: Stage) -> int:
        """Adds the stage to `stages`, and returns the index of its entry.

        The first `_STAGES_LISTED` stages get an entry each. Later ones share one entry for each name.
        """
        sums = range(_STAGES_LISTED, len(self.stages))
        place = next((place for place in sums if self.stages[place].name == stage.name), len(self.stages))
        if place == len(self.stages):
            self.stages.append(Stage(stage.name, stage.worker, stage.start_ms, count=0))
        entry = self.stages[place]
        entry.count, entry.start_ms, entry.end_ms = entry.count + 1, min(entry.start_ms, stage.start_ms), None
        if entry.worker != stage.worker:
            entry.worker = _SEVERAL_WORKERS
        self._unfinished[place] += 1
        return place

    def _end(self, stage: Stage, place: int) -> None:
        """Adds the stage's bytes to its entry. The entry ends with the last of the stages that it sums up."""
        self.stages[place].bytes += stage.bytes
        self._unfinished[place] -= 1
        if not self._unfinished[place]:
            del self._unfinished[place]
            self.stages[place].end_ms = stage.end_ms
        if self.on_stage:
            self.on_stage(stage)
