import pytest

from tests.simulation.cluster import simulate
from tests.simulation.operations import Operations


@pytest.fixture
def on_a_running_fleet(monkeypatch):
    """Runs `check(operations, fleet)` on the simulation's clock, with the real `Fleet`. The judge is sent away."""

    def run(check, seeds=(0,), **args):
        async def schedule(operations):
            operations.ray.on_remove = operations.serve.on_members = lambda _: None
            await operations.start(autoscale=None, **args)
            await operations.operator.start(check(operations, operations.serve.fleets.running()[0].fleet))

        return simulate(seeds, lambda cluster: schedule(Operations(cluster, monkeypatch)))

    return run
