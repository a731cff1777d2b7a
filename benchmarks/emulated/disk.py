"""Importing this module gives a connector the simulator's disk, which takes its bytes' time and stores none."""

from benchmarks.emulated import settings
from ray_epd.connectors.pool.disk import folder


def _timed(*_):
    from ray_epd.app.planner.simulator.simulation_config import Disk
    from ray_epd.app.planner.simulator.timed.disk import TimedDisk

    emulation = settings.current()
    return TimedDisk(Disk(0, emulation.disk_bytes_per_s / emulation.slowdown))


folder.Folder = _timed
