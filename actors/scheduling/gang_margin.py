"""Shortens a rank's chunks while its gang's steps run over their share of the ITL target. No I/O.

A rank sizes its chunks for a gang whose other ranks are idle, and take their part of the experts' work. When they have
prompts too, the step takes longer, by an amount that depends on the model and on the all-to-all. All ranks see the same
steps, so each learns that amount by itself. Steps grow as more ranks get prompts, so they usually run over a little
before one misses the target.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from ray_epd.connectors.step_time import GAP_SHARE, Speeds, Work

_TOLERATED = 1.05  # times a step's share of the ITL target
_MOST = 1.6  # the largest factor; a step that runs over by more has stalled, and no smaller chunk would have helped
_RELAXING = 0.9998  # of the factor, at each step with a prompt that did not run over


class GangMargin:
    def __init__(self) -> None:
        self._factor = 1.0

    def stepped(self, steps: Sequence[tuple[Work, float]], itl_target_s: float) -> None:
        planned_s = GAP_SHARE * itl_target_s
        overruns = [ratio for _, seconds in steps if _TOLERATED < (ratio := seconds / planned_s) <= _MOST]
        if overruns:
            self._factor = min(_MOST, self._factor * max(overruns))
        else:
            self._factor = max(1.0, self._factor * _RELAXING ** sum(work.tokens > 0 for work, _ in steps))

    def applied_to(self, speeds: Speeds) -> Speeds:
        """Returns the speeds by which the engine is to size its chunks."""
        if self._factor == 1:
            return speeds
        return replace(speeds, token=speeds.token * self._factor, pair=speeds.pair * self._factor)
