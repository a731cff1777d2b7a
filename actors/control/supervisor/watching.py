"""Waits for running workers and connectors to die, and for draining workers to finish."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress

from ray_epd.actors.control import events as e
from ray_epd.actors.control.state import State
from ray_epd.actors.control.supervisor import liveness
from ray_epd.actors.control.supervisor.launcher import Launcher
from ray_epd.actors.control.supervisor.writer import Writer
from ray_epd.connectors import messages as m
from ray_epd.connectors.rpc.wire import CallError, dial

AskProxies = Callable[[m.Message, float | None], Awaitable[list[object]]]  # `Registry.ask_proxies`
_RETRY_S = 0.25


class Watcher:
    def __init__(self, writer: Writer, launcher: Launcher, ask_proxies: AskProxies) -> None:
        self._writer, self._launcher, self._ask_proxies = writer, launcher, ask_proxies

    async def watch(self, worker: str) -> None:
        address = self._writer.state.workers[worker].member.address
        assert address is not None
        cause = await liveness.until_dead(address, reports_crashes=True) or await self._cause(worker)
        self._writer.send(e.WorkerDied(worker, cause))

    async def watch_pool(self, node: str) -> None:
        pool = self._writer.state.status.pools[node].info
        assert pool is not None
        self._writer.send(e.PoolDied(pool.id, await liveness.until_dead(pool.address) or await self._cause(pool.id)))

    async def drain(self, worker: str) -> None:
        """Reports when nothing needs a draining worker any more. The reconciler says how long that may take.

        The proxies are asked first, since one may have chosen the worker for a stage that has not begun. Then the
        worker itself is asked, since it may serve a proxy that we cannot reach.
        """
        address = self._writer.state.workers[worker].member.address
        assert address is not None
        await self._writer.until(_proxies_are_linked)
        while True:
            answers = await self._ask_proxies(m.Drain(worker), None)
            # If one is missing, that proxy is reconnecting, or will soon count as dead.
            if sum(answer is None for answer in answers) >= len(self._writer.state.serving_proxies):
                with suppress(CallError), closing(await dial(address, watched=False)) as link:
                    await link.call(m.Drain(worker), timeout=None)
                    return self._writer.send(e.Drained(worker))
            await asyncio.sleep(_RETRY_S)

    async def _cause(self, actor: str) -> str:
        return await self._launcher.cause_of_death(actor) or "its process has ended"


def _proxies_are_linked(state: State) -> bool:
    """Until a proxy connects to a new fleet, it routes by the old one's list, and cannot be told of a drain."""
    return all(proxy.is_linked for proxy in state.status.proxies.values() if proxy.report.phase == "serving")
