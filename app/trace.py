"""What happened to one HTTP request. A trace holds no user content."""

import asyncio
import hashlib
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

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


def _key(request_id: str) -> str:
    """A client may choose the id, and make it as long as it likes."""
    return hashlib.sha256(request_id.encode(errors="replace")).hexdigest()


class Traces:
    """Recent traces. Finished ones also go to the fleet, where the other proxy replicas find them."""

    def __init__(self, membership: Membership) -> None:
        self._membership = membership
        self._recent: OrderedDict[str, Trace] = OrderedDict()
        self._unpushed: dict[str, Trace] = {}
        self._push: asyncio.Task[None] | None = None

    def add(self, engine_id: str, trace: Trace) -> None:
        self._recent[_key(engine_id)] = trace
        if len(self._recent) > _KEPT:
            self._recent.popitem(last=False)

    def share(self, engine_id: str, trace: Trace) -> None:
        self._unpushed[_key(engine_id)] = trace
        if self._push is None or self._push.done():
            self._push = asyncio.create_task(self._push_all())

    async def find(self, response_id: str) -> dict[str, Any] | None:
        """On some routes, vLLM numbers the engine's requests after the id that the client sees."""
        ids = tuple(_key(response_id + suffix) for suffix in ("", "-0", "_0"))
        if trace := next((self._recent[i] for i in ids if i in self._recent), None):
            return {"id": response_id, **msgspec.to_builtins(trace)}
        with suppress(CallError):
            for delay in (0, 4 * _PUSH_PERIOD_S):
                await asyncio.sleep(delay)
                if isinstance(found := await self._membership.tell_fleet(m.GetTrace(ids)), m.Blob):
                    return {"id": response_id, **msgspec.json.decode(found.data)}
        return None

    async def _push_all(self) -> None:
        while self._unpushed:
            await asyncio.sleep(_PUSH_PERIOD_S)
            traces, self._unpushed = self._unpushed, {}
            with suppress(CallError):
                await self._membership.tell_fleet(m.PutTraces({i: msgspec.json.encode(t) for i, t in traces.items()}))
