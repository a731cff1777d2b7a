"""Keeps the traces of recent requests, and finds them on any proxy replica, by a response's id or by a search.

Requests that were *turned away* (refused, or ended before they had a sequence) cost their sender next to nothing. They
have a separate store and a limited share of the list in /epd/requests, so that a flood of them evicts no other trace.

Each request has a trace of its own, even if its client repeats an id, and belongs to the API key that sent it.
"""

import asyncio
import hashlib
import re
from collections import OrderedDict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import msgspec

from ray_epd.actors.fleet import trace_keys
from ray_epd.app.proxy.observe.trace import Trace
from ray_epd.app.proxy.routing.membership import Membership
from ray_epd.connectors import messages as m
from ray_epd.connectors.rpc.wire import CallError

_KEPT = 10_000  # traces, of a few KB at most each
_LISTED = 200  # traces in /epd/requests
_TURNED_AWAY_KEPT = 1000
_TURNED_AWAY_LISTED = 50  # the most turned-away traces in that list, except in a search
_MAX_ID_CHARS = 100
_MAX_SEARCH_CHARS = 64  # below `_MAX_ID_CHARS`, so that a search for a long id still matches the truncated id
_MAX_ERROR_CHARS = 500
_ENDED_WAIT_S = 0.5  # how long to wait for the control plane, since the status must not hang on it
# How long to wait for the control plane to find a later request with the same id, if this replica already has a match.
_LATER_TRACE_WAIT_S = 0.5
_PUSH_PERIOD_S = 0.05
_PUSHED_AT_ONCE = 500
# On some routes, vLLM names an engine request by the response's id plus the prompt's number.
_FIRST_PROMPT = ("-0", "_0")
_BEAM = re.compile(r"-[0-9a-f]{16}-beam-\d+$")


@dataclass(frozen=True)
class Listing:
    traces: list[Trace]  # the newest first
    partial: bool = False  # the control plane did not answer, so these are only one replica's


def _without_beam(request_id: str) -> str:
    """Strips the suffix with which a beam search names its engine request for each beam of each step."""
    return _BEAM.sub("", request_id)


def _name(request_id: str) -> str:
    """Returns a name of fixed size, since a client may choose the id and make it as long as it likes."""
    return hashlib.sha256(request_id.encode(errors="replace")).hexdigest()[:32]


def _name_of_header(request_id: str) -> str:
    """Returns the name for a request that has only an X-Request-Id. It cannot collide with a response's name."""
    return f"header-{_name(request_id)}"


def _names_of(response_id: str) -> list[str]:
    """The names under which the trace of a response may be stored, the likeliest first."""
    # vLLM always appends the prompt's number to a completion's id, so the response `cmpl-a` is stored as `cmpl-a-0`.
    # The bare id is tried last, or a search for a response named `cmpl-a-0` would find the trace of `cmpl-a`.
    suffixes = (*_FIRST_PROMPT, "") if response_id.startswith("cmpl-") else ("", *_FIRST_PROMPT)
    return [*(_name(_without_beam(response_id + suffix)) for suffix in suffixes), _name_of_header(response_id)]


def _encoded(trace: Trace) -> bytes:
    """The trace as it travels between the proxies and the fleet: the fields that a route shows, and its key."""
    return msgspec.json.encode(msgspec.structs.asdict(trace) | {"key": trace.key})


def _decoded(blob: bytes) -> Trace:
    fields = msgspec.json.decode(blob)
    trace = msgspec.convert(fields, Trace)
    trace.key = fields.get("key", "")
    return trace


def _shown(request_id: str) -> str:
    return request_id[:_MAX_ID_CHARS].encode(errors="replace").decode()


def _is_turned_away(trace: Trace) -> bool:
    return trace.outcome == "refused" or not trace.sequences


def _matching(traces: Iterable[Trace], query: m.GetRecent) -> Iterable[Trace]:
    text, outcome = query.text, query.outcome
    readable = (trace for trace in traces if trace_keys.belongs_to(trace.key, query.tenant))
    return (trace for trace in readable if outcome in ("", trace.outcome) and (not text or trace.mentions(text)))


def _turned_away_listed(query: m.GetRecent) -> int:
    return _LISTED if query.text or query.outcome else _TURNED_AWAY_LISTED


def _is_nearer_to_the_response(engine_id: str, known: str) -> bool:
    """Whether a trace that is stored under the id `known` should move to `engine_id`.

    A trace is first stored under the id of whichever engine request starts first. That may be any of the prompts, or an
    earlier step with a longer id, such as detecting the language. But `find` tries only the response's id and the id of
    its first prompt, so the trace moves when such an id appears.
    """
    return engine_id.endswith(_FIRST_PROMPT) or known.startswith(engine_id + "-")


def _keep(store: OrderedDict[str, Trace], trace: Trace, most: int = _KEPT) -> None:
    """Stores the trace as the newest, and drops the oldest if the store is full."""
    store[trace.key] = trace
    store.move_to_end(trace.key)
    if len(store) > most:
        store.popitem(last=False)


