"""Waits for running workers and connectors to die, and for draining workers to finish."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress

from ray_epd.actors.control import events as e
from ray_epd.actors.control.state import State
from ray_epd.actors.control.supervisor import liveness
from ray_epd.actors.control.supervisor.launcher import Launcher
from ray_epd.actors.control.supervisor.writer import Writer
from ray_epd.actors.worker.spec import LOST_A_RANK
from ray_epd.connectors import messages as m
from ray_epd.connectors.rpc.wire import CallError, dial

AskProxies = Callable[[m.Message, float | None], Awaitable[list[object]]]  # `Registry.ask_proxies`
_RETRY_S = 0.25
_FIRST_CAUSE_S = 1.5  # the wait for the rank that failed first, whose cause an operator wants to see


class Watcher:
    def __init__(self, writer: Writer, launcher: Launcher, ask_proxies: AskProxies) -> None:
        self._writer, self._launcher, self._ask_proxies = writer, launcher, ask_proxies

    async def watch(self, worker: str) -> None:
        """A gang has died as soon as one rank has, since the others would hang in their collectives."""
        members = self._writer.state.workers[worker].members
        async with asyncio.TaskGroup() as tasks:
            deaths = [tasks.create_task(self._death(worker, rank, member)) for rank, member in enumerate(members)]
            death = await next(asyncio.as_completed(deaths))
            for task in deaths:
                task.cancel()
        self._writer.send(death)

    async def _death(self, worker: str, rank: int, member: m.Member) -> e.WorkerDied:
        assert member.address is not None
        cause = await liveness.until_dead(member.address, reports_crashes=True) or await self._cause(member.id)
        if cause == LOST_A_RANK:
            await asyncio.sleep(_FIRST_CAUSE_S)
        return e.WorkerDied(worker, cause, rank)

    async def watch_pool(self, node: str) -> None:
        pool = self._writer.state.status.pools[node].info
        assert pool is not None
        self._writer.send(e.PoolDied(pool.id, await liveness.until_dead(pool.address) or await self._cause(pool.id)))

    async def drain(self, worker: str) -> None:
        """Reports when nothing needs a draining worker any more. The reconciler says how long that may take.

        The proxies are asked first, since one may have chosen the worker for a stage that has not begun. Then the
        worker itself is asked, since it may serve a proxy that we cannot reach.
        """
        members = self._writer.state.workers[worker].members
        await self._writer.until(_proxies_are_linked)
        for member in members:
            await self._until_idle(member)
        self._writer.send(e.Drained(worker))

    async def _until_idle(self, member: m.Member) -> None:
        assert member.address is not None
        while True:
            answers = await self._ask_proxies(m.Drain(member.id), None)
            # If one is missing, that proxy is reconnecting, or will soon count as dead.
            if sum(answer is None for answer in answers) >= len(self._writer.state.serving_proxies):
                with suppress(CallError), closing(await dial(member.address, watched=False)) as link:
                    await link.call(m.Drain(member.id), timeout=None)
                    return
            await asyncio.sleep(_RETRY_S)

    async def _cause(self, actor: str) -> str:
        return await self._launcher.cause_of_death(actor) or "its process has ended"


def _proxies_are_linked(state: State) -> bool:
    """Until a proxy connects to a new fleet, it routes by the old one's list, and cannot be told of a drain."""
    return all(proxy.is_linked for proxy in state.status.proxies.values() if proxy.report.phase == "serving")
