"""Keeps the workers at their wanted numbers: replaces those that fail, and adds, relabels or dismisses on request."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import Any, NoReturn

from ray_epd.actors.fleet import scaling
from ray_epd.actors.fleet.lifecycle import Launcher
from ray_epd.actors.fleet.registry import Roster
from ray_epd.configs.errors import DeploymentError
from ray_epd.configs.schema import Role
from ray_epd.connectors import messages as m
from ray_epd.connectors.rpc.wire import CallError, dial

logger = logging.getLogger(__name__)

_CHECK_PERIOD_S = 1.0
_FIRST_BACKOFF_S = 1.0
_LONGEST_BACKOFF_S = 60.0
_DRAIN_LIMIT_S = 300.0  # what is still running then resumes on other workers


@dataclass
class _Slot:
    """A place for one wanted worker. Its `keeper` task puts a new worker there whenever the current one fails."""

    role: Role
    worker: str
    keeper: asyncio.Task[Any] = field(init=False)


class Crew:
    def __init__(
        self,
        launcher: Launcher,
        roster: Roster,
        start: Callable[[str], Awaitable[None]],
        spawn: Callable[[Coroutine[Any, Any, Any]], asyncio.Task[Any]],
    ) -> None:
        """Takes over the workers in the roster."""
        self._launcher, self._roster, self._start, self._spawn = launcher, roster, start, spawn
        self._slots: list[_Slot] = []
        for worker in roster.workers.values():
            if worker.state == "draining":
                spawn(self._dismiss(worker.id))
            else:
                self._add(worker.role, worker.id)

    def resize(self) -> None:
        """Begins to start, relabel and dismiss workers to match `roster.wanted`. Proxies see it as one change."""
        ready = {worker.id for worker in self._roster.workers.values() if worker.state == "ready"}
        slots, self._slots = self._slots, []
        plan = scaling.plan([(s.role, s.worker in ready) for s in slots], self._roster.wanted, self._roster.relabels)
        for slot, role in zip(slots, plan.roles, strict=True):
            if role is None:
                slot.keeper.cancel()
                if slot.worker in self._roster.workers:
                    self._launcher.update(slot.worker, state="draining")
                self._spawn(self._dismiss(slot.worker))
                continue
            if role != slot.role:
                slot.role = role
                self._launcher.relabel(slot.worker, role)
            self._slots.append(slot)
        for role in plan.new:
            self._add(role, self._launcher.enlist(role))
        self._roster.announce()

    def _add(self, role: Role, worker: str) -> None:
        self._slots.append(slot := _Slot(role, worker))
        slot.keeper = self._spawn(self._keep(slot))

    async def _keep(self, slot: _Slot) -> NoReturn:
        """Starts the slot's worker and replaces it when it fails. A failed start is listed until the next try."""
        workers, backoff = self._roster.workers, _FIRST_BACKOFF_S
        while True:
            try:
                if workers[slot.worker].state != "ready":
                    await self._start(slot.worker)
                await until_unhealthy(slot.worker, workers[slot.worker].address)
                failure, backoff = None, _FIRST_BACKOFF_S
            except DeploymentError as error:
                logger.error("A worker did not start, next try in %g s: %s", backoff, error)
                failure = m.Member(id=slot.worker, role=slot.role, state="failed", actor="", error=str(error))
            await self._launcher.remove(slot.worker)
            if failure:
                workers[failure.id] = failure
                self._roster.announce()
                await asyncio.sleep(backoff)
                del workers[failure.id]
                backoff = min(2 * backoff, _LONGEST_BACKOFF_S)
            slot.worker = self._launcher.enlist(slot.role)

    async def _dismiss(self, worker_id: str) -> None:
        """Removes a draining worker once nothing needs it, or after `_DRAIN_LIMIT_S`.

        The proxies are asked first, since one may have chosen the worker for a stage that has not begun. Then the
        worker itself is asked, since it may serve a proxy that we cannot reach.
        """
        if (worker := self._roster.workers.get(worker_id)) and worker.address:
            with suppress(TimeoutError, CallError):
                async with asyncio.timeout(_DRAIN_LIMIT_S):
                    await self._roster.ask_proxies(m.Drain(worker_id), timeout=None)
                    with closing(await dial(worker.address)) as link:
                        await link.call(m.Drain(worker_id), timeout=None)
        await self._launcher.remove(worker_id)


async def until_unhealthy(actor_id: str, address: m.Address | None) -> None:
    """Returns once the worker or connector at this address has died, or has stopped answering."""
    assert address is not None
    try:
        with closing(await dial(address)) as link:
            while True:
                await link.call(m.GetStatus())
                with suppress(TimeoutError):
                    async with asyncio.timeout(_CHECK_PERIOD_S):
                        await link.closed.wait()
    except CallError as error:
        logger.warning("Replacing %s: %s", actor_id, error)
