"""Under a steady load the status names one bottleneck, whenever it is asked and whichever proxy replica answers."""

import asyncio
import random
from itertools import groupby

import pytest

from ray_epd.actors.worker.occupancy import Occupancy
from ray_epd.app.proxy.observe import status
from ray_epd.connectors import messages as m
from ray_epd.connectors.records import Usage
from tests.unit.app.proxy.admission.test_bodies import on_a_virtual_clock
from tests.unit.app.proxy.observe.test_traces import observer, replicas

ROLES = ("encoder", "prefill", "decode")


def staff(replica, usage_of):
    """Gives a replica a ready worker of each role, whose id is its role."""

    async def ask(address, _):
        return m.WorkerStatus(running=0, waiting=0, kv_blocks_held=0, usage=usage_of(address.host))

    workers = tuple(m.Member(id=r, role=r, state="ready", address=m.Address(r, 1, "")) for r in ROLES)
    membership = replica._membership
    membership.members, membership.peers.ask = m.Members(workers=workers), ask
    membership.view.update(membership.members)
    return replica


async def named(replica):
    found = (await status.status(replica._membership, replica))["bottleneck"]
    return found and found["role"]


class Stages:
    """Workers that take one job at a time, and measure themselves as the real ones do."""

    def __init__(self):
        self.measured, self.turn = {r: Occupancy() for r in ROLES}, {r: asyncio.Lock() for r in ROLES}
        self.replica = staff(observer(), lambda role: self.measured[role].read())

    async def serve(self, **seconds):
        for role, length in seconds.items():
            with self.measured[role].job("queued"):
                await self.turn[role].acquire()
            with self.measured[role].job("computing"):
                await asyncio.sleep(length)
            self.turn[role].release()

    async def verdicts(self, seconds, period=2):
        return [await asyncio.sleep(period) or await named(self.replica) for _ in range(seconds // period)]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("period", [2, 20])
@pytest.mark.parametrize(
    ("shares", "expected"),
    [
        ({"encoder": 0.85, "prefill": 0.3}, {"encoder"}),
        ({"encoder": 0.85, "prefill": 0.85}, {"encoder", "prefill"}),
        ({"encoder": 0.4, "prefill": 0.4}, {None}),
    ],
)
def test_requests_that_arrive_at_random_at_one_rate_get_one_verdict(shares, expected, period, seed):
    async def main():
        stages, dice, running = Stages(), random.Random(seed), set()

        async def send(role, share):
            while True:
                await asyncio.sleep(dice.expovariate(2))
                running.add(asyncio.create_task(stages.serve(**{role: share / 2})))

        running.update(asyncio.create_task(send(*pair)) for pair in shares.items())
        await stages.verdicts(120, period)
        return await stages.verdicts(240, period)

    verdicts = on_a_virtual_clock(main())
    assert set(verdicts) <= expected and len(list(groupby(verdicts))) <= len(expected)


def test_a_flood_is_named_within_seconds_and_gives_way_when_the_load_changes_or_ends():
    async def main():
        stages, found = Stages(), []

        async def client(role):
            while True:
                await stages.serve(**{role: 0.5})

        for role in ("encoder", "prefill"):
            clients = [asyncio.create_task(client(role)) for _ in range(8)]
            found.append(await stages.verdicts(200))
            for task in clients:
                task.cancel()
        return *found, await stages.verdicts(30)

    first, second, after = on_a_virtual_clock(main())
    assert (set(first[4:]), set(second[10:]), set(after[10:])) == ({"encoder"}, {"prefill"}, {None})


def test_all_replicas_keep_the_verdict_that_one_has_given():
    async def main():
        usage = {"encoder": Usage(1, 2.1), "prefill": Usage(1, 2), "decode": Usage()}
        first, second = (staff(replica, usage.get) for replica in await replicas(2))
        found = [await named(first)]
        usage["prefill"] = Usage(1, 2.2)
        found += [await named(second), await named(first)]
        usage["prefill"] = Usage(1, 9)
        return [*found, await named(second), await named(first)]

    assert asyncio.run(main()) == ["encoder"] * 3 + ["prefill"] * 2


def test_all_replicas_name_the_proxy_while_one_is_saturated():
    async def main():
        busy, _ = both = [staff(replica, lambda _: Usage()) for replica in await replicas(2)]
        found = []
        for busy.load.cores in (0.85, 0.75, 0.3):
            found.append({await named(replica) for replica in both})
        return found

    assert asyncio.run(main()) == [{"proxy"}, {"proxy"}, {None}]


def test_prompts_that_queue_on_decode_stay_prefills_between_two_of_them():
    async def main():
        replica = staff(observer(), {"encoder": Usage(), "prefill": Usage(1, 1), "decode": Usage(1, 9)}.get)
        sampling, found = asyncio.create_task(replica.verdicts.keep_sampling()), []
        for replica._membership.view.workers["decode"].tokens in (5000, 0) * 5:
            await asyncio.sleep(2)
            found.append(await named(replica))
        sampling.cancel()
        return found

    assert set(on_a_virtual_clock(main())) == {"prefill"}
