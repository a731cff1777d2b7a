"""What happened to one HTTP request. A trace holds no user content."""

import asyncio
import re
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar

import msgspec

from ray_epd.app.membership import Membership
from ray_epd.connectors import messages as m
from ray_epd.connectors.wire import CallError

_KEPT = 10_000
_PUSH_PERIOD_S = 0.05


class Stage(msgspec.Struct):
    name: str
    worker: str
    start_ms: float
    end_ms: float | None = None
    bytes: int = 0


class RouteTaken(msgspec.Struct):
    encode: list[str] = []
    prefill: str | None = None
    decode: str | None = None


class Trace(msgspec.Struct, dict=True):
    """With `n` > 1 or several prompts, counts are sums, and `route` names the workers that were chosen last."""

    id: str = ""
    route: RouteTaken = msgspec.field(default_factory=RouteTaken)
    reason: str = ""
    stages: list[Stage] = []
    transport: str | None = None
    kv_tokens_transferred: int = 0
    kv_bytes: int = 0
    cached_tokens: int = 0
    media_encoded: int = 0
    media_reused: int = 0
    recomputes: int = 0
    preemptions: int = 0
    attempts: int = 0

    def __post_init__(self) -> None:
        self._clock = asyncio.get_running_loop().time
        self._arrival = self._clock()

    def now_ms(self) -> float:
        return round((self._clock() - self._arrival) * 1000, 1)

    @contextmanager
    def stage(self, name: str, worker: str) -> Iterator[Stage]:
        stage = Stage(name, worker, self.now_ms())
        self.stages.append(stage)
        try:
            yield stage
        finally:
            stage.end_ms = self.now_ms()


current_trace: ContextVar[Trace] = ContextVar("current_trace")


def response_id(engine_request_id: str) -> str:
    """vLLM numbers the prompts of a completion or a batch after the id that the client sees."""
    suffix = r"-\d+$" if engine_request_id.startswith("cmpl-") else r"(?<=^chatcmpl-[0-9a-f]{16})_\d+$"
    return re.sub(suffix, "", engine_request_id)


class Traces:
    """Recent traces. Finished ones also go to the fleet, where the other proxy replicas find them."""

    def __init__(self, membership: Membership) -> None:
        self._membership = membership
        self._recent: OrderedDict[str, Trace] = OrderedDict()
        self._unpushed: dict[str, Trace] = {}
        self._push: asyncio.Task[None] | None = None

    def add(self, trace: Trace) -> None:
        self._recent[trace.id] = trace
        if len(self._recent) > _KEPT:
            self._recent.popitem(last=False)

    def share(self, trace: Trace) -> None:
        self._unpushed[trace.id] = trace
        if self._push is None or self._push.done():
            self._push = asyncio.create_task(self._push_all())

    async def find(self, trace_id: str) -> bytes | None:
        if trace := self._recent.get(trace_id):
            return msgspec.json.encode(trace)
        with suppress(CallError):
            for delay in (0, 4 * _PUSH_PERIOD_S):
                await asyncio.sleep(delay)
                if isinstance(found := await self._membership.tell_fleet(m.GetTrace(trace_id)), m.Blob):
                    return found.data
        return None

    async def _push_all(self) -> None:
        while self._unpushed:
            await asyncio.sleep(_PUSH_PERIOD_S)
            traces, self._unpushed = self._unpushed, {}
            with suppress(CallError):
                await self._membership.tell_fleet(m.PutTraces({i: msgspec.json.encode(t) for i, t in traces.items()}))
