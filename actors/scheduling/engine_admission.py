"""Keeps jobs out of the engine until it is about to need them, since only those outside it can still be reordered.

The jobs of all proxies meet here, so their order is right however many proxy replicas there are. `queue.py` defines
that order. A job's *turn* lasts from when it is let into the engine until its prompt or media have been computed.
"""

import asyncio
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from math import inf

from ray_epd.actors.scheduling.queue import JobQueue, Waiter
from ray_epd.connectors import messages as m

_LOOKAHEAD_S = 0.1  # the engine is given about this much work at a time, so that it can batch small jobs
_LOOKAHEAD_STEPS = 2  # on a GPU or NPU it gets at least this many steps of work: one runs while it schedules the next
_HAND_OVER_S = 0.01  # a job that yields goes in only this long before the engine would run out of work
_EARLY_S = 0.002  # how early a timer may fire
# If the engine may be unable to start a job (`Need.may_stick`), the job's turn has a time limit: `_STUCK_S` plus
# `_STUCK_TIMES` times the estimated time until it is computed. After that the job stays in the engine, but no longer
# holds back the queue.
_STUCK_S, _STUCK_TIMES = 2.0, 4
# A tenant is charged for at most this much of the time that its KV is held. A longer hold means that a decode worker
# has stalled, which is not the tenant's fault.
_LONGEST_CHARGED_HOLD_S = 2.0
# When a low-priority job has earned a turn but its KV has no room, urgent jobs are held back for up to `_ROOM_WAIT_S`,
# so that room can come free. One job may hold them back at most once in `_ROOM_WAIT_PERIOD_S`.
_ROOM_WAIT_S, _ROOM_WAIT_PERIOD_S = 2.0, 40.0
_LATE_JOB_YIELDS = 4  # times its own length, for which others may overtake a job that is late anyway


@dataclass(frozen=True)
class Need:
    seconds: float  # the estimated engine time; 0 if the job delays no other
    held_tokens: int = 0  # tokens of KV that will be held until a decode worker has read them
    may_stick: bool = False  # the engine may be unable to start it for a long time, as when no LoRA slot is free
    # The job is suspected of a crash, and waits to start alone. Its turn is limited to `_STUCK_S`, whatever its size.
    on_trial: bool = False
    lacks_pages: Callable[[], bool] = lambda: False  # whether the engine's KV cache is too full for it now


@dataclass(eq=False)
class _Turn:
    need: Need
    until_computed: ExitStack
    until_end: ExitStack
    granted: asyncio.Future[None]
    is_awaited: bool = False  # it has low priority, and urgent jobs wait while room comes free for it
    awaited_at: float = -inf
    priority: int = 0
    may_yield_s: float = 0.0  # for how much longer other jobs may overtake it in the engine
    has_overtaken: bool = False
    yields: bool = False


