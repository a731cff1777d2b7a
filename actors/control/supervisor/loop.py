"""The fleet's loop: it applies the reconciler's decisions, keeps time, and runs a task for each chore that is due."""

import asyncio
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any, NoReturn

from ray_epd.actors.control import events as e
from ray_epd.actors.control.reconciler import reconcile
from ray_epd.actors.control.store import StateStore
from ray_epd.actors.control.supervisor import chores
from ray_epd.actors.control.supervisor.chores import Chore
from ray_epd.actors.control.supervisor.launcher import Launcher
from ray_epd.actors.control.supervisor.saver import Saver
from ray_epd.actors.control.supervisor.startup import Startup
from ray_epd.actors.control.supervisor.watching import AskProxies, Watcher
from ray_epd.actors.control.supervisor.writer import Writer
from ray_epd.configs.errors import DeploymentError

_TICK_S = 1.0
_SWEEP_S = 30.0
_STALL_TICKS = 3  # if Ray has not answered for longer, the clock stops, and the proxies hear of changes unsaved
_SILENCE_TICKS = 10  # and after so many, the status says so


class Supervisor:
    def __init__(
        self, writer: Writer, saver: Saver, store: StateStore, launcher: Launcher, ask_proxies: AskProxies
    ) -> None:
        self._writer, self._saver, self._store, self._launcher = writer, saver, store, launcher
        self._startup, self._watcher = Startup(writer, saver, launcher), Watcher(writer, launcher, ask_proxies)
        self._unanswered_ticks = 0

    async def run(self) -> None:
        """Ends only by raising an ExceptionGroup, which holds a SupersededError if another fleet has taken over."""
        async with asyncio.TaskGroup() as tasks:
            for loop in (self._saver.run(), self._decide(tasks), self._tick(), self._survey(), self._sweep()):
                tasks.create_task(loop)

    async def _decide(self, tasks: asyncio.TaskGroup) -> NoReturn:
        """A chore's task stays listed after it has ended, so that it runs only once."""
        writer, running = self._writer, dict[Chore, asyncio.Task[None]]()
        while True:
            while decisions := reconcile(writer.state):
                goal = writer.state.goal
                for decision in decisions:
                    writer.send(decision)
                    if (writer.state.goal and writer.state.goal.number) != (goal and goal.number):
                        break  # it has ended an update, so the other decisions are out of date
            due = dict.fromkeys(chores.due(writer.state))
            for chore in [chore for chore in running if chore not in due]:
                running.pop(chore).cancel()
            for chore in [chore for chore in due if chore not in running]:
                running[chore] = tasks.create_task(self._do(chore))
            await writer.changed()

    async def _do(self, chore: Chore) -> None:
        if chore in chores.due(self._writer.state):  # the state may have changed before this task's first turn
            await self._work(chore)

    def _work(self, chore: Chore) -> Coroutine[Any, Any, None]:
        match chore.kind:
            case "step":
                return self._startup.take_step(chore.actor)
            case "check":
                return self._startup.check()
            case "choose transport":
                return self._startup.choose_transport()
            case "start pool":
                return self._startup.start_pool(str(chore.detail))
            case "watch":
                return self._watcher.watch(chore.actor)
            case "watch pool":
                return self._watcher.watch_pool(str(chore.detail))
            case "drain":
                return self._watcher.drain(chore.actor)
            case "relabel":
                return self._relabel(chore.actor)
            case "kill":
                return self._kill(chore.actor)

    async def _relabel(self, worker: str) -> None:
        with suppress(DeploymentError):  # it has died, which its watcher reports
            for member in self._writer.state.workers[worker].members:
                await self._launcher.relabel(member.id, member.role)

    async def _kill(self, actor: str) -> None:
        await self._saver.saved()
        await self._launcher.remove(actor)
        self._writer.send(e.ActorKilled(actor))

    async def _tick(self) -> NoReturn:
        while True:
            await asyncio.sleep(_TICK_S)
            self._unanswered_ticks += 1
            is_stalled = self._unanswered_ticks > _STALL_TICKS
            self._writer.send(e.Ticked(0.0 if is_stalled else _TICK_S, self._unanswered_ticks > _SILENCE_TICKS))
            if is_stalled:
                self._saver.announce_unsaved()

    async def _survey(self) -> NoReturn:
        while True:
            self._writer.send(e.Surveyed(await self._launcher.survey()))
            await self._saver.saved()
            await self._store.confirm()
            self._unanswered_ticks = 0
            await asyncio.sleep(_TICK_S)

    async def _sweep(self) -> NoReturn:
        """Kills the actors that the state does not list. A superseded fleet may have created one at its last moment."""
        pause_s = _TICK_S  # short at first, since that moment comes soon after the take-over
        while True:
            found = await self._launcher.actors()
            await self._store.confirm()  # so none of them is a later fleet's
            members, status = self._writer.state.members, self._writer.state.status
            known = {*members, *(pool.id for pool in status.pools.values()), *status.removing}
            for actor in [actor for actor in found if actor not in known]:
                await self._launcher.remove(actor)
            await asyncio.sleep(pause_s)
            pause_s = min(2 * pause_s, _SWEEP_S)
