"""Cores that several engines share. Each running piece of work gets a part of them, as Linux would hand it out."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from ray_epd.app.planning.blueprint import Machine
from ray_epd.configs.schema import Role

NICENESS: dict[Role, int] = {"decode": 0, "prefill": 5, "encoder": 10}  # as `actors/cpu/cores.py` sets it
_WEIGHT_STEP = 1.25  # Linux gives a thread this many times less for each step of niceness


@dataclass(eq=False)
class _Piece:
    left: float  # seconds, were it run by one thread with a core of its own
    threads: int
    best_rate: float  # if each thread has a core of its own
    weight: float  # of all its threads
    done: Callable[[], object]
    rate: float = 0.0  # how much of `left` it now does in a second


class SharedCores:
    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        # The engines that have each kind of work. They stand for `connectors/device/neighbours.py`.
        self.with_prompts: set[object] = set()
        self.with_streams: set[object] = set()
        self._loop = asyncio.get_running_loop()
        self._pieces: list[_Piece] = []
        self._since = 0.0
        self._timer: asyncio.TimerHandle | None = None

    def run(
        self, seconds: float, done: Callable[[], object], threads: int = 1, speedup: float = 1.0, niceness: int = 0
    ) -> None:
        """Calls `done` after work that takes `seconds` on one idle core, and is `speedup` times quicker on all."""
        self._advance()
        best_rate = 1 + (speedup - 1) * (threads - 1) / max(1, self.machine.cores - 1)
        self._pieces.append(_Piece(seconds, threads, best_rate, threads / _WEIGHT_STEP**niceness, done))
        self._share()

    def _advance(self) -> None:
        elapsed, self._since = self._loop.time() - self._since, self._loop.time()
        for piece in self._pieces:
            piece.left -= piece.rate * elapsed

    def _share(self) -> None:
        """Divides the cores by weight. What a piece cannot use, for lack of threads, goes to the others."""
        free, weights = float(self.machine.cores), sum(piece.weight for piece in self._pieces)
        for piece in sorted(self._pieces, key=lambda piece: piece.threads / piece.weight):
            share = min(piece.threads, free * piece.weight / weights)
            free, weights = free - share, weights - piece.weight
            piece.rate = piece.best_rate * share / piece.threads
        if self._timer:
            self._timer.cancel()
        if first := min(self._pieces, key=lambda piece: piece.left / piece.rate, default=None):
            self._timer = self._loop.call_later(first.left / first.rate, self._end, first)

    def _end(self, piece: _Piece) -> None:
        self._advance()
        self._pieces.remove(piece)
        self._share()
        piece.done()
