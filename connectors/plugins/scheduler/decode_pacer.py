"""Delays decode steps, as far as the ITL target allows, while a neighbour has a prompt or media to compute.

A decode step costs nearly the same for one stream as for many, so running fewer steps leaves most of the device's time
to the neighbour.
"""

import time

from ray_epd.connectors.device.neighbours import Neighbours
from ray_epd.connectors.plugins.scheduler.step_timer import StepTimer
from ray_epd.connectors.step_time import LONGEST_DELAY_S


class DecodePacer:
    def __init__(self, neighbours: Neighbours, timer: StepTimer) -> None:
        self._neighbours, self._timer = neighbours, timer

    def delay(self, streams: int) -> bool:
        """Returns whether to skip the next step, and if so may sleep briefly. Call it only for a decode-only step."""
        timer = self._timer
        speeds, itl_s = timer.pace.speeds, timer.pace.gap
        wait_s = timer.stepped_at + speeds.pace(itl_s, streams, timer.last_work.context) - time.monotonic()
        if wait_s <= 0 or not self._neighbours.have("prompts"):
            return False
        # Sleeping while a step is in flight would delay that step's tokens, and inflate its measured time.
        if not timer.under_way:
            time.sleep(min(wait_s, LONGEST_DELAY_S, itl_s / 8))
        return True
