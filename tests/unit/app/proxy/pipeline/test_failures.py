import asyncio
from types import SimpleNamespace

import pytest

from ray_epd.app.proxy.pipeline.errors import UnservableError, WorkerError
from ray_epd.app.proxy.pipeline.failures import Failures
from ray_epd.connectors import messages as m
from ray_epd.connectors.rpc.wire import LinkError

POOL = m.ConnectorInfo("connector", "node", 0, m.Address("pool", 1, ""))


async def attempts_until_given_up(workers, alive):
    """Each letter of `workers` is the worker on which an attempt fails. Returns None if the request outlasts them."""

    async def answers(address):
        return address == POOL.address or address.host in alive

    failures = Failures(SimpleNamespace(answers=answers))
    for attempts, name in enumerate(workers, 1):
        worker = m.Member(id=name, role="decode", state="ready", node="node", address=m.Address(name, 1, ""))
        failures.add(WorkerError(worker, LinkError()), [POOL], progressed=False)
        try:
            await failures.give_up_if_hopeless()
        except UnservableError:
            return attempts
    return None


@pytest.mark.parametrize(
    ("workers", "alive", "attempts"),
    [
        ("abc", "", 3),
        ("aaa", "a", 3),
        ("abb", "b", 3),
        *((workers, "", None) for workers in ("aaa", "aab", "aba", "abb")),
        ("abbc", "", 4),
        ("aaabc", "", 5),
        ("a" * 10, "", 10),
    ],
)
def test_attempts_that_meet_one_hang_are_one_strike(workers, alive, attempts):
    assert asyncio.run(attempts_until_given_up(workers, alive)) == attempts
