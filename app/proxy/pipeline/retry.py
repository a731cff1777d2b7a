"""Makes attempts at a request until one has answered it, or it must be given up.

`attempt.py` has a single attempt, and `failures.py` says how many a request gets.
"""

import asyncio
import logging
from collections.abc import Collection
from dataclasses import replace

from ray_epd.app.proxy.observe.trace import Trace
from ray_epd.app.proxy.pipeline.attempt import Attempt, find_route
from ray_epd.app.proxy.pipeline.deadline import Deadline, Origin
from ray_epd.app.proxy.pipeline.errors import PixelsNeededError, UnservableError, WorkerError
from ray_epd.app.proxy.pipeline.failures import Failures
from ray_epd.app.proxy.pipeline.holds import Holds
from ray_epd.app.proxy.pipeline.low_priority_gate import LowPriorityGate
from ray_epd.app.proxy.pipeline.quarantine import Content, QuarantineCheck, SuspectedError
from ray_epd.app.proxy.pipeline.request import Request
from ray_epd.app.proxy.pipeline.session_gate import OpenTurn, SessionGate
from ray_epd.app.proxy.routing import policy, targets, unproven
from ray_epd.app.proxy.routing.membership import Membership
from ray_epd.app.proxy.routing.route import Route, SessionTurn
from ray_epd.app.proxy.routing.traffic import Metered
from ray_epd.configs.schema import Split, TargetsConfig
from ray_epd.connectors import messages as m
from ray_epd.connectors.rpc.wire import CrashError, LinkError

logger = logging.getLogger(__name__)

_SAVE_WAIT_S = 10.0  # how long `epd verify` waits for a prefix to be saved to a pool


