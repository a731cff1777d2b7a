"""Counts a request's failed attempts, and says when to give it up."""

import asyncio
from collections.abc import Iterable
from contextlib import ExitStack

from ray_epd.app.pipeline.errors import UnservableError, WorkerError
from ray_epd.app.routing.membership import Membership
from ray_epd.connectors import messages as m
from ray_epd.connectors.rpc.wire import CrashError, LinkError, UnreachableError

MAX_STRIKES = 3  # failed attempts in a row that gave the client nothing
MAX_FAILURES = 10  # in all, since a request may kill each engine just after its first token
WORKER_WAIT_S = 900.0  # long enough for a replacement to load a large model


class Failures:
    def __init__(self, membership: Membership) -> None:
        self._membership = membership
        self._strikes: list[m.Address | None] = []  # the pool beside each worker that failed
        self._counted: list[str] = []
        self.workers: set[str] = set()  # to avoid
        self.of_handoff = False
        self._wait_anew()

    def add(self, failure: WorkerError, connectors: Iterable[m.ConnectorInfo], *, progressed: bool) -> bool:
        """Returns whether the worker had begun the job. `connectors` are those from before the attempt."""
        worker, cause = failure.worker, failure.cause
        crash = cause.crash if isinstance(cause, CrashError) else None
        self.workers.add(worker.id)
        if isinstance(cause, UnreachableError):  # it was dead before the request came
            return False
        self._wait_anew()
        if crash and not crash.running:
            return False
        if progressed:
            self._strikes.clear()
        elif not crash or crash.suspect is not None:
            self._strikes.append(next((c.address for c in connectors if c.node == worker.node), None))
        self._counted.append(worker.id)
        self.of_handoff |= not isinstance(cause, LinkError)
        return True

    async def wait_if_last_try(self, turn: asyncio.Lock, held: ExitStack) -> None:
        """Last tries run one at a time, so that a request that gets workers killed loses alone."""
        if len(self._strikes) == MAX_STRIKES - 1:
            await turn.acquire()
            held.callback(turn.release)
            self._wait_anew()

    async def give_up_if_hopeless(self) -> None:
        if len(self._strikes) == MAX_STRIKES:  # a whole node's death is not the request's doing
            self._strikes = [pool for pool in self._strikes if await self._membership.answers(pool)]
        if len(self._strikes) == MAX_STRIKES or len(self._counted) == MAX_FAILURES:
            workers = ", ".join(self._counted)
            raise UnservableError(f"The request was given up, because each worker that took it failed: {workers}.")

    def _wait_anew(self) -> None:
        self.deadline = asyncio.get_running_loop().time() + WORKER_WAIT_S