class EngineAdmission:
    def __init__(self) -> None:
        self.lanes = 1  # jobs that the engine can work on side by side, as with data or pipeline parallelism
        self.step_s = 0.0  # the time of a full step. It stays 0 on a CPU, whose engine schedules no step ahead.
        # The most prompt tokens whose KV may be in progress or held for decode workers at one time. "Room" below is
        # what is left of this limit. Without it, held KV could fill the cache and keep out the very prompt that a
        # decode worker has allocated pages for and is waiting for.
        self.most_held = inf
        self._queue: JobQueue[_Turn] = JobQueue()  # all waiting jobs
        # The waiting jobs that will hold no KV. They use the engine while the job at the head of `_queue` waits for
        # room. This queue keeps separate accounts, so that backfilling costs no job its turn.
        self._backfill: JobQueue[_Turn] = JobQueue()
        self._computing: dict[_Turn, float] = {}  # each job's seconds, oldest first
        self._oldest_since = 0.0  # when the engine started on the oldest job in `_computing`
        self._refill: asyncio.TimerHandle | None = None
        self._held = 0
        self._yielding = 0  # waiting jobs whose urgency says that they yield

    @property
    def waiting(self) -> int:
        return len(self._queue)

    async def take(
        self, urgency: m.Urgency, need: Need, stacks: tuple[ExitStack, ExitStack], reply: Callable[[m.Message], None]
    ) -> None:
        """Waits for a job's turn. If it has to queue, `reply` gets `Queued` and later `Waited`.

        A job with `need.seconds` of 0 waits only for room for its KV. The caller closes the first of `stacks` once the
        job is computed, which ends its turn. It closes the second when the job ends, which frees the room that its KV
        took.
        """
        loop = asyncio.get_running_loop()
        arrived, turn = loop.time(), _Turn(need, *stacks, loop.create_future(), yields=urgency.yields)
        if not need.seconds and self._has_room(turn) and not (need.held_tokens and self._next_lacks_room(arrived)):
            return self._grant(turn)
        waiter = Waiter(turn, need.seconds, arrived + urgency.slack - need.seconds, urgency.priority, urgency.tenant)
        waiter.weight = urgency.weight
        self._queue.add(waiter)
        if not need.held_tokens:
            self._backfill.add(waiter)
        self._yielding += turn.yields
        try:
            self._admit()
            if turn.granted.done():
                return None
            reply(m.Queued())
            try:
                await turn.granted
            finally:
                self._discard(waiter)
                self._admit()  # if it was cancelled, it may have been in the way of a smaller one
        finally:
            self._yielding -= turn.yields
        return reply(m.Waited(loop.time() - arrived))

    def _admit(self) -> None:
        now = asyncio.get_running_loop().time()
        while self._queue and ((is_due := self._needs_work(now)) or self._next_may_overtake(now)):
            queue = self._backfill if self._next_lacks_room(now) else self._queue
            if not queue:
                return
            end = queue.serve(waiter := queue.next(now, self.lanes, may_pass=self._may_pass))
            self._discard(waiter)
            if not (turn := waiter.value).granted.cancelled():
                slack = waiter.start_by - now
                turn.may_yield_s = slack if slack >= 0 else _LATE_JOB_YIELDS * waiter.seconds
                turn.priority, turn.has_overtaken = waiter.priority, not is_due
                if not is_due:
                    next(iter(self._computing)).may_yield_s -= waiter.seconds
                self._grant(turn)
                if turn.need.held_tokens:
                    turn.until_end.callback(self._charge_for_room, turn.need, now, end)

    def _needs_work(self, now: float) -> bool:
        """Whether the engine should be given another job now. May set a timer for when it should.

        On a GPU or NPU, the next job goes in shortly before a long one ends, so that the device does not go idle.
        """
        lookahead = max(_LOOKAHEAD_S, _LOOKAHEAD_STEPS * self.step_s) * self.lanes
        if self._yielding and self._queue.next(now, self.lanes, may_pass=self._may_pass).value.yields:
            lookahead = _HAND_OVER_S * self.lanes
        excess = sum(self._computing.values()) - lookahead
        if len(self._computing) < self.lanes or excess < 0:
            return True
        if not self.step_s or excess >= next(iter(self._computing.values())):
            return False
        if (due := self._oldest_since + excess) <= now + _EARLY_S:
            return True
        if self._refill:
            self._refill.cancel()
        self._refill = asyncio.get_running_loop().call_at(due, self._admit)
        return False

    def _next_may_overtake(self, now: float) -> bool:
        """Whether the next job should interrupt a long prompt, as an agent's short turn should.

        The engine computes the shortest prompt first. So the job must be much shorter than the rest of the long one,
        and still on time. It delays the long one only within that one's slack, or up to a limit if that one is late.
        """
        if not self.step_s or self._next_lacks_room(now):
            return False
        waiter, (long, *others) = self._queue.next(now, self.lanes, may_pass=self._may_pass), self._computing
        need, rest_s = waiter.value.need, long.need.seconds - (now - self._oldest_since)
        is_short = need.may_stick and need.seconds <= min(rest_s / 2, long.may_yield_s)
        is_urgent = now <= waiter.start_by and waiter.priority <= long.priority
        has_room = sum(other.need.seconds for other in others) < _LOOKAHEAD_S and not need.lacks_pages()
        return is_short and is_urgent and has_room and not (need.on_trial or long.need.on_trial)

    def _discard(self, waiter: Waiter[_Turn]) -> None:
        self._queue.discard(waiter)
        self._backfill.discard(waiter)

    def _charge_for_room(self, need: Need, since: float, end: Callable[[float], None]) -> None:
        """Charges the job's tenant for the KV room that the job has held.

        The charge is the job's share of the room times how long it held that share, or its engine time if that is more.
        Otherwise a tenant whose prompts are cached could keep all of the room, and be charged nothing.
        """
        held_s = min(asyncio.get_running_loop().time() - since, _LONGEST_CHARGED_HOLD_S)
        end(max(need.seconds, held_s * need.held_tokens / max(self.most_held, need.held_tokens)))

    def _next_lacks_room(self, now: float) -> bool:
        return bool(self._queue) and not self._has_room(
            self._queue.next(now, self.lanes, may_pass=self._may_pass).value
        )

    def _may_pass(self, turn: _Turn) -> bool:
        """Whether a low-priority job that has earned a turn may go ahead of urgent ones.

        If its KV has no room, urgent jobs wait for it only briefly, since a stalled decode worker may hold the room for
        a long time.
        """
        if self._has_room(turn):
            return True
        loop = asyncio.get_running_loop()
        if loop.time() >= turn.awaited_at + _ROOM_WAIT_PERIOD_S:
            turn.is_awaited, turn.awaited_at = True, loop.time()
            loop.call_later(_ROOM_WAIT_S, self._stop_awaiting, turn)
        return turn.is_awaited

    def _stop_awaiting(self, turn: _Turn) -> None:
        turn.is_awaited = False
        self._admit()

    def _has_room(self, turn: _Turn) -> bool:
        tokens = turn.need.held_tokens
        return not (tokens and self._held) or self._held + tokens <= self.most_held

    def _grant(self, turn: _Turn) -> None:
        need = turn.need
        if need.seconds:
            if not self._computing:
                self._oldest_since = asyncio.get_running_loop().time()
            self._computing[turn] = need.seconds
            turn.until_computed.callback(self._end_turn, turn)
            if need.may_stick:
                work = _LOOKAHEAD_STEPS * self.step_s + need.seconds
                limit = _STUCK_S + (0 if need.on_trial else _STUCK_TIMES * work)
                self._limit_turn(turn, limit)
        if need.held_tokens:
            self._held += need.held_tokens
            turn.until_end.callback(self._released, need.held_tokens)
        turn.granted.set_result(None)

    def _limit_turn(self, turn: _Turn, seconds: float) -> None:
        """Ends the job's turn after `seconds`, so that a stuck job does not hold back the queue.

        A job that is waiting for KV pages keeps its turn. Jobs admitted after it would only line up behind it in the
        engine, where they can no longer be reordered.
        """

        def expire() -> None:
            if turn.need.lacks_pages():
                self._limit_turn(turn, _STUCK_S)
            else:
                self._end_turn(turn)

        turn.until_computed.callback(asyncio.get_running_loop().call_later(seconds, expire).cancel)

    def _end_turn(self, turn: _Turn) -> None:
        if turn is next(iter(self._computing), None):
            self._oldest_since = asyncio.get_running_loop().time()
        elif turn.has_overtaken and turn in self._computing:
            self._oldest_since += turn.need.seconds
        self._computing.pop(turn, None)
        self._admit()

    def _released(self, tokens: int) -> None:
        self._held -= tokens
        self._admit()
