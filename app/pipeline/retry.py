"""Makes attempts at a request until one has answered it, or it must be given up.

`attempt.py` has a single attempt, and `failures.py` says how many a request gets.
"""

import asyncio
import logging
from dataclasses import replace

from ray_epd.app.observe.trace import Trace
from ray_epd.app.pipeline.attempt import Attempt, find_route
from ray_epd.app.pipeline.dispatch import Dispatcher
from ray_epd.app.pipeline.errors import UnservableError, WorkerError
from ray_epd.app.pipeline.failures import Failures
from ray_epd.app.pipeline.holds import Holds
from ray_epd.app.pipeline.quarantine import Case, Content, SuspectedError
from ray_epd.app.pipeline.request import Request
from ray_epd.app.routing import policy
from ray_epd.app.routing.route import Route
from ray_epd.configs.schema import Split
from ray_epd.connectors.rpc.wire import CrashError

logger = logging.getLogger(__name__)

_SAVE_WAIT_S = 10.0


class Pipeline:
    def __init__(self, dispatcher: Dispatcher, split: Split) -> None:
        self._dispatcher, self._membership = dispatcher, dispatcher.membership
        self._split = split
        self._last_tries = asyncio.Lock()

    async def run(self, request: Request, trace: Trace, content: Content | None = None) -> None:
        """Delivers the request's outputs to the last. Cancelling it stops every stage and frees what they hold.

        All sequences of one HTTP request share `trace`. It shows the attempts of the one that needed most.
        """
        membership = self._membership
        case, failures, attempts = Case(membership, request, content or Content()), Failures(membership), 0
        while True:
            with Holds() as holds:
                await case.begin(holds.until_output)
                await failures.wait_if_last_try(self._last_tries, holds.until_output)
                # A suspect's prompt first runs by itself, for a token that nobody gets and that leaves no trace.
                subject, record = (case.screening, Trace()) if case.screening else (request, trace)
                route = await self._route(subject, failures)
                attempts += 1
                trace.attempts = max(trace.attempts, attempts)
                trace.route.prefill, trace.route.decode, trace.reason = None, route.decode.member.id, route.reason
                sent, recomputes, connectors = request.sent, trace.recomputes, membership.members.connectors
                try:
                    await Attempt(self._dispatcher, subject, case, record, route, holds).run(failures.workers)
                except SuspectedError:
                    continue
                except WorkerError as failure:
                    logger.warning("A request failed on %s: %s", failure.worker.id, failure.cause)
                    if isinstance(failure.cause, CrashError):
                        case.crashed(failure.worker, failure.cause.crash)
                    had_begun = failures.add(failure, connectors, progressed=request.sent > sent)
                    if had_begun:  # one recompute, unless a failed load in this attempt has counted it already
                        trace.recomputes = max(trace.recomputes, recomputes + 1)
                else:
                    case.passed()
                    if subject is request:
                        return
            await failures.give_up_if_hopeless()

    async def _route(self, request: Request, failures: Failures) -> Route:
        demand = request.demand
        if failures.handoff_suspected:  # it may have been a load from a pool, so the next worker loads nothing at all
            demand = replace(demand, unsplittable="a hand-off failed", hashes=lambda _: ())
        return await find_route(self._membership, demand, self._split, failures.workers, failures.deadline)

    async def run_pinned(self, request: Request, trace: Trace, pin: policy.Pin) -> None:
        """For `epd verify`: one attempt on the named workers, so that a sound one cannot cover for a broken one."""
        route = await self._pinned_route(request, pin)
        trace.attempts, trace.route.decode, trace.reason = 1, pin.decode, route.reason
        trace.pool_offered = route.prompt.pooled
        other_encoders = [worker.id for worker in self._membership.ready("encoder") if worker.id != pin.encoder]
        case = Case(self._membership, request, Content())  # with no fingerprints, a crash is never laid to a check
        with Holds() as holds:
            try:
                await Attempt(self._dispatcher, request, case, trace, route, holds).run(other_encoders)
            except WorkerError as failure:
                raise UnservableError(f"{failure.worker.id} failed: {failure.cause}") from None

    async def _pinned_route(self, request: Request, pin: policy.Pin) -> Route:
        """If the pin asks for a prefix from a pool, waits a while for it: saves end some time after their request."""
        clock, view = asyncio.get_running_loop().time, self._membership.view
        deadline = clock() + _SAVE_WAIT_S
        while route := policy.pinned(request.demand, pin, view.snapshot()):
            if not pin.pool or route.prompt.pooled == pin.prefix or clock() > deadline:
                return route
            await asyncio.sleep(0.05)
        gone = [worker for worker in pin.workers if worker not in view.workers]
        raise UnservableError(f"no longer ready: {', '.join(gone)}")
