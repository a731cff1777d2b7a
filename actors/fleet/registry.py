"""What the fleet tells the proxies: who is serving, and what the other proxies have seen."""

import asyncio
from collections import OrderedDict
from contextlib import suppress

from ray_epd.configs.schema import Role
from ray_epd.connectors import messages as m
from ray_epd.connectors.rpc.wire import ASK_TIMEOUT_S, Caller, CallError, Link, UnknownMessageError

_TRACES_KEPT = 10_000
_TRACE_BYTES_KEPT = 64 << 20


class Roster:
    """The fleet's list of its actors, and its links to the proxies. Whoever changes the list calls `announce`."""

    def __init__(self) -> None:
        self.workers: dict[str, m.Member] = {}
        self.connectors: dict[str, m.ConnectorInfo] = {}  # by node
        self.started = self.relabels = self.guarded = False  # see `m.Members`
        self.wanted: dict[Role, int] = {}
        self._proxies: set[Link] = set()
        # Set by the first proxy that has tried to start: to its error, or to None if it can serve.
        self.first_proxy: asyncio.Future[str | None] = asyncio.get_running_loop().create_future()
        self._changed = asyncio.Event()
        self._traces: OrderedDict[str, bytes] = OrderedDict()
        self._trace_bytes = 0

    def members(self) -> m.Members:
        workers, connectors = tuple(self.workers.values()), tuple(self.connectors.values())
        return m.Members(
            workers=workers,
            connectors=connectors,
            started=self.started,
            wanted=self.wanted,
            relabels=self.relabels,
            guarded=self.guarded,
        )

    def announce(self) -> None:
        """Wakes all that wait in `changed`, which sends each proxy the new list."""
        self._changed.set()
        self._changed = asyncio.Event()

    async def changed(self) -> None:
        await self._changed.wait()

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
                self._proxies.add(caller.link)
                try:
                    while True:
                        caller.reply(self.members())
                        await self.changed()
                finally:
                    self._proxies.discard(caller.link)
            case m.ProxyStarted(error=error):
                if not self.first_proxy.done():
                    self.first_proxy.set_result(error)
            case m.PutTraces(traces=traces):
                self._keep(traces)
            case m.GetTrace(ids=ids):
                # We have the traces of requests that have ended. Only its proxy has that of a running one.
                ended = next((m.Blob(self._traces[i]) for i in ids if i in self._traces), None)
                return ended or next((a for a in await self.ask_proxies(message) if isinstance(a, m.Blob)), None)
            case m.FindMedia():
                return await self._first_answer(message)
            case m.GetRecent():
                answers = await self.ask_proxies(message)
                return m.Recent([trace for a in answers if isinstance(a, m.Recent) for trace in a.traces])
            case m.GetMetrics():
                answers = await self.ask_proxies(message)
                return m.Metrics([family for a in answers if isinstance(a, m.Metrics) for family in a.families])
            case _:
                raise UnknownMessageError(message)
        return None

    def _keep(self, traces: dict[str, bytes]) -> None:
        """Stores these traces, and drops the oldest beyond the limits."""
        for key, trace in traces.items():
            self._trace_bytes += len(trace) - len(self._traces.pop(key, b""))
            self._traces[key] = trace
        while len(self._traces) > _TRACES_KEPT or self._trace_bytes > _TRACE_BYTES_KEPT:
            self._trace_bytes -= len(self._traces.popitem(last=False)[1])
