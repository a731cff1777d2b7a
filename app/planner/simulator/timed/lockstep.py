"""Runs the steps of one timed engine on its own devices, or of the engines of a gang, which step together.

A gang's step takes what its busiest rank takes. The exception is the experts' work on prompts, which all ranks share.
For speed, consecutive decode-only steps are simulated as one *run*.
"""

import asyncio
from typing import NamedTuple, Protocol

from ray_epd.app.planner.simulator.simulation_config import Workers
from ray_epd.connectors.step_time import Work

LONGEST_RUN = 64  # the most decode steps in one run; each counts with the run's mean step time


class PlannedSteps(NamedTuple):
    work: Work | None  # of the first step; None if the engine has nothing to run
    steps: int  # how many may run before the engine must schedule again


class SteppingEngine(Protocol):
    def plan(self) -> PlannedSteps: ...

    def finish(self, work: Work, steps: int, began: float) -> None:
        """Ends a run of steps, whose mean was `work`."""


class Lockstep:
    def __init__(self, kind: Workers) -> None:
        self.engines: list[SteppingEngine] = []
        self._kind, self._loop = kind, asyncio.get_running_loop()
        self._active = False
        self._running: list[tuple[SteppingEngine, Work]] = []
        self._began, self._steps, self._seconds = 0.0, 1, 0.0  # of the present run
        self._timer: asyncio.TimerHandle | None = None

    def wake(self) -> None:
        """Makes the engines schedule again after their current step, cutting a run short."""
        if not self._active:
            self._active = True
            self._loop.call_soon(self._begin)
        elif self._timer and self._steps > 1:
            self._timer.cancel()
            self._steps = min(self._steps, int((self._loop.time() - self._began) / self._seconds) + 1)
            self._timer = self._loop.call_at(self._began + self._steps * self._seconds, self._end)

    def _begin(self) -> None:
        running, steps = [], LONGEST_RUN
        for engine in self.engines:
            work, most = engine.plan()
            steps = min(steps, most)
            if work is not None:
                running.append((engine, work))
        if not running:
            self._active = False
            if steps < LONGEST_RUN:  # a request has come too late for this step
                self.wake()
            return
        if steps > 1:
            running = [(e, Work(work.streams, work.context + work.streams * (steps - 1) // 2)) for e, work in running]
        self._running, self._began, self._steps = running, self._loop.time(), steps
        self._seconds = self._step_seconds()
        self._timer = self._loop.call_later(steps * self._seconds, self._end)

    def _step_seconds(self) -> float:
        kind, busiest, tokens, launch_s = self._kind, 0.0, 0, 0.0
        for _, work in self._running:
            busiest = max(busiest, kind.speeds.seconds(work) - kind.shared_token * work.tokens)
            tokens, launch_s = tokens + work.tokens, max(launch_s, kind.launches.seconds(work))
        return max(busiest + kind.shared_token * tokens / len(self.engines), launch_s)

    def _end(self) -> None:
        self._timer = None
        for engine, work in self._running:
            engine.finish(work, self._steps, self._began)
        self._begin()
