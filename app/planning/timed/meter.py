"""A simulated worker's meter. It is production's, and knows nothing of the engine's speeds but what it is told of."""

import asyncio
from collections.abc import Iterable
from math import isclose

from ray_epd.actors.timing.meter import Meter
from ray_epd.actors.timing.step_fit import is_telling, part_of
from ray_epd.connectors.messages.speeds import Speeds, Work

REPORT_S = 0.1  # as often as a real engine tells its worker of its steps
_REFIT_SHARE = 1 / 8  # of the time since the start, that may pass between two fits
_SURPRISE = 0.1  # of a step's time


class ThriftyMeter(Meter):
    """Fits ever more rarely while the steps take what it predicts, or fits would take most of a simulation's time."""

    def __init__(self, *, has_neighbours: bool) -> None:
        """With neighbours on the engine's device or cores, its steps vary, and only a new kind of work is news."""
        super().__init__()
        self._clock, self._has_neighbours = asyncio.get_running_loop().time, has_neighbours
        self._began_at, self._refit_at = self._clock(), 0.0

    def stepped(self, steps: Iterable[tuple[Work, float]]) -> None:
        now, fitted, steps = self._clock(), self._fitted, list(steps)
        super().stepped(steps)
        if fitted and now < self._refit_at and not any(self._is_news(fitted, *step) for step in steps):
            self._fitted = fitted
        else:
            self._refit_at = now + _REFIT_SHARE * (now - self._began_at)

    def _is_news(self, fitted: Speeds, work: Work, seconds: float) -> bool:
        is_surprise = not (self._has_neighbours or isclose(fitted.seconds(work), seconds, rel_tol=_SURPRISE))
        return is_telling(work) and (is_surprise or part_of(work) in fitted.guessed)
