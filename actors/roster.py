"""What the fleet tells the proxies: who is serving, and the traces of recent requests."""

import asyncio
from collections import OrderedDict

from ray_epd.connectors import messages as m
from ray_epd.connectors.wire import Caller

_TRACES_KEPT = 10_000


class Roster:
    def __init__(self) -> None:
        self.workers: dict[str, m.Member] = {}
        self.connectors: dict[str, m.Connector] = {}  # by node
        self.started = False
        self.first_proxy: asyncio.Future[str | None] = asyncio.get_running_loop().create_future()
        self._changed = asyncio.Event()
        self._traces: OrderedDict[str, bytes] = OrderedDict()

    def members(self) -> m.Members:
        return m.Members(tuple(self.workers.values()), tuple(self.connectors.values()), self.started)

    def announce(self) -> None:
        """Call after each change."""
        self._changed.set()
        self._changed = asyncio.Event()

    async def changed(self) -> None:
        await self._changed.wait()

    async def handle(self, message: m.Message, caller: Caller) -> m.Message | None:
        match message:
            case m.Watch():
                while True:
                    caller.reply(self.members())
                    await self.changed()
            case m.ProxyStarted(error=error) if not self.first_proxy.done():
                self.first_proxy.set_result(error)
            case m.PutTraces(traces=traces):
                self._traces.update(traces)
                while len(self._traces) > _TRACES_KEPT:
                    self._traces.popitem(last=False)
            case m.GetTrace(ids=ids):
                return next((m.Blob(self._traces[i]) for i in ids if i in self._traces), None)
        return None
