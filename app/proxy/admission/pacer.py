"""Spreads a burst of new work over turns (iterations) of the event loop, so that streams are served in between."""

import asyncio
from collections import deque
from collections.abc import Hashable


class Pacer:
    """In each turn, lets work start until its costs add up to `budget`. Work that costs more gets a turn to itself.

    Each piece of work has an *owner*, such as its request. Waiting owners are served round-robin, so an owner with a
    thousand things to start does not hold up the others.
    """

    def __init__(self, budget: int) -> None:
        self._budget = budget
        self._spent = 0
        self._waiting: dict[Hashable, deque[tuple[int, asyncio.Future[None]]]] = {}

    async def wait(self, owner: Hashable, cost: int) -> None:
        """Returns when the work may start: at once if this turn has room and nobody waits. `cost` must be >= 1."""
        if not self._waiting and self._spend(cost):
            return
        released = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(owner, deque()).append((cost, released))
        await released

    def _spend(self, cost: int) -> bool:
        """Takes `cost` from this turn's budget if there is room, and returns whether it did.

        The first call in a turn always succeeds, and schedules the renewal of the budget for the next turn.
        """
        if not self._spent:
            asyncio.get_running_loop().call_soon(self._next_turn)
        elif self._spent + cost > self._budget:
            return False
        self._spent += cost
        return True

    def _next_turn(self) -> None:
        """Renews the budget, and releases waiters until it is spent, one of each owner in rotation."""
        self._spent = 0
        while self._waiting:
            owner, queue = next(iter(self._waiting.items()))
            cost, released = queue[0]
            if not released.cancelled():
                if not self._spend(cost):
                    return
                released.set_result(None)
            queue.popleft()
            del self._waiting[owner]
            if queue:
                self._waiting[owner] = queue  # to the back of the rotation
