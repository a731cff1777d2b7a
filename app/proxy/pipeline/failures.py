"""Counts a request's failed attempts, and says when to give it up.

A failure counts only if the worker had begun the job. It is also a *strike* if the attempt gave the client no token,
unless the engine crashed and the worker reported that this job was not to blame. An attempt that gives a token resets
the strikes. A request is given up after `MAX_STRIKES` strikes or `MAX_FAILURES` failures.
"""

import asyncio
from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack
from typing import NamedTuple

from ray_epd.app.proxy.pipeline.errors import UnservableError, WorkerError
from ray_epd.app.proxy.routing.membership import Membership
from ray_epd.connectors import messages as m
from ray_epd.connectors.rpc.wire import CrashError, LinkError, UnreachableError

MAX_STRIKES = 3  # failed attempts in a row that gave the client nothing
MAX_FAILURES = 10  # in total, since a request may crash each engine just after its first token
WORKER_WAIT_S = 900.0  # long enough for a replacement to load a large model


class _Strike(NamedTuple):
    worker: m.Address | None
    pool: m.Address | None  # the connector on its node


class Failures:
    def __init__(self, membership: Membership) -> None:
        self._membership = membership
        self._strikes: list[_Strike] = []
        self._counted: list[str] = []  # the worker of each failure that counts
        self.workers: set[str] = set()  # the workers on which an attempt has failed; later attempts avoid them
        self._lost_ranks: dict[str, set[str]] = {}  # by gang
        self.handoff_suspected = False  # a job failed on a live worker, perhaps because of a KV transfer
        self.wait_anew()

    def add(self, failure: WorkerError, connectors: Iterable[m.ConnectorInfo], *, progressed: bool) -> bool:
        """Records a failed attempt, and returns whether the worker had begun the job.

        `progressed` says that the attempt gave the client a token. `connectors` must be the list from before the
        attempt, since a strike notes the connector of the worker's node, and that node may have left the fleet by now.
        """
        worker, cause = failure.worker, failure.cause
        crash = cause.crash if isinstance(cause, CrashError) else None
        self.workers.add(worker.id)
        if gang := worker.gang if isinstance(cause, LinkError) else None:  # its other ranks will fail too
            self.workers.update(other.id for other in self._membership.members.workers if other.gang == gang)
        if isinstance(cause, UnreachableError):  # it was dead before the request came
            return False
        self.wait_anew()
        if gang and self._is_the_same_loss(gang, worker.id):
            return False
        if crash and not crash.running:
            return False
        if progressed:
            self._strikes.clear()
        elif not crash or crash.suspect is not None:
            pool = next((c.address for c in connectors if c.node == worker.node), None)
            self._strikes.append(_Strike(worker.address, pool))
        self._counted.append(worker.id)
        self.handoff_suspected |= not isinstance(cause, LinkError)
        return True

    def _is_the_same_loss(self, gang: str, rank: str) -> bool:
        """A gang's death counts once, on however many ranks the request meets it. A rank that fails twice is alive."""
        lost = self._lost_ranks.setdefault(gang, set())
        is_same = bool(lost) and rank not in lost
        lost.add(rank)
        return is_same

    async def wait_if_last_try(self, turn: asyncio.Lock, held: ExitStack) -> None:
        """If the next attempt is the request's last try, acquires the lock `turn` and holds it until `held` closes.

        A request that gets a worker killed also fails the other requests there. Last tries run one at a time, so that
        such a request cannot use up the last try of an innocent one.
        """
        if len(self._strikes) == MAX_STRIKES - 1:
            await turn.acquire()
            held.callback(turn.release)
            self.wait_anew()

    async def give_up_if_hopeless(self) -> None:
        """Raises UnservableError if the request has had all its attempts."""
        if len(self._strikes) == MAX_STRIKES:
            # Several strikes on a worker that is now unresponsive count as one. They all hit the same hang, which the
            # control plane had not reported yet.
            for strike, times in Counter(self._strikes).items():
                if times > 1 and not await self._membership.answers(strike.worker):
                    self._strikes = [strike, *(other for other in self._strikes if other != strike)]
        if len(self._strikes) == MAX_STRIKES:
            # If the connector is dead too, the whole node failed, which is not the request's fault.
            self._strikes = [strike for strike in self._strikes if await self._membership.answers(strike.pool)]
        if len(self._strikes) == MAX_STRIKES or len(self._counted) == MAX_FAILURES:
            workers = ", ".join(self._counted)
            raise UnservableError(f"The request was given up, because each worker that took it failed: {workers}.")

    def wait_anew(self) -> None:
        """Resets `deadline`, the time until which the next attempt may wait for a ready worker."""
        self.deadline = asyncio.get_running_loop().time() + WORKER_WAIT_S
