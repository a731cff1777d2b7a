"""A simulated worker's meter. Like a real one, it learns the engine's speeds only from the steps reported to it."""

import asyncio
from collections.abc import Iterable
from math import isclose

from ray_epd.actors.scheduling.meter import Meter
from ray_epd.actors.scheduling.step_fit import is_telling, part_of
from ray_epd.connectors.step_time import Speeds, Work

REPORT_S = 0.1  # as often as a real engine tells its worker of its steps
# The least time between two fits, as a share of the time since the start. The second share applies after a mispredicted
# step. It is not zero, because launch-bound steps are always mispredicted and would cause a fit at every report.
_REFIT_SHARE, _REFIT_SHARE_IF_SURPRISED = 1 / 8, 1 / 64
_SURPRISE = 0.1  # the relative error above which a step counts as mispredicted


class ThrottledMeter(Meter):
    """Refits less and less often while its predictions hold, since fitting would otherwise dominate the run time."""

    def __init__(self, *, has_neighbours: bool) -> None:
        """`has_neighbours` says that other engines share the device or cores.

        Step times then vary anyway, so a mispredicted step does not bring the next fit forward. A kind of work that has
        not been measured yet still does.
        """
        super().__init__()
        self._clock, self._has_neighbours = asyncio.get_running_loop().time, has_neighbours
        self._began_at = self._fitted_at = self._clock()

    def stepped(self, steps: Iterable[tuple[Work, float]]) -> None:
        now, fitted, steps = self._clock(), self._fitted, list(steps)
        super().stepped(steps)
        share = self._refit_share(fitted, [step for step in steps if is_telling(step[0])]) if fitted else 0.0
        if now < self._fitted_at + share * (self._fitted_at - self._began_at):
            self._fitted = fitted
        else:
            self._fitted_at = now

    def _refit_share(self, fitted: Speeds, steps: list[tuple[Work, float]]) -> float:
        if any(part_of(work) in fitted.guessed for work, _ in steps):
            return 0.0
        as_predicted = (isclose(fitted.seconds(work), seconds, rel_tol=_SURPRISE) for work, seconds in steps)
        return _REFIT_SHARE if self._has_neighbours or all(as_predicted) else _REFIT_SHARE_IF_SURPRISED
