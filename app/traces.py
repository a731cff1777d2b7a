"""Where the traces of recent requests are found."""

import asyncio
import hashlib
from collections import OrderedDict
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice
from typing import Any

import msgspec

from ray_epd.app.membership import Membership
from ray_epd.app.trace import Trace
from ray_epd.connectors import messages as m
from ray_epd.connectors.wire import CallError

_KEPT = 10_000
_LISTED = 200
_ID_SHOWN = 100
_PUSH_PERIOD_S = 0.05


def _key(request_id: str) -> str:
    """A client may choose the id, and make it as long as it likes."""
    return hashlib.sha256(request_id.encode(errors="replace")).hexdigest()


class Traces:
    """Finished ones also go to the fleet, so that they outlive this proxy replica."""

    def __init__(self, membership: Membership) -> None:
        self._membership = membership
        self._recent: OrderedDict[str, Trace] = OrderedDict()
        self._unpushed: dict[str, Trace] = {}
        self._push: asyncio.Task[None] | None = None

    def add(self, engine_id: str, trace: Trace, prompt_tokens: int) -> None:
        """Call as each sequence of a request starts."""
        if not trace.sequences:
            trace.id, trace.prepared_ms = engine_id[:_ID_SHOWN].encode(errors="replace").decode(), trace.now_ms()
        trace.sequences, trace.end_ms = trace.sequences + 1, None
        trace.prompt_tokens += prompt_tokens
        self._recent[_key(engine_id)] = trace
        self._recent.move_to_end(_key(engine_id))
        if len(self._recent) > _KEPT:
            self._recent.popitem(last=False)

    def share(self, engine_id: str, trace: Trace) -> None:
        """Call as each ends."""
        trace.end_sequence()
        self._unpushed[_key(engine_id)] = trace
        if self._push is None or self._push.done():
            self._push = asyncio.create_task(self._push_all())

    async def find(self, response_id: str) -> dict[str, Any] | None:
        """On some routes, vLLM numbers the engine's requests after the id that the client sees."""
        keys = tuple(_key(response_id + suffix) for suffix in ("", "-0", "_0"))
        found = self.own(keys) or await self._membership.ask_fleet(m.GetTrace(keys))
        return msgspec.json.decode(found.data) | {"id": response_id} if isinstance(found, m.Blob) else None

    async def recent(self) -> list[Trace]:
        """Of all proxy replicas, the newest first."""
        found = await self._membership.ask_fleet(m.GetRecent())
        blobs = (found if isinstance(found, m.Recent) else self.own_recent()).traces
        traces = [msgspec.json.decode(blob, type=Trace) for blob in blobs]
        return sorted(traces, key=lambda trace: -trace.arrived_at)[:_LISTED]

    def own(self, keys: Iterable[str]) -> m.Blob | None:
        return next((m.Blob(msgspec.json.encode(self._recent[key])) for key in keys if key in self._recent), None)

    def own_recent(self) -> m.Recent:
        latest = {id(trace): trace for trace in islice(reversed(self._recent.values()), _LISTED)}
        return m.Recent([msgspec.json.encode(trace) for trace in latest.values()])

    async def _push_all(self) -> None:
        while self._unpushed:
            await asyncio.sleep(_PUSH_PERIOD_S)
            traces, self._unpushed = self._unpushed, {}
            with suppress(CallError):
                await self._membership.tell_fleet(m.PutTraces({i: msgspec.json.encode(t) for i, t in traces.items()}))
