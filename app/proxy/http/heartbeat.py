"""Reports this proxy replica's state and traffic to the fleet each second, and learns when to take traffic."""

import asyncio
from contextlib import suppress
from typing import Any, NoReturn

from msgspec.structs import replace

from ray_epd.app.proxy.routing.membership import Membership
from ray_epd.configs.errors import DeploymentError
from ray_epd.connectors import messages as m
from ray_epd.connectors.rpc.wire import CallError

_PERIOD_S = 1.0
_LEAVE_ATTEMPTS = 3


class Heartbeat:
    def __init__(self, membership: Membership, identity: m.ProxyReport, building: asyncio.Future[Any]) -> None:
        """`building` completes when vLLM's API layer is ready to serve, or has failed to start."""
        self._membership, self._report, self._building = membership, identity, building
        self._verdict: asyncio.Future[m.Admitted | m.Refused] = asyncio.get_running_loop().create_future()
        self._reporting = asyncio.create_task(self._keep_reporting())

    async def admitted(self) -> None:
        """Returns once the fleet lets this replica take traffic. Raises DeploymentError if the replica is refused."""
        if isinstance(verdict := await self._verdict, m.Refused):
            self._reporting.cancel()
            raise DeploymentError(verdict.reason)

    async def leave(self) -> None:
        """Tells the fleet that this replica has finished its last request.

        The fleet can then stop the draining workers that no other replica uses.
        """
        self._reporting.cancel()
        for _ in range(_LEAVE_ATTEMPTS):  # a rollout often restarts the fleet at this very moment
            with suppress(CallError):
                await self._membership.tell_fleet(replace(self._report, phase="leaving"))
                return
            await asyncio.sleep(_PERIOD_S)

    async def _keep_reporting(self) -> NoReturn:
        while True:
            report = self._report = self._now()
            membership = self._membership
            if tallies := membership.tallies.take(membership.view.in_use):
                await membership.ask_fleet(tallies)
            answer = await membership.ask_fleet(report)
            if report.error and not isinstance(answer, m.Admitted):
                answer = m.Refused(report.error)
            if isinstance(answer, m.Admitted | m.Refused) and not self._verdict.done():
                self._verdict.set_result(answer)
            elif self._building.done():
                await asyncio.sleep(_PERIOD_S)
            else:
                await asyncio.wait([self._building], timeout=_PERIOD_S)

    def _now(self) -> m.ProxyReport:
        if problem := self._membership.own_problem():
            return replace(self._report, phase="failed", error=problem)
        if not self._building.done():
            return self._report
        is_admitted = self._verdict.done() and isinstance(self._verdict.result(), m.Admitted)
        return replace(self._report, phase="serving" if is_admitted else "built")