class Traces:
    """One proxy replica's recent traces. Finished ones also go to the fleet, so that they outlive the replica."""

    def __init__(self, membership: Membership) -> None:
        self._membership = membership
        self._recent: OrderedDict[str, Trace] = OrderedDict()
        self._turned_away: OrderedDict[str, Trace] = OrderedDict()  # these do not go to the fleet
        self._unpushed: OrderedDict[str, Trace] = OrderedDict()
        self._push: asyncio.Task[None] | None = None

    def add(self, engine_id: str, trace: Trace, prompt_tokens: int) -> None:
        """Counts a starting sequence into the trace. The trace is stored once, however many sequences it has."""
        if trace.outcome != "running":  # vLLM's handler may go on after its client has left
            return
        engine_id = _without_beam(engine_id)
        if not trace.sequences:
            trace.prepared_ms = trace.now_ms()
        if not trace.sequences or _is_nearer_to_the_response(engine_id, trace.id):
            self._forget(trace)
            trace.id, trace.key = _shown(engine_id), trace_keys.new(_name(engine_id), trace.tenant, trace.arrived_at)
            _keep(self._recent, trace)
        trace.sequences, trace.end_ms = trace.sequences + 1, None
        trace.prompt_tokens += prompt_tokens

    def add_unstarted(self, request_id: str, trace: Trace) -> None:
        """Stores the trace of a request that has ended without a sequence, under its X-Request-Id."""
        trace.id, trace.end_ms = _shown(request_id), trace.now_ms()
        trace.key = trace_keys.new(_name_of_header(request_id), trace.tenant, trace.arrived_at)
        self.share(trace)

    def _forget(self, trace: Trace) -> None:
        self._recent.pop(trace.key, None)

    def share(self, trace: Trace) -> None:
        """Queues the trace to be sent to the fleet, unless it was turned away. Call once, when it has an outcome.

        Until the trace arrives, the fleet finds it by asking the proxies.
        """
        trace.error = trace.error and trace.error[:_MAX_ERROR_CHARS]
        if _is_turned_away(trace):
            self._forget(trace)
            _keep(self._turned_away, trace, _TURNED_AWAY_KEPT)
            return
        _keep(self._unpushed, trace)
        if self._push is None or self._push.done():
            self._push = asyncio.create_task(self._push_all())

    async def find(self, response_id: str, tenant: str = "", *, own_only: bool = False) -> dict[str, Any] | None:
        """Returns the trace of the latest request on any replica whose response had this id, or None.

        `tenant` is the caller. Its own requests are preferred, and with `own_only` no others are searched.
        """
        whose = [tenant] if own_only else [tenant, None]
        beginnings = tuple(trace_keys.beginning(name, owner) for owner in whose for name in _names_of(response_id))
        ours, of_others = self.own(beginnings).traces, list[bytes]()
        with suppress(TimeoutError):
            async with asyncio.timeout(_LATER_TRACE_WAIT_S if ours else None):
                if isinstance(answer := await self._membership.ask_fleet(m.GetTrace(beginnings)), m.Recent):
                    of_others = answer.traces
        found = {trace.key: trace for trace in map(_decoded, ours + of_others)}
        key = trace_keys.best(found, beginnings)
        return msgspec.json.decode(msgspec.json.encode(found[key])) | {"id": response_id} if key else None

    async def recent(self, text: str = "", outcome: str = "", tenant: str | None = None) -> Listing:
        """Returns the latest traces of all replicas: everyone's, or those of `tenant`.

        With `text` or `outcome`, it returns the latest matches among all stored traces.
        """
        query = m.GetRecent(text[:_MAX_SEARCH_CHARS], outcome, tenant)
        found = await self._membership.ask_fleet(query)
        blobs = (found if isinstance(found, m.Recent) else self.own_recent(query)).traces
        distinct = {trace.key: trace for trace in map(_decoded, blobs)}  # the fleet and a proxy may both have it
        traces = sorted(_matching(distinct.values(), query), key=lambda trace: -trace.arrived_at)
        surplus = {id(trace) for trace in islice(filter(_is_turned_away, traces), _turned_away_listed(query), None)}
        listed = [trace for trace in traces if id(trace) not in surplus]
        return Listing(listed[:_LISTED], partial=not isinstance(found, m.Recent))

    async def ended(self) -> Listing:
        """Returns the traces of the most recently ended requests on all replicas, except those turned away."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_ENDED_WAIT_S):
                if isinstance(found := await self._membership.ask_fleet(m.GetEnded(_LISTED)), m.Recent):
                    return Listing([msgspec.json.decode(blob, type=Trace) for blob in found.traces])
        ours = (trace for trace in reversed(self._recent.values()) if trace.outcome != "running")
        return Listing(list(islice(ours, _LISTED)), partial=True)

    def own(self, beginnings: tuple[str, ...]) -> m.Recent:
        """Returns this replica's best match for `find`, if it has any."""
        key = trace_keys.best(chain(self._recent, self._turned_away), beginnings)
        return m.Recent([_encoded(self._recent.get(key) or self._turned_away[key])] if key else [])

    def own_recent(self, query: m.GetRecent) -> m.Recent:
        started = islice(_matching(reversed(self._recent.values()), query), _LISTED)
        turned_away = islice(_matching(reversed(self._turned_away.values()), query), _turned_away_listed(query))
        return m.Recent([_encoded(trace) for trace in (*started, *turned_away)])

    async def _push_all(self) -> None:
        """Sends the queued traces to the fleet in batches. A batch that fails is not sent again."""
        while self._unpushed:
            await asyncio.sleep(_PUSH_PERIOD_S)
            traces = {key: self._unpushed.pop(key) for key in list(islice(self._unpushed, _PUSHED_AT_ONCE))}
            with suppress(CallError):
                await self._membership.tell_fleet(m.PutTraces({key: _encoded(trace) for key, trace in traces.items()}))
