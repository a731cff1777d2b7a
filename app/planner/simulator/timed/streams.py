"""The requests in a timed engine, and its *streams*: the requests that are decoding. Pure.

A step must cost the simulator the same for one stream as for a thousand. So no stream is touched between its first
token and its last: its length follows from the step count, and its longest ITL from the engine's step times.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from heapq import heappop, heappush
from itertools import count
from math import inf

from ray_epd.connectors.messages.engine_limits import Item


@dataclass(eq=False, slots=True)
class EngineRequest:
    """One request in one engine."""

    # While the request is decoding, `length` and `left` keep the values that they had at the step `joined`.
    length: int  # the tokens of its prompt and of its answer so far
    left: int  # the tokens still to generate; 0 for a prefill or encoder job, which ends with its prompt
    hashes: Sequence[str] = ()
    pixels: list[Item] = field(default_factory=list)  # the media that the engine must encode, in prompt order
    on_first: Callable[[], object] = lambda: None  # called once its prompt is computed, with the first token if any
    on_last: Callable[[], object] = lambda: None
    on_chunk: Callable[[], object] = lambda: None  # a step has computed some of its prompt, but not all
    # Called once it has KV pages. Returns whether a copy into them began; if so, `TimedEngine.loaded` must follow.
    load: Callable[[], bool] = lambda: False
    computed: int = 0
    named: int | None = None  # how many of its blocks are in the prefix cache; None while it has no pages
    joined: int = 0
    token_at: float | None = None  # the time of its last token before it joined the streams
    longest_gap: float = 0.0
    number: int = 0  # in the order of arrival at its engine
    gang_gap: float = inf  # its job's


class Streams:
    def __init__(self) -> None:
        self.members: dict[EngineRequest, None] = {}  # oldest first
        self.context = 0  # the sum of their lengths
        self.gaps: list[tuple[float, int]] = []  # (ITL in seconds, the number of tokens that had it)
        self._step, self._ended_at = 0, 0.0
        self._ends: list[tuple[int, int, int, EngineRequest]] = []  # a heap of (last step, serial, joined, stream)
        self._serials = count()
        # The steps whose ITL is longer than that of every later step, and those ITLs. So the longest ITL since any
        # given step is that of the first entry after it.
        self._peak_steps: list[int] = []
        self._peak_gaps: list[float] = []

    def steps_to_next_end(self) -> int:
        return self._ends[0][0] - self._step

    def tokens_left(self, stream: EngineRequest) -> int:
        return stream.left - (self._step - stream.joined if stream in self.members else 0)

    def join(self, stream: EngineRequest) -> None:
        self.members[stream], stream.joined = None, self._step
        self.context += stream.length
        heappush(self._ends, (self._step + stream.left, next(self._serials), self._step, stream))

    def leave(self, stream: EngineRequest) -> None:
        """Removes a stream, and updates its length, remaining tokens and longest ITL."""
        del self.members[stream]
        steps = self._step - stream.joined
        stream.length, stream.left, stream.token_at = stream.length + steps, stream.left - steps, self._ended_at
        self.context -= stream.length
        if steps:
            peak = self._peak_gaps[bisect_right(self._peak_steps, stream.joined)]
            stream.longest_gap = max(stream.longest_gap, peak)

    def advance(self, steps: int, now: float) -> Iterator[EngineRequest]:
        """Records `steps` equal steps that ended at `now`. Removes and yields the streams that have finished."""
        gap, self._ended_at = (now - self._ended_at) / steps, now
        self._step += steps
        if not self.members:
            self._ends.clear()
            return
        self.context += steps * len(self.members)
        self.gaps.append((gap, steps * len(self.members)))
        while self._peak_gaps and self._peak_gaps[-1] <= gap:
            del self._peak_gaps[-1], self._peak_steps[-1]
        self._peak_steps.append(self._step)
        self._peak_gaps.append(gap)
        while self._ends and self._ends[0][0] <= self._step:
            _, _, joined, stream = heappop(self._ends)
            if stream in self.members and stream.joined == joined:  # otherwise it was preempted
                self.leave(stream)
                yield stream
