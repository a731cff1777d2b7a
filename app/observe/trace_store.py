"""Keeps the traces of recent requests, and finds one by its response's id on any proxy replica."""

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

_KEPT = 10_000  # traces, of a few KB at most each
_LISTED = 200  # traces in /epd/requests
_ID_SHOWN = 100  # characters
_ERROR_SHOWN = 500  # characters
_PUSH_PERIOD_S = 0.05
_PUSHED_AT_ONCE = 500
# On some routes, vLLM names an engine request by the response's id plus the prompt's number.
_FIRST_PROMPT = ("-0", "_0")
_BEAM = re.compile(r"-[0-9a-f]{16}-beam-\d+$")


def _without_beam(request_id: str) -> str:
    """Strips the suffix with which a beam search names its engine request for each beam of each step."""
    return _BEAM.sub("", request_id)


def _key(request_id: str) -> str:
    """Returns a key of fixed size, since a client may choose the id and make it as long as it likes."""
    return hashlib.sha256(request_id.encode(errors="replace")).hexdigest()


def _is_nearer_to_the_response(engine_id: str, known: str) -> bool:
    """Whether a trace that is stored under the id `known` should move to `engine_id`.

    `find` tries only the response's id and its first prompt's. But prompts may start in any order, and a step such as
    detecting the language may come before them all, under a longer id.
    """
    return engine_id.endswith(_FIRST_PROMPT) or known.startswith(engine_id + "-")


def _keep(store: OrderedDict[str, Trace], trace: Trace) -> None:
    """Stores the trace as the newest, and drops the oldest if the store is full."""
    store[trace.key] = trace
    store.move_to_end(trace.key)
    if len(store) > _KEPT:
        store.popitem(last=False)


class Traces:
    """One proxy replica's recent traces. Finished ones also go to the fleet, so that they outlive the replica."""

    def __init__(self, membership: Membership) -> None:
        self._membership = membership
        self._recent: OrderedDict[str, Trace] = OrderedDict()
        self._unpushed: OrderedDict[str, Trace] = OrderedDict()
        self._push: asyncio.Task[None] | None = None

    def add(self, engine_id: str, trace: Trace, prompt_tokens: int) -> None:
        """Counts a starting sequence into the trace. The trace is stored once, however many sequences it has."""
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
        """Queues the trace to be sent to the fleet. Call once, when the request has ended.

        Until the trace arrives, the fleet finds it by asking the proxies.
        """
        trace.error = trace.error and trace.error[:_ERROR_SHOWN]
        _keep(self._unpushed, trace)
        if self._push is None or self._push.done():
            self._push = asyncio.create_task(self._push_all())

    async def find(self, response_id: str) -> dict[str, Any] | None:
        """Returns the trace for a response's id, from this replica or else through the fleet, or None."""
        keys = tuple(_key(_without_beam(response_id + suffix)) for suffix in ("", *_FIRST_PROMPT))
        found = self.own(keys) or await self._membership.ask_fleet(m.GetTrace(keys))
        return msgspec.json.decode(found.data) | {"id": response_id} if isinstance(found, m.Blob) else None

    async def recent(self) -> list[Trace]:
        """Returns the latest traces, newest first: of all replicas, or only of this one if the fleet is silent."""
        found = await self._membership.ask_fleet(m.GetRecent())
        blobs = (found if isinstance(found, m.Recent) else self.own_recent()).traces
        traces = [msgspec.json.decode(blob, type=Trace) for blob in blobs]
        return sorted(traces, key=lambda trace: -trace.arrived_at)[:_LISTED]

    def own(self, keys: Iterable[str]) -> m.Blob | None:
        return next((m.Blob(msgspec.json.encode(self._recent[key])) for key in keys if key in self._recent), None)

    def own_recent(self) -> m.Recent:
        return m.Recent([msgspec.json.encode(trace) for trace in islice(reversed(self._recent.values()), _LISTED)])

    async def _push_all(self) -> None:
        """Sends the queued traces to the fleet in batches. A batch that fails is not sent again."""
        while self._unpushed:
            await asyncio.sleep(_PUSH_PERIOD_S)
            traces = {key: self._unpushed.pop(key) for key in list(islice(self._unpushed, _PUSHED_AT_ONCE))}
            with suppress(CallError):
                await self._membership.tell_fleet(m.PutTraces({i: msgspec.json.encode(t) for i, t in traces.items()}))
