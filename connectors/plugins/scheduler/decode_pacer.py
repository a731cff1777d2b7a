"""Delays decode steps, as far as the ITL target allows, while a neighbour has a prompt or media to compute.

A decode step costs nearly the same for one stream as for many, so fewer steps leave most of the time to the neighbour.
"""

import time

from ray_epd.connectors.device.neighbours import Neighbours
from ray_epd.connectors.plugins.scheduler.step_timer import StepTimer
from ray_epd.connectors.step_time import LONGEST_DELAY_S


class DecodePacer:
    def __init__(self, neighbours: Neighbours, timer: StepTimer) -> None:
        self._neighbours, self._timer = neighbours, timer

    def delay(self, streams: int) -> bool:
        """Returns whether the next step is to be skipped, and if so may sleep briefly. It must have only streams."""
        timer = self._timer
        speeds, gap = timer.pace.speeds, timer.pace.gap
        wait_s = timer.stepped_at + speeds.pace(gap, streams, timer.last_work.context) - time.monotonic()
        if wait_s <= 0 or not self._neighbours.have("prompts"):
            return False
        if not timer.under_way:  # or that step's tokens would be late, and the step would seem slow
            time.sleep(min(wait_s, LONGEST_DELAY_S, gap / 8))
        return True