class Pipeline:
    def __init__(self, membership: Membership, split: Split) -> None:
        self._membership = membership
        self.split, self.targets = split, TargetsConfig()  # an update may change them
        self._last_tries, self._low_priority_gate = asyncio.Lock(), LowPriorityGate(membership.view)
        self._session_gate = SessionGate(membership.view)

    async def run(
        self, request: Request, trace: Trace, content: Content | None = None, origin: Origin | None = None
    ) -> None:
        """Delivers all of the request's outputs. Cancelling it stops every stage and frees what they hold.

        All sequences of one HTTP request share `trace`. Its `attempts` is the highest count of any sequence.
        """
        origin = origin or Origin()
        trace.priority = origin.priority
        with (
            self._membership.tallies.request(),
            self._membership.traffic.following(request, origin.priority, trace.exact_ms() / 1000) as metered,
        ):
            if origin.priority <= 0:
                deadline = self._deadline(request, trace)
                async with self._session_gate.admitted(request.demand, origin, deadline, trace) as turn:
                    metered.session = origin.session or turn.session.id
                    return await self._attempts(request, trace, content or Content(), origin, metered, turn)
            itl_target_s = targets.of(request.demand, self.targets, self._membership.view.snapshot()).token_gap
            async with self._low_priority_gate.admitted(request, itl_target_s, origin):
                return await self._attempts(request, trace, content or Content(), origin, metered)

    async def _attempts(
        self,
        request: Request,
        trace: Trace,
        content: Content,
        origin: Origin,
        metered: Metered,
        turn: OpenTurn | None = None,
    ) -> None:
        membership = self._membership
        quarantine, failures, attempts = QuarantineCheck(membership, request, content), Failures(membership), 0
        deadline, weights = self._deadline(request, trace, origin), ""
        while True:
            with Holds() as holds:
                await quarantine.begin(holds.until_output)
                await failures.wait_if_last_try(self._last_tries, holds.until_output)
                # If the request is suspected of a crash, its prompt first runs without the sampling options. That gives
                # one token, which is neither delivered nor traced.
                subject, record = (quarantine.screening, Trace()) if quarantine.screening else (request, trace)
                # An answer must continue on the weights that began it. Each step of a beam search is a new sequence, so
                # it finds those weights in the shared trace.
                begun_with = weights if request.sent else trace.weights if trace.output_tokens else ""
                route, avoid = await self._route(
                    subject, failures, deadline, begun_with, turn.for_routing() if turn else None
                )
                if turn:
                    turn.routed(route)
                weights = trace.weights = route.decode.member.weights
                if not attempts:
                    first_token, fleet = deadline.targets.first_token, membership.view.snapshot()
                    membership.traffic.routed(metered, request.demand, route, first_token, fleet)
                attempts += 1
                trace.attempts = max(trace.attempts, attempts)
                trace.route.prefill, trace.route.decode, trace.reason = None, route.decode.member.id, route.reason
                sent, recomputes, members = request.sent, trace.recomputes, membership.members
                try:
                    due = deadline if subject is request else self._deadline(subject, record, origin)
                    attempt = Attempt(membership, subject, quarantine, record, due, holds, trusts_caches=attempts == 1)
                    await self._run_tallied(attempt, route, avoid)
                except asyncio.CancelledError:
                    deadline.note_gap()
                    raise
                except SuspectedError:
                    continue
                except PixelsNeededError:
                    trace.recomputes += 1
                    failures.wait_anew()
                    continue
                except WorkerError as failure:
                    logger.warning("A request failed on %s: %s", failure.worker.id, failure.cause)
                    self._assign_blame(failure, members, quarantine, failures)
                    had_begun = failures.add(failure, members.connectors, progressed=request.sent > sent)
                    if had_begun:  # one recompute, unless a failed load in this attempt has counted it already
                        trace.recomputes = max(trace.recomputes, recomputes + 1)
                        if failure.worker.id not in trace.failed_on:
                            trace.failed_on.append(failure.worker.id)
                    failure.__traceback__ = failure.cause.__traceback__ = None  # or cycles keep the pixels in memory
                else:
                    quarantine.passed()
                    if subject is request:
                        return
            await failures.give_up_if_hopeless()

    async def _run_tallied(self, attempt: Attempt, route: Route, avoid: Collection[str]) -> None:
        """Runs the attempt, and counts how it went on its workers.

        The control plane itself counts deaths. So nothing counts that the death of a worker or connector has caused.
        """
        membership, erred = self._membership, None
        connectors = membership.members.connectors
        try:
            await attempt.run(route, avoid)
        except WorkerError as failure:
            erred = None if isinstance(failure.cause, LinkError) else failure.worker.id
            raise
        finally:
            recomputed, members = attempt.has_recomputed, membership.members
            if erred or recomputed:
                has_all = attempt.workers <= {w.id for w in members.workers} and {*connectors} <= {*members.connectors}
                erred, recomputed = erred if has_all else None, recomputed and has_all
            membership.tallies.count(attempt.workers, recomputed=recomputed, erred=erred)

    def _assign_blame(
        self, failure: WorkerError, before: m.Members, quarantine: QuarantineCheck, failures: Failures
    ) -> None:
        """The failure of an unproven worker may be its version's fault, so a crash is not held against the request.

        The request then avoids the other workers of that version too, if there is any other that could answer it.
        """
        members = self._membership.members
        if failure.worker.id in (*before.unproven, *members.unproven):
            generators = (*self._membership.ready("prefill"), *self._membership.ready("decode"))
            if any(worker.id not in members.unproven for worker in generators):
                failures.workers.update(members.unproven)
        elif isinstance(failure.cause, CrashError):
            quarantine.crashed(failure.worker, failure.cause.crash)

    def _deadline(self, request: Request, trace: Trace, origin: Origin | None = None) -> Deadline:
        fleet = self._membership.view.snapshot()
        return Deadline(origin or Origin(), targets.of(request.demand, self.targets, fleet), trace)

    async def _route(
        self, request: Request, failures: Failures, deadline: Deadline, weights: str, turn: SessionTurn | None
    ) -> tuple[Route, Collection[str]]:
        """Returns a route, and the workers that the attempt should not add to it."""
        membership = self._membership
        demand = replace(request.demand, targets=replace(deadline.targets, first_token=deadline.left), turn=turn)
        if failures.handoff_suspected:  # a load from a pool may be the cause, so the next worker loads no KV at all
            demand = replace(demand, unsplittable="a hand-off failed", hashes=lambda _: ())
        if membership.members.canary_roles and not failures.workers:
            avoid = unproven.passed_over(membership.members, membership.usable)
            if avoid and (route := policy.choose(demand, self.split, membership.view.snapshot(avoid, weights))):
                return route, avoid
        route = await find_route(membership, demand, self.split, failures.workers, failures.deadline, weights)
        return route, failures.workers

    async def run_pinned(self, request: Request, trace: Trace, pin: policy.Pin) -> None:
        """Makes one attempt on the pinned workers for `epd verify`. A retry could hide a broken worker."""
        route = await self._pinned_route(request, pin)
        trace.attempts, trace.route.decode, trace.reason = 1, pin.decode, route.reason
        trace.pool_offered = route.prompt.pooled
        other_encoders = [worker.id for worker in self._membership.ready("encoder") if worker.id != pin.encoder]
        # The content has no fingerprints, so a crash never quarantines a request of `epd verify`.
        quarantine = QuarantineCheck(self._membership, request, Content())
        deadline = self._deadline(request, trace)
        with Holds() as holds:
            try:
                await Attempt(self._membership, request, quarantine, trace, deadline, holds).run(route, other_encoders)
            except WorkerError as failure:
                raise UnservableError(f"{failure.worker.id} failed: {failure.cause}") from None

    async def _pinned_route(self, request: Request, pin: policy.Pin) -> Route:
        """Returns the route that `epd verify` asks for.

        If the pin names a pool, this waits a while for the prefix to appear there. An earlier request put it there,
        and saving a prefix may finish after that request has ended.
        """
        clock, view = asyncio.get_running_loop().time, self._membership.view
        deadline = clock() + _SAVE_WAIT_S
        while route := policy.pinned(request.demand, pin, view.snapshot()):
            if not pin.pool or route.prompt.pooled == pin.prefix or clock() > deadline:
                return route
            await asyncio.sleep(0.05)
        gone = [worker for worker in pin.workers if worker not in view.workers]
        raise UnservableError(f"no longer ready: {', '.join(gone)}")
