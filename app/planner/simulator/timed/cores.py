"""Cores or a device that several engines share. Each running piece of work gets a part of them."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from ray_epd.app.planner.simulator.simulation_config import Machine
from ray_epd.configs.schema import Role

NICENESS: dict[Role, int] = {"decode": 0, "prefill": 5, "encoder": 10}  # as `actors/cpu/cores.py` sets it
_WEIGHT_STEP = 1.25  # Linux divides a thread's scheduling weight by this for each step of niceness
# An assumption: a compute-bound kernel also takes this share of the memory bandwidth, and the other way round.
_OVERLAP = 0.5


@dataclass(eq=False)
class _RunningWork:
    left: float  # the remaining work, in seconds of one thread that has a core to itself
    threads: int
    best_rate: float  # its `rate` if each thread has a core to itself
    weight: float  # of all its threads
    done: Callable[[], object]
    needs: tuple[float, float] = 1.0, 1.0  # the shares of a device's arithmetic and of its memory's bandwidth
    rate: float = 0.0  # how much of `left` it now does in a second


class SharedCores:
    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        # The engines that are computing prompts, and those that are decoding, as in `connectors/device/neighbours.py`.
        self.with_prompts: set[object] = set()
        self.with_streams: set[object] = set()
        self._loop = asyncio.get_running_loop()
        self._pieces: list[_RunningWork] = []
        self._since = 0.0
        self._timer: asyncio.TimerHandle | None = None

    def run(
        self, seconds: float, done: Callable[[], object], threads: int = 1, speedup: float = 1.0, niceness: int = 0
    ) -> None:
        """Runs a piece of work, and then calls `done`.

        The work takes `seconds` on one idle core, and would be `speedup` times faster on all cores.
        """
        self._advance()
        best_rate = 1 + (speedup - 1) * (threads - 1) / max(1, self.machine.cores - 1)
        self._pieces.append(_RunningWork(seconds, threads, best_rate, threads / _WEIGHT_STEP**niceness, done))
        self._share()

    def _advance(self) -> None:
        elapsed, self._since = self._loop.time() - self._since, self._loop.time()
        for piece in self._pieces:
            piece.left -= piece.rate * elapsed

    def _set_rates(self) -> None:
        """Divides the cores by weight, as Linux does.

        A piece of work gets at most one core for each of its threads. The rest of its share goes to the other pieces.
        """
        free, weights = float(self.machine.cores), sum(piece.weight for piece in self._pieces)
        for piece in sorted(self._pieces, key=lambda piece: piece.threads / piece.weight):
            share = min(piece.threads, free * piece.weight / weights)
            free, weights = free - share, weights - piece.weight
            piece.rate = piece.best_rate * share / piece.threads

    def _share(self) -> None:
        self._set_rates()
        if self._timer:
            self._timer.cancel()
        if first := min(self._pieces, key=lambda piece: piece.left / piece.rate, default=None):
            self._timer = self._loop.call_later(first.left / first.rate, self._end, first)

    def _end(self, piece: _RunningWork) -> None:
        self._advance()
        self._pieces.remove(piece)
        self._share()
        piece.done()


class MpsDevice(SharedCores):
    """A GPU with MPS. Steps run concurrently, and slow down only if together they exceed its compute or bandwidth."""

    def __init__(self) -> None:
        super().__init__(Machine(cores=1))

    def run_step(self, seconds: float, done: Callable[[], object], computing: float, reading: float) -> None:
        """Runs a step that takes `seconds` alone, and then calls `done`.

        `computing` and `reading` are the shares of that time that are compute-bound and memory-bound. In the rest,
        the device waits for kernel launches.
        """
        self._advance()
        needs = computing + _OVERLAP * reading, reading + _OVERLAP * computing
        self._pieces.append(_RunningWork(seconds, 1, 1.0, 1.0, done, needs))
        self._share()

    def _set_rates(self) -> None:
        wanted = max(1.0, *(sum(piece.needs[resource] for piece in self._pieces) for resource in (0, 1)))
        for piece in self._pieces:
            piece.rate = 1 / wanted


async def spend(seconds: float, cores: SharedCores | None) -> None:
    """Takes so much CPU time, on these cores or else on one of its own."""
    if cores is None:
        await asyncio.sleep(seconds)
        return
    done = asyncio.Event()
    cores.run(seconds, done.set)
    await done.wait()
