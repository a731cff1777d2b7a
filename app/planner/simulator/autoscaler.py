"""Runs the autoscaler's policy in a simulation, as `actors/autoscale/autoscaler.py` does in a fleet."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from itertools import count

from ray_epd.actors.autoscale import policy
from ray_epd.app.planner.simulator.simulated_workers import SimulatedWorkers
from ray_epd.app.planner.simulator.simulation_config import SimulationConfig
from ray_epd.app.proxy.routing.membership import Membership
from ray_epd.connectors.messages.traffic import Traffic


async def run(
    fleet: SimulationConfig,
    simulated_workers: SimulatedWorkers,
    proxies: Sequence[Membership],
    note: Callable[[policy.Decision], None],
) -> None:
    settings = fleet.elasticity
    assert settings is not None
    series, memory = deque[Traffic](maxlen=policy.LONGEST_SPAN_S), policy.PolicyState()
    for second in count(1):
        await asyncio.sleep(1)
        series.append(Traffic.total(proxy.traffic.since_last() for proxy in proxies))
        simulated_workers.tend()
        if second % policy.PERIOD_S == 0:
            seen = policy.Situation(
                now=second,
                series=list(series),
                supply=fleet.supply,
                wanted=simulated_workers.wanted,
                max_devices=settings.max_devices,
                start_s=settings.start_s,
                relabels=settings.relabels,
            )
            decision, memory = policy.decide(seen, memory)
            if decision:
                note(decision)
                simulated_workers.resize(decision.replicas, may_relabel=settings.relabels)
