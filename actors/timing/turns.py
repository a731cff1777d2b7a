"""Keeps jobs out of the engine until it is about to need them, since only those outside it can still be reordered.

All proxies' jobs meet here, so their order is right however many replicas there are. `queue.py` has that order.
"""

import asyncio
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from math import inf

from ray_epd.actors.timing.queue import JobQueue, Waiter
from ray_epd.connectors import messages as m

_LOOKAHEAD_S = 0.1  # of work in the engine, so that it can batch small jobs
# A job that may stick loses its turn, though not its place in the engine, after this long and so many times its work.
_STUCK_S, _STUCK_TIMES = 2.0, 4


@dataclass(frozen=True)
class Need:
    seconds: float  # of the engine's time; 0 if it delays nobody
    held_tokens: int = 0  # of KV that will wait for a decode worker
    may_stick: bool = False  # the engine may be unable to start it for long, as for want of room for its LoRA


@dataclass(eq=False)
class _Turn:
    need: Need
    until_computed: ExitStack
    until_end: ExitStack
    granted: asyncio.Future[None]


class Turns:
    def __init__(self) -> None:
        self.lanes = 1  # jobs that the engine can work on side by side, as with data or pipeline parallelism
        # Tokens of prompts that may be computed or held for decode workers at one time. With no bound, held KV could
        # fill the cache, and block the very prompt for which a decode worker is keeping its own pages.
        self.most_held = inf
        # Jobs that hold no KV have a queue of their own, so that they go on while the others wait for room.
        self._holding: JobQueue[_Turn] = JobQueue()
        self._others: JobQueue[_Turn] = JobQueue()
        self._queues = [self._holding, self._others]  # they take turns; the first is next
        self._computing: dict[_Turn, float] = {}  # each job's seconds
        self._held = 0

    @property
    def waiting(self) -> int:
        return len(self._holding) + len(self._others)

    async def take(
        self, urgency: m.Urgency, need: Need, stacks: tuple[ExitStack, ExitStack], reply: Callable[[m.Message], None]
    ) -> None:
        """Waits for a job's turn, and says so through `reply`. A job of no seconds waits only for room for its KV.

        The job counts as computing until the first of `stacks` closes, and its KV as held until the second does.
        """
        loop = asyncio.get_running_loop()
        arrived, turn = loop.time(), _Turn(need, *stacks, loop.create_future())
        queue = self._holding if need.held_tokens else self._others
        takes_anothers_room = bool(queue) and not self._has_room(queue.next(arrived, self.lanes).value)
        if not need.seconds and self._has_room(turn) and not takes_anothers_room:
            return self._grant(turn)
        waiter = Waiter(turn, need.seconds, arrived + urgency.slack - need.seconds, urgency.priority, urgency.tenant)
        queue.add(waiter)
        self._admit()
        if not turn.granted.done():
            reply(m.Queued())
            try:
                await turn.granted
            finally:
                queue.discard(waiter)
                self._admit()  # if it was cancelled, it may have been in the way of a smaller one
            reply(m.Waited(loop.time() - arrived))
        return None

    def _admit(self) -> None:
        now = asyncio.get_running_loop().time()
        while len(self._computing) < self.lanes or sum(self._computing.values()) < _LOOKAHEAD_S * self.lanes:
            queue = next(
                (queue for queue in self._queues if queue and self._has_room(queue.next(now, self.lanes).value)), None
            )
            if queue is None:
                return
            queue.serve(waiter := queue.next(now, self.lanes))
            self._queues.sort(key=lambda other: other is queue)
            if not waiter.value.granted.cancelled():
                self._grant(waiter.value)

    def _has_room(self, turn: _Turn) -> bool:
        tokens = turn.need.held_tokens
        return not (tokens and self._held) or self._held + tokens <= self.most_held

    def _grant(self, turn: _Turn) -> None:
        need = turn.need
        if need.seconds:
            self._computing[turn] = need.seconds
            turn.until_computed.callback(self._end_turn, turn)
            if need.may_stick:
                limit = _STUCK_S + _STUCK_TIMES * need.seconds
                turn.until_computed.callback(asyncio.get_running_loop().call_later(limit, self._end_turn, turn).cancel)
        if need.held_tokens:
            self._held += need.held_tokens
            turn.until_end.callback(self._released, need.held_tokens)
        turn.granted.set_result(None)

    def _end_turn(self, turn: _Turn) -> None:
        self._computing.pop(turn, None)
        self._admit()

    def _released(self, tokens: int) -> None:
        self._held -= tokens
        self._admit()
