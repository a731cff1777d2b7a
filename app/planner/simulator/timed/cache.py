"""A timed engine's KV cache: how full it is, and which prefixes it has. Pure.

A *named* block is one that is in the prefix cache, under its hash.

| tokens that one request has to itself | named blocks in use | idle named blocks, oldest evicted first | free |
"""

from collections import OrderedDict
from collections.abc import Callable, Sequence

from ray_epd.app.planner.simulator.workload import BLOCK


class BlockCache:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.used = 0  # tokens that requests hold
        self.on_change: Callable[[list[str], list[str]], None] = lambda added, removed: None
        self._users: dict[str, int] = {}
        self._idle: OrderedDict[str, None] = OrderedDict()

    @property
    def free(self) -> int:
        return self.capacity - self.used

    @property
    def share_used(self) -> float:
        return self.used / self.capacity

    def take(self, hashes: Sequence[str], tokens: int) -> int | None:
        """Makes room for a prompt, and returns how many of its first blocks were cached. None if it does not fit."""
        hits = in_use = 0
        for name in hashes[: (tokens - 1) // BLOCK]:  # the last token is always computed
            if name not in self._users and name not in self._idle:
                break
            hits, in_use = hits + 1, in_use + (name in self._users)
        if tokens - in_use * BLOCK > self.free:
            return None
        self._use(hashes[:hits])
        self.grow(tokens - hits * BLOCK)
        return hits

    def grow(self, tokens: int) -> None:
        self.used += tokens
        if self._idle and (excess := len(self._idle) - self.free // BLOCK) > 0:
            self.on_change([], [self._idle.popitem(last=False)[0] for _ in range(excess)])

    def name(self, hashes: Sequence[str]) -> None:
        """Adds a request's computed blocks to the prefix cache, so that other prompts can reuse them."""
        if added := [name for name in hashes if name not in self._users and name not in self._idle]:
            self.on_change(added, [])
        self.used -= len(hashes) * BLOCK
        self._use(hashes)

    def release(self, named: Sequence[str], tokens: int) -> None:
        """Frees a request's `tokens`, which begin with the `named` blocks. Those stay cached until they are evicted."""
        self.used -= tokens - len(named) * BLOCK
        for name in reversed(named):  # so that a prefix loses its end first
            self._users[name] -= 1
            if not self._users[name]:
                del self._users[name]
                self._idle[name] = None
                self.used -= BLOCK

    def _use(self, hashes: Sequence[str]) -> None:
        for name in hashes:
            if name not in self._users:
                self._idle.pop(name, None)
                self.used += BLOCK
            self._users[name] = self._users.get(name, 0) + 1
