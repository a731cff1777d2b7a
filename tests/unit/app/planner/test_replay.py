import pytest

from ray_epd.app.planner.load import OfferedLoad
from ray_epd.app.planner.replay import LoadReplay
from ray_epd.app.planner.simulator.simulation_config import SimulationConfig, Workers
from ray_epd.app.planner.simulator.simulator import simulate
from ray_epd.app.planner.simulator.workload import Arrival
from ray_epd.configs.schema import TargetsConfig
from ray_epd.connectors.messages import Speeds
from tests.unit.app.planner.test_commands import InThisProcess

FLEET = SimulationConfig(
    {"decode": Workers(1, Speeds(token=1e-3, step=0.01))}, TargetsConfig(first_token=5, token_gap=9), "plain"
)


def replay(times):
    """Each request takes a second, and a part has 100."""
    load = OfferedLoad([Arrival(at, 1000, 1) for at in sorted(times)])
    return LoadReplay("", FLEET, load, runner := InThisProcess(), 100, 0), load, runner.replayed


def test_a_backlog_that_outlasts_its_part_counts_in_the_next():
    parts, load, ran = replay([*range(0, 4000, 2), *[360] * 30])
    assert parts.holds() and parts.within_targets == pytest.approx(simulate(FLEET, load.arrivals).within_targets)
    assert parts.within_targets < 0.98 and ran.total() < 1.3 * len(load.arrivals)


@pytest.mark.parametrize(("seconds_apart", "verdict"), [(0.7, False), (2, True)])
def test_a_few_parts_decide_a_clear_case(seconds_apart, verdict):
    parts, _, ran = replay(seconds_apart * number for number in range(2000))
    assert parts.may_hold() is verdict and ran.total() <= 220
    assert parts.holds() is verdict


def test_prefixes_that_return_after_a_long_time_count_as_cached():
    """A cold prompt takes 6 s and is late. Each of the 20 prefixes comes once in 20 requests."""
    arrivals = [Arrival(10 * n, 6144, 1, hashes=tuple(f"{n % 20:08x}{b:08x}" for b in range(11))) for n in range(600)]
    parts = LoadReplay("", FLEET, OfferedLoad(arrivals), InThisProcess(), 100, 0)
    assert parts.holds() and parts.within_targets == pytest.approx(1 - 20 / 600)
