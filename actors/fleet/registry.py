"""What the fleet tells the proxies: who is serving, and what the other proxies have seen."""

import asyncio
from contextlib import suppress

from ray_epd.actors.fleet.ended_traces import EndedTraces
from ray_epd.actors.fleet.quotas import FleetQuotas
from ray_epd.connectors import messages as m
from ray_epd.connectors.alias_table import AliasTable
from ray_epd.connectors.rpc.broadcast import Broadcast
from ray_epd.connectors.rpc.wire import ASK_TIMEOUT_S, Caller, CallError, Link, UnknownMessageError

_ALIASES_KEPT = 10_000  # how many recent aliases are kept, for proxies that were disconnected when they were sent
# A client may reuse a request id. If a stored trace matches, the proxies get only this long to report a later request
# with that id.
_LATER_TRACE_WAIT_S = 0.25
# The timeout for each proxy's bottleneck verdict. It is shorter than the asking proxy's own, so that one stalled proxy
# does not hide the others' answers.
_VERDICT_WAIT_S = 0.4


class Registry:
    """The fleet's links to the proxies."""

    def __init__(self) -> None:
        self.members = m.Members()  # as last announced
        self._proxies: dict[Link, None] = {}  # in order, so that the simulation replays
        self._changed = Broadcast()
        self._traces = EndedTraces()
        self._aliases = AliasTable(_ALIASES_KEPT)
        self._quotas = FleetQuotas()

    def announce(self, members: m.Members) -> None:
        """Sends each proxy this list of members, if it has changed."""
        if members != self.members:
            self.members = members
            self._changed.notify()

    def close(self) -> None:
        for proxy in list(self._proxies):
            proxy.close()

    async def ask_proxies(self, message: m.Message, timeout: float | None = ASK_TIMEOUT_S) -> list[object]:
        """Calls every proxy. Returns their answers, with an exception in place of each that failed or came late."""
        return await asyncio.gather(*(proxy.call(message, timeout) for proxy in self._proxies), return_exceptions=True)

    async def _first_answer(self, message: m.Message) -> m.Message | None:
        """Calls every proxy, and returns the first answer that is not empty, without waiting for a stalled proxy."""
        asked = [asyncio.ensure_future(proxy.call(message, ASK_TIMEOUT_S)) for proxy in self._proxies]
        try:
            for call in asyncio.as_completed(asked):
                with suppress(CallError):
                    if answer := await call:
                        return answer
        finally:
            for call in asked:
                call.cancel()
        return None

    async def handle(self, message: m.Message, caller: Caller) -> m.Message | None:
        match message:
            case m.Watch():
                self._proxies[caller.link] = None
                if self._aliases.meanings:
                    caller.link.open(m.MediaAliases(dict(self._aliases.meanings)))  # the call ends by itself
                try:
                    while True:
                        caller.reply(self.members)
                        await self._changed.wait()
                finally:
                    self._proxies.pop(caller.link, None)
            case m.PutTraces(traces=traces):
                self._traces.put(traces)
            case m.GetTrace(ids=beginnings):
                # We have the traces of requests that have ended. Only its proxy has that of a running one.
                ended = self._traces.find(beginnings)
                wait = _LATER_TRACE_WAIT_S if ended else ASK_TIMEOUT_S
                return m.Recent(ended + await self._traces_of_proxies(message, wait))
            case m.FindMedia():
                return await self._first_answer(message)
            case m.MediaAliases(items=items):
                self._aliases.merge(items)
                await self.ask_proxies(message)
            case m.GetRecent(tenant=tenant):
                of_proxies = await self._traces_of_proxies(message)
                return m.Recent(message.candidates(self._traces.of_tenant(tenant)) + of_proxies)
            case m.GetEnded(count=count):
                return m.Recent(self._traces.newest(count))
            case m.GetStatus():
                answers = await self.ask_proxies(message, _VERDICT_WAIT_S)
                return m.LastVerdicts([one for a in answers if isinstance(a, m.LastVerdicts) for one in a.encoded])
            case m.GetSent():
                answers = await self.ask_proxies(message)
                return m.SentLately([sent for a in answers if isinstance(a, m.SentLately) for sent in a.requests])
            case m.TokensSpent():
                levels = self._quotas.add(message, asyncio.get_running_loop().time())
                return m.TokensLeft(levels, max(1, len(self._proxies)))
            case m.GetTenantUses():
                answers = await self.ask_proxies(message, _VERDICT_WAIT_S)
                return m.TenantUses.total(answer for answer in answers if isinstance(answer, m.TenantUses))
            case m.GetMetrics():
                answers = await self.ask_proxies(message)
                return m.Metrics([family for a in answers if isinstance(a, m.Metrics) for family in a.families])
            case _:
                raise UnknownMessageError(message)
        return None

    async def _traces_of_proxies(self, message: m.Message, timeout: float = ASK_TIMEOUT_S) -> list[bytes]:
        answers = await self.ask_proxies(message, timeout)
        return [trace for answer in answers if isinstance(answer, m.Recent) for trace in answer.traces]
