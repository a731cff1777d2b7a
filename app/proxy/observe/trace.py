"""What happened to one HTTP request. A trace holds no user content."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal, get_args

import msgspec

from ray_epd.app.proxy.routing.sessions import Session
from ray_epd.app.proxy.routing.tiers import Supplied, Tier, TierCounter
from ray_epd.connectors import messages as m

_STAGES_LISTED = 32  # how many stages a trace lists one by one; later stages are summed up by name
_SEVERAL_WORKERS = "several"
QUEUEING_STAGES = ("encode", "prefill", "decode")  # each is a job; other stages are KV copies within a job

Outcome = Literal["running", "answered", "resumed", "abandoned", "refused", "failed"]
OUTCOMES: tuple[Outcome, ...] = get_args(Outcome)


class Stage(msgspec.Struct):
    """One worker's part in a request, such as encode or transfer. Times count from the request's arrival."""

    name: str
    worker: str
    start_ms: float
    end_ms: float | None = None
    bytes: int = 0
    count: int = 1  # how many stages this entry sums up
    queued_ms: float = 0.0  # the part of the stage's time in which the job waited for the worker
    waiting: bool = False  # its job is in the worker's queue now; `queued_ms` grows when that wait ends


@dataclass
class _RunningStage:
    """What a trace knows of a stage until it ends."""

    place: int  # of its entry in `stages`
    queued_at: float | None = None  # while it waits


class TargetsMs(msgspec.Struct):
    first_token_ms: float
    token_gap_ms: float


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
    prompt_from: dict[Tier, Supplied] = {}
    media_encoded: int = 0
    media_reused: int = 0
    media_from_disk: int = 0
    media_files: int = 0
    decoded_in_proxy: str | None = None
    recomputes: int = 0
    preemptions: int = 0
    attempts: int = 0
    sequences: int = 0
    prompt_tokens: int = 0
    output_tokens: int = 0
    arrived_at: float = msgspec.field(default_factory=time.time)
    fetch_ms: tuple[float, float] | None = None
    prepared_ms: float | None = None
    held_ms: float = 0.0
    first_token_ms: float | None = None
    predicted_first_token_ms: float | None = None
    longest_gap_ms: float | None = None
    targets: TargetsMs | None = None
    within_targets: bool | None = None
    priority: int = 0  # above 0 is low priority, which is not judged against the SLO
    end_ms: float | None = None
    error: str | None = None
    outcome: Outcome = "running"
    status: int | None = None
    failed_on: list[str] = []

    def __post_init__(self) -> None:
        self._clock = asyncio.get_running_loop().time
        self._arrival = self._clock()
        self._ended = 0
        self._tiers = TierCounter()
        self._unfinished: Counter[int] = Counter()  # stages under way, by their entry's place in `stages`
        self._waiting: Counter[int] = Counter()  # those of them whose job is queued
        self._running: dict[int, _RunningStage] = {}  # by the `id` of the stage
        self.session: Session | None = None  # of its first sequence
        self.key = ""  # the trace's key in `Traces`
        self.tenant = ""  # its name, or a digest of an API key that has none; no route shows it
        self.on_end: Callable[[], None] | None = None  # called once, by `conclude`
        self.on_stage: Callable[[Stage], None] | None = None  # called as each stage ends, listed or not
        self.refused = False  # `error` is a refusal, and not a failure of the service
        self.abandoned = False  # the client left before the end of the answer, and before any error
        # For `epd verify`. These are not msgspec fields, so no route shows them.
        self.kv_copy_seconds = 0.0  # of the transfer, without its waits for prefill
        self.pool_offered = 0  # tokens of its prefix that the pinned pool had
        self.weights = ""  # the weights fingerprint of the workers that were chosen last
        self.last_loss: str | None = None  # why KV did not arrive

    def end_sequence(self) -> None:
        """Notes that one sequence has ended, and sets `end_ms` if no other is running."""
        self._ended += 1
        self.end_ms = self.now_ms() if self._ended >= self.sequences else None

    def add_prefix(self, worker: m.Member, loaded: m.PrefixLoaded) -> None:
        """Records a prefix that the worker has just loaded from its pool."""
        start = round((end := self.now_ms()) - loaded.seconds * 1000, 1)
        if (fetched := loaded.fetched).disk_bytes:  # it is shown just before the load, though the job queued in between
            read_from = max(0.0, round(start - fetched.disk_s * 1000, 1))
            self.add_stage(Stage("read", worker.id, read_from, start, fetched.disk_bytes))
        self.add_stage(Stage("load", worker.id, start, end, loaded.nbytes))
        self.pool_tokens += loaded.tokens
        self._tiers.add_load(worker, loaded)

    def add_cached(self, worker: m.Member, tokens: int) -> None:
        """Records how much of one sequence's prompt was cached, which its first output says."""
        self.cached_tokens += tokens
        self.prompt_from = self._tiers.split(worker, self.prompt_tokens, self.cached_tokens)

    def note_decoded_in_proxy(self, cause: str) -> None:
        self.decoded_in_proxy = self.decoded_in_proxy or cause

    def start_over(self, cause: str) -> None:
        """Forgets the sequences so far, since the proxy will decode their media itself. Their stages stay."""
        self.sequences = self._ended = self.prompt_tokens = self.output_tokens = self.attempts = 0
        self.media_files = self.media_encoded = self.media_reused = 0
        self.error = self.end_ms = self.first_token_ms = None
        self.recomputes, self.decoded_in_proxy, self.refused = self.recomputes + 1, cause, False

    def refuse(self, reason: str) -> None:
        """Notes that the request is refused. `reason` must not quote it."""
        self.error, self.refused = reason, True

    def conclude(self) -> None:
        """Sets `outcome`. Call when the request has ended."""
        if self.abandoned:
            self.outcome = "abandoned"
        elif self.error:
            self.outcome = "refused" if self.refused else "failed"
        else:
            self.outcome = "resumed" if self.failed_on else "answered"
        self.within_targets = self._judge()
        on_end, self.on_end = self.on_end, None
        if on_end:
            on_end()

    def _judge(self) -> bool | None:
        """Whether the request met both its TTFT and ITL targets. None if it was refused, or abandoned while on time.

        A request of low priority is meant to wait, so it is not judged either.
        """
        if self.targets is None or self.outcome == "refused" or self.priority > 0:
            return None
        waited = self.now_ms() if self.first_token_ms is None else self.first_token_ms
        if waited > self.targets.first_token_ms or (self.longest_gap_ms or 0) > self.targets.token_gap_ms:
            return False
        return None if self.outcome == "abandoned" else self.outcome != "failed"

    def mentions(self, text: str) -> bool:
        """Whether `text` is part of the id, of the error, or of the id of a worker that the request has used."""
        workers = [stage.worker for stage in self.stages]
        return text in "\n".join([self.id, self.error or "", self.route.decode or "", *self.failed_on, *workers])

    @contextmanager
    def fetching(self) -> Iterator[None]:
        """Widens `fetch_ms` to cover the block, unless the block raises."""
        start = self.now_ms()
        yield
        self.fetch_ms = (min(start, self.fetch_ms[0]) if self.fetch_ms else start, self.now_ms())

    def now_ms(self) -> float:
        """Returns the time since the request arrived."""
        return round(self.exact_ms(), 1)

    def exact_ms(self) -> float:
        """Like `now_ms`, but unrounded. It runs for each token, and rounding costs more than reading the clock."""
        return (self._clock() - self._arrival) * 1000

    @contextmanager
    def stage(self, name: str, worker: str) -> Iterator[Stage]:
        """Records the block as a stage, even if it raises. The caller may set its `bytes`."""
        stage = Stage(name, worker, self.now_ms())
        state = self._running[id(stage)] = _RunningStage(self._begin(stage))
        try:
            yield stage
        finally:
            if state.queued_at is not None:  # it ended while queued, so the worker will never report the wait
                self.waited(stage, (self.now_ms() - state.queued_at) / 1000)
            del self._running[id(stage)]
            stage.end_ms = self.now_ms()
            self._end(stage, state.place)

    def queued(self, stage: Stage) -> None:
        """Notes that the job of a stage that is under way has begun to wait for its turn."""
        state = self._running[id(stage)]
        self._waiting[state.place] += state.queued_at is None
        state.queued_at = self.now_ms()
        self._show_waiting(state.place)

    def waited(self, stage: Stage, seconds: float) -> None:
        """Records a wait in the worker's queue that has ended.

        The wait is capped at the stage's length so far. A decode job may be opened during prefill, before its stage
        begins, so the worker may report a longer wait.
        """
        state = self._running[id(stage)]
        added = max(0.0, min(seconds * 1000, self.now_ms() - stage.start_ms - stage.queued_ms))
        for record in (stage, self.stages[state.place]):
            record.queued_ms = round(record.queued_ms + added, 1)
        self._waiting[state.place] -= state.queued_at is not None
        state.queued_at = None
        self._show_waiting(state.place)

    def longest_waits_ms(self) -> dict[str, float]:
        """Returns the longest queue time for each kind of stage. An entry that sums several stages gives their mean."""
        waits: dict[str, float] = {}
        for entry in self.stages:
            if entry.name in QUEUEING_STAGES:
                waits[entry.name] = max(waits.get(entry.name, 0.0), entry.queued_ms / entry.count)
        return waits

    def add_stage(self, stage: Stage) -> None:
        """Records a stage that has already ended."""
        self._end(stage, self._begin(stage))

    def _show_waiting(self, place: int) -> None:
        """An entry that sums up several stages is waiting only while none of them is being worked on."""
        self.stages[place].waiting = 0 < self._waiting[place] == self._unfinished[place]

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
        self._show_waiting(place)
        return place

    def _end(self, stage: Stage, place: int) -> None:
        """Adds the stage's bytes to its entry. The entry ends with the last of the stages that it sums up."""
        self.stages[place].bytes += stage.bytes
        self._unfinished[place] -= 1
        self._show_waiting(place)
        if not self._unfinished[place]:
            del self._unfinished[place]
            self.stages[place].end_ms = stage.end_ms
        if self.on_stage:
            self.on_stage(stage)
