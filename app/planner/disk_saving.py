"""What a disk cache would save: the same fleet serves the whole load without one, and with each size."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ray_epd.app.planner.load import OfferedLoad
from ray_epd.app.planner.simulator.prediction import Prediction
from ray_epd.app.planner.simulator.simulation_config import Disk, SimulationConfig
from ray_epd.app.planner.simulator.simulator import simulate
from ray_epd.app.planner.trials import TrialRunner
from ray_epd.configs.plain_text import table


def compared(fleet: SimulationConfig, load: OfferedLoad, disks: Sequence[Disk], run: TrialRunner) -> Iterator[str]:
    """Yields the lines of the report."""
    cases = [(replace(fleet, disk=disk), load) for disk in (None, *disks)]
    results: list[Prediction] = run("With and without a disk", _simulated, cases)
    prompt_tokens = sum(arrival.prompt for arrival in load.arrivals)
    rows = [
        (
            _gibibytes(disk.size) if disk else "none",
            f"{found.within_targets:.1%}",
            f"{found.cached_share:.1%}",
            f"{(1 - found.cached_share) * prompt_tokens:,.0f}",
            f"{found.first_token.mean:.3g} s",
            _gibibytes(found.disk_bytes_written),
        )
        for disk, found in zip((None, *disks), results, strict=True)
    ]
    head = ("Disk on each node", "Within targets", "Cache hits", "Tokens computed", "Mean TTFT", "Written")
    yield table([head, *rows], right_from=1)
    yield (
        f"That is the best config on your load, with disks that read {disks[0].read_bytes_per_s / 1e9:g} GB/s "
        f"(--disk-speed). A prefix is read through the pool, so its {_gibibytes(fleet.pool_bytes)} limit a hit to "
        f"{fleet.pool_bytes // fleet.token_bytes:,} tokens."
    )


def _simulated(fleet: SimulationConfig, load: OfferedLoad) -> Prediction:
    return simulate(fleet, load.arrivals, at_once=load.at_once)


def _gibibytes(nbytes: int) -> str:
    return f"{round(nbytes / 2**30, 2):,g} GiB"
