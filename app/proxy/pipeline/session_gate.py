"""Follows each request as a turn of its session, and holds sessions back while there is no memory for them all.

Without this, too many sessions would all wait a little for a device, and evict each other's histories. So while
sessions are most of the traffic, a turn waits here, before it has taken anything, in two cases:

- no worker's KV cache has room for it, beside the streams that run there;
- its history is in no cache and would take too long to compute, and the active sessions already fill all caches.

Tenants take turns, and one with less than an equal share of the active sessions' tokens is not held in the second case.
Within a tenant the most urgent priority goes first. Then come the turns that can still meet their TTFT target, smallest
first, and then the late ones, oldest first. A turn that has waited for `LONGEST_HOLD_S` goes on in any case.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from math import inf

from ray_epd.app.proxy.observe.trace import Trace
from ray_epd.app.proxy.pipeline.deadline import Deadline, Origin
from ray_epd.app.proxy.routing.cost import Costs
from ray_epd.app.proxy.routing.load import FleetView
from ray_epd.app.proxy.routing.route import Demand, Route, SessionTurn
from ray_epd.app.proxy.routing.sessions import Session, Sessions
from ray_epd.app.proxy.routing.snapshot import Snapshot

LONGEST_HOLD_S = 60.0
_RECHECK_S = 0.05  # nothing tells us when other proxies' streams end
_BOOKING_S = 0.001  # for a turn that has been let in to book its worker, before the next is looked at


@dataclass
class OpenTurn:
    sessions: Sessions
    session: Session

    def for_routing(self) -> SessionTurn | None:
        sessions, session = self.sessions, self.session
        is_known = session.turns > 1 or sessions.dominate
        return SessionTurn(session.worker, sessions.dominate, sessions.active_tokens) if is_known else None

    def routed(self, route: Route) -> None:
        self.sessions.place(self.session, route.decode.member.id)


@dataclass(eq=False)
class _HeldTurn:
    demand: Demand
    origin: Origin
    since: float
    start_by: float  # to meet its TTFT target
    is_cold: bool
    granted: asyncio.Future[None]


class SessionGate:
    def __init__(self, view: FleetView) -> None:
        self._view = view
        self._held: list[_HeldTurn] = []  # oldest first
        self._served_at: dict[str, float] = {}  # when each tenant last had a turn let in
        self._recheck: asyncio.TimerHandle | None = None

    @asynccontextmanager
    async def admitted(
        self, demand: Demand, origin: Origin, deadline: Deadline, trace: Trace
    ) -> AsyncIterator[OpenTurn]:
        """Finds the request's session, and waits until the turn may run."""
        clock, sessions, fleet = asyncio.get_running_loop().time, self._view.sessions, self._view.snapshot()
        if trace.session:
            sessions.rejoin(trace.session)
        else:
            spec = fleet.cache_spec
            hashes, unit = (demand.hashes(spec.hashing), spec.hashing.unit) if spec else ((), 1)
            trace.session = sessions.begin_turn(demand.tokens, hashes, unit, origin.session, clock(), origin.tenant)
        turn = OpenTurn(sessions, trace.session)
        try:
            if sessions.dominate and (
                self._held or not _has_room(demand, fleet) or self._is_crowded(demand, origin, fleet)
            ):
                began = clock()
                try:
                    await self._wait(replace(demand, turn=turn.for_routing()), origin, deadline, fleet)
                finally:
                    trace.held_ms = max(trace.held_ms, round((clock() - began) * 1000, 1))
            yield turn
        finally:
            if trace.route.decode:
                sessions.place(turn.session, trace.route.decode)
            sessions.end_turn(turn.session, clock())

    async def _wait(self, demand: Demand, origin: Origin, deadline: Deadline, fleet: Snapshot) -> None:
        loop, costs = asyncio.get_running_loop(), Costs(demand, fleet)
        plans = [costs.best([worker]) for worker in fleet.generators]
        work_s = min((plan.work for plan in plans), default=0.0)
        is_cold = 2 * max((plan.cached for plan in plans), default=0) < demand.tokens
        held = _HeldTurn(
            demand, origin, loop.time(), loop.time() + deadline.left - work_s, is_cold, loop.create_future()
        )
        self._held.append(held)
        try:
            self._admit()
            await held.granted
        finally:
            if held in self._held:
                self._held.remove(held)

    def _admit(self) -> None:
        """Lets the next turn in, if one may go, and comes back for as long as others wait."""
        loop, fleet = asyncio.get_running_loop(), self._view.snapshot()
        if self._recheck:
            self._recheck.cancel()
        self._view.sessions.expire(loop.time())
        if chosen := self._next(loop.time(), fleet):
            self._held.remove(chosen)
            self._served_at[chosen.origin.tenant] = loop.time()
            if not chosen.granted.done():
                chosen.granted.set_result(None)
        self._recheck = loop.call_later(_BOOKING_S if chosen else _RECHECK_S, self._admit) if self._held else None

    def _next(self, now: float, fleet: Snapshot) -> _HeldTurn | None:
        if not self._held or now >= self._held[0].since + LONGEST_HOLD_S:
            return next(iter(self._held), None)

        def rank(held: _HeldTurn) -> tuple[float, int, bool, float]:
            is_late, origin = now > held.start_by, held.origin
            return (
                self._served_at.get(origin.tenant, -inf),
                origin.priority,
                is_late,
                held.since if is_late else held.demand.tokens,
            )

        for held in sorted(self._held, key=rank):
            if not (now > held.start_by and held.is_cold and self._is_crowded(held.demand, held.origin, fleet)):
                return held if _has_room(held.demand, fleet) else None
        return None

    def _is_crowded(self, demand: Demand, origin: Origin, fleet: Snapshot) -> bool:
        """Whether the active sessions, with this one, are more than the caches keep, and its tenant has its share."""
        by_tenant = self._view.sessions.tenants_tokens
        active, own = by_tenant.total(), by_tenant[origin.tenant]
        return own > 0 and own * len(by_tenant) >= active and active + demand.tokens > fleet.cache_tokens


def _has_room(demand: Demand, fleet: Snapshot) -> bool:
    return not fleet.generators or any(worker.has_room_for(demand.tokens) for worker in fleet.generators)
