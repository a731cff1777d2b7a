"""Partial prefill: computes a prompt as far as its embeddings are ready, while its later items are being encoded.

    prompt      text | item 1 | item 2 | item 3 | item 4 | text
    encoders           done     done     busy     done
    head        |----------------------|

That ready part of the prompt is the *head*. It goes to the prompt's worker as a separate prefill job, whose KV is not
transferred. Its blocks stay in the prefix cache, where the next head and the real job find them. So the engine needs no
change, and a request still succeeds if a head fails.
"""

import asyncio
import logging
from collections.abc import Awaitable, Collection
from contextlib import suppress
from uuid import uuid4

from ray_epd.app.proxy.admission.request_budget import RefusedError
from ray_epd.app.proxy.observe.trace import Trace
from ray_epd.app.proxy.pipeline.deadline import Deadline
from ray_epd.app.proxy.pipeline.encode import Media
from ray_epd.app.proxy.pipeline.quarantine import QuarantineCheck, SuspectedError
from ray_epd.app.proxy.pipeline.request import Request
from ray_epd.app.proxy.routing.cost import gang_gap
from ray_epd.app.proxy.routing.membership import Membership
from ray_epd.app.proxy.routing.policy import SHORT_PROMPT
from ray_epd.app.proxy.routing.route import Route
from ray_epd.connectors import messages as m
from ray_epd.connectors.layout.prefix_keys import CacheSpec
from ray_epd.connectors.rpc.wire import CallError, CrashError, expect

logger = logging.getLogger(__name__)

_MIN_HEAD_STEPS = 2  # a head costs the worker one extra step, so it must hold several steps' worth of work


class PartialPrefill:
    """Sends the partial prefill jobs (heads) of one attempt."""

    def __init__(
        self,
        membership: Membership,
        request: Request,
        quarantine: QuarantineCheck,
        trace: Trace,
        deadline: Deadline,
        media: Media,
        attempt: str,
    ) -> None:
        self._membership, self._request, self._quarantine, self._trace = membership, request, quarantine, trace
        self._deadline, self._media, self._attempt = deadline, media, attempt
        self.tokens = 0  # how many prompt tokens the heads have put into the worker's cache
        self.has_lost = False  # a head had to compute a prefix that it should have loaded

    async def during(self, gathering: Awaitable[None], route: Route, own: m.Burden, avoid: Collection[str]) -> None:
        """Awaits `Media.gather` while sending heads, then waits for the last head. See `gather` for the arguments.

        No heads are sent after a failed attempt, or while the request runs alone to show whether it crashes engines (a
        *trial*; see `quarantine.py`). Nor are any sent for a prompt that may not use the prefix cache, or for a hybrid
        model, which can resume only where it saved its state.
        """
        request, spec = self._request, route.prompt.worker.member.cache
        allowed = route.flexible and not (avoid or self._quarantine.trial or request.demand.unsplittable)
        if not allowed or len(request.media) < 2 or spec is None or spec.sparse or not request.hashes(spec.hashing):
            return await gathering
        heads = asyncio.create_task(self._send_heads(route, own, spec))
        try:
            await gathering
            return await heads
        finally:
            heads.cancel()

    async def _send_heads(self, route: Route, own: m.Burden, spec: CacheSpec) -> None:
        """Sends a head whenever enough of the prompt is ready, until no item is pending or a head is not computed."""
        media, worker = self._media, route.prompt.worker
        # These mean that the request has been blamed for a crash meanwhile. Opening its real job raises them again.
        with suppress(SuspectedError, RefusedError):
            while media.awaited:
                await media.changed.wait()
                media.changed.clear()
                if not media.awaited or worker.tokens > own.tokens or worker.jobs > own.jobs:
                    continue
                length, done = self._ready(spec.block), max(self.tokens, route.prompt.cached)
                kept = length // spec.block * spec.block
                seconds = worker.speeds.prompt_seconds(kept, done)
                if kept - done > SHORT_PROMPT and seconds >= _MIN_HEAD_STEPS * worker.speeds.step:
                    job = self._job(route, spec, length, done)
                    if not await self._compute(worker.member, job, range(done, kept)):
                        return

    def _ready(self, block: int) -> int:
        """Returns the length in tokens of the prompt's start whose embeddings are all ready.

        That part never ends inside an item, and omits the marker token that opens the first item that is not ready.
        """
        end = 0
        for item in self._request.demand.items:
            if item.key in self._media.awaited:
                return max(end, (item.start - 1) // block * block)
            end = item.stop
        return end

    def _job(self, route: Route, spec: CacheSpec, length: int, done: int) -> m.Job:
        """Builds a head's job. It carries all the head's items, since the worker may have evicted earlier blocks."""
        request, plan, pooled = self._request, route.prompt, self._media.pooled
        items = {item.key: item for item in request.demand.items if item.stop <= length}
        pixels = {key: item for key, item in items.items() if key not in pooled and key not in self._media.left_out}
        return m.Job(
            id=uuid4().hex,
            stage="prefill",
            is_head=True,
            request=request.for_head(length, pixels),
            attempt=self._attempt,
            pool=self._membership.pool_of(plan.worker.member),
            borrow={key: pooled[key] for key in items if key in pooled},
            publish={key: key for key in pixels},
            files=request.files(pixels),
            left_out=tuple(self._media.left_out),
            pages=tuple(spec.keys(request.hashes(spec.hashing), plan.pooled)) if plan.pool else (),
            pages_at=plan.pool,
            pages_on_disk=plan.on_disk,
            urgency=self._deadline.urgency(),
            length=length,
            tokens=length - done,
            embeddings=sum(item.embeddings for item in pixels.values() if item.stop > done),
            speeds=plan.worker.speeds,
            gang_gap=gang_gap(plan.worker, self._deadline.targets),
        )

    async def _compute(self, worker: m.Member, job: m.Job, planned: range) -> bool:
        """Returns whether the head was computed. `planned` are the tokens that it should add to the cache."""
        try:
            with (
                self._trace.stage("prefill", worker.id) as stage,
                await self._media.open(worker, job) as call,
            ):
                while not isinstance(reply := await call.next(timeout=None), m.Prefilled):
                    match reply:
                        case m.Queued() | m.Missing() | m.NeedsPixels() | m.NotPreprocessed():  # busy, or lacks an item
                            return False
                        case m.Published():
                            await self._media.published(worker, reply)
                        case m.PrefixLoaded():
                            self._record_load(worker, reply)
                        case m.Waited(seconds=seconds):
                            self._trace.waited(stage, seconds)
                        case _:
                            expect(m.Prefilled, reply)  # raises
        except CallError as error:
            logger.warning("A partial prefill failed on %s: %s", worker.id, error)
            self._request.computed_early(planned)  # some of these tokens may have been computed before the failure
            # Record the crash, or a prompt could crash engines through its heads and never be quarantined.
            if isinstance(error, CrashError):
                self._quarantine.crashed(worker, error.crash)
            error.__traceback__ = None  # breaks a reference cycle that would keep the pixels in memory
            return False
        self._request.computed_early(range(reply.cached_tokens, planned.stop))
        self.tokens = planned.stop
        return True

    def _record_load(self, worker: m.Member, loaded: m.PrefixLoaded) -> None:
        trace = self._trace
        if loaded.error:
            trace.recomputes, trace.last_loss, self.has_lost = trace.recomputes + 1, loaded.error, True
        else:
            trace.add_prefix(worker, loaded)
