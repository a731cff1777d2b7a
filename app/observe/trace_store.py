"""Where the traces of recent requests are found."""

import asyncio
import hashlib
import re
from collections import OrderedDict
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice
from typing import Any

import msgspec

from ray_epd.app.observe.trace import Trace
from ray_epd.app.routing.membership import Membership
from ray_epd.connectors import messages as m
from ray_epd.connectors.rpc.wire import CallError

_KEPT = 10_000  # each has a bounded size, of a few KB at most
_LISTED = 200
_ID_SHOWN = 100
_ERROR_SHOWN = 500
_PUSH_PERIOD_S = 0.05
_PUSHED_AT_ONCE = 500
_FIRST_PROMPT = ("-0", "_0")  # on some routes, vLLM numbers the engine's requests after the id that the client sees
_BEAM = re.compile(r"-[0-9a-f]{16}-beam-\d+$")


def _without_beam(request_id: str) -> str:
    """A beam search makes an engine request for each beam of each step, and names it after the search."""
    return _BEAM.sub("", request_id)


def _key(request_id: str) -> str:
    """A client may choose the id, and make it as long as it likes."""
    return hashlib.sha256(request_id.encode(errors="replace")).hexdigest()


def _is_nearer_to_the_response(engine_id: str, known: str) -> bool:
    """Prompts may start in any order, and a step such as detecting the language may come before them all."""
    return engine_id.endswith(_FIRST_PROMPT) or known.startswith(engine_id + "-")


def _keep(store: OrderedDict[str, Trace], trace: Trace) -> None:
    store[trace.key] = trace
    store.move_to_end(trace.key)
    if len(store) > _KEPT:
        store.popitem(last=False)


class Traces:
    """Finished ones also go to the fleet, so that they outlive this proxy replica."""

    def __init__(self, membership: Membership) -> None:
        self._membership = membership
        self._recent: OrderedDict[str, Trace] = OrderedDict()
        self._unpushed: OrderedDict[str, Trace] = OrderedDict()
        self._push: asyncio.Task[None] | None = None

    def add(self, engine_id: str, trace: Trace, prompt_tokens: int) -> None:
        """Call as each sequence of a request starts. A request is stored once, however many it has."""
        engine_id = _without_beam(engine_id)
        if not trace.sequences:
            trace.prepared_ms = trace.now_ms()
        if not trace.sequences or _is_nearer_to_the_response(engine_id, trace.id):
            if self._recent.get(trace.key) is trace:
                del self._recent[trace.key]
            trace.id, trace.key = engine_id[:_ID_SHOWN].encode(errors="replace").decode(), _key(engine_id)
            _keep(self._recent, trace)
        trace.sequences, trace.end_ms = trace.sequences + 1, None
        trace.prompt_tokens += prompt_tokens

    def share(self, trace: Trace) -> None:
        """Call once, when the request has ended. Until the fleet has the trace, it asks the proxies for it."""
        trace.error = trace.error and trace.error[:_ERROR_SHOWN]
        _keep(self._unpushed, trace)
        if self._push is None or self._push.done():
            self._push = asyncio.create_task(self._push_all())

    async def find(self, response_id: str) -> dict[str, Any] | None:
        keys = tuple(_key(_without_beam(response_id + suffix)) for suffix in ("", *_FIRST_PROMPT))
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
        return m.Recent([msgspec.json.encode(trace) for trace in islice(reversed(self._recent.values()), _LISTED)])

    async def _push_all(self) -> None:
        while self._unpushed:
            await asyncio.sleep(_PUSH_PERIOD_S)
            traces = {key: self._unpushed.pop(key) for key in list(islice(self._unpushed, _PUSHED_AT_ONCE))}
            with suppress(CallError):
                await self._membership.tell_fleet(m.PutTraces({i: msgspec.json.encode(t) for i, t in traces.items()}))
