"""The real guard, directories and fleet's buckets on a virtual clock. A stand-in for vLLM holds and uses tokens."""

import asyncio
import json
import random
from itertools import cycle

import pytest
from prometheus_client import CollectorRegistry

from ray_epd.actors.fleet.quotas import FleetQuotas
from ray_epd.app.planner.simulator.clock import VirtualLoop
from ray_epd.app.proxy.admission.guard import Guard
from ray_epd.app.proxy.admission.outcomes import Recorded
from ray_epd.app.proxy.admission.request_budget import current_exchange
from ray_epd.app.proxy.http.auth import KeyGuard
from ray_epd.app.proxy.observe.metrics import Observer
from ray_epd.app.proxy.routing.membership import Membership
from ray_epd.app.proxy.tenants.directory import TenantDirectory
from ray_epd.configs.schema import LimitsConfig, parse
from ray_epd.connectors import messages as m
from tests.unit.app.proxy.admission.test_bodies import call, echo

QUOTA = 60_000
TENANTS = {"a": {"keys": ["key-a"], "tokens_per_minute": QUOTA}, "b": {"keys": ["key-b"]}}


def now():
    return asyncio.get_running_loop().time()


def on_a_virtual_clock(scenario):
    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        return runner.run(scenario)


async def generate(scope, receive, send):
    exchange = current_exchange.get()
    prompt, output, max_tokens = json.loads(exchange.body)
    await asyncio.sleep(0.01)
    await exchange.require_quota()
    use = exchange.account.hold(prompt, 1, max_tokens)
    await asyncio.sleep(output * 0.02)
    use.outputs[0] = output
    await echo(scope, receive, send)


class Service:
    def __init__(self, replicas, tenants=TENANTS):
        self.quotas, self.is_away, self.replicas = FleetQuotas(), False, replicas
        self.tenants = parse({"model": "m", "tenants": tenants}).tenants
        self.memberships, self.reporting = [], []
        self.proxies = [self.proxy(f"proxy-{number}") for number in range(replicas)]

    def proxy(self, name):
        self.memberships.append(membership := Membership())
        membership.ask_fleet = self.ask_fleet
        directory = TenantDirectory(self.tenants, membership, name, CollectorRegistry())
        self.reporting.append(asyncio.create_task(directory.keep_reporting()))
        guard = Recorded(Guard(generate, LimitsConfig(), 0, directory), Observer(membership, name))
        return KeyGuard(guard, [], tenants=directory)

    async def ask_fleet(self, report):
        await asyncio.sleep(0.001)
        return None if self.is_away else m.TokensLeft(self.quotas.add(report, now()), self.replicas)

    def apply(self, tenants):
        for membership in self.memberships:
            membership.update(m.Members(live=m.Live("{}", "auto", "{}", tenants=json.dumps(tenants))))

    async def send(self, proxy, prompt, output, max_tokens=None, key="key-a"):
        body = json.dumps([prompt, output, max_tokens]).encode()
        return await call(self.proxies[proxy], body, authorization=f"Bearer {key}")

    async def flood(self, seconds, proxies, max_tokens=None):
        """Sends five times the quota, and returns the tokens of the requests that were answered."""
        rng, sent = random.Random(0), []
        for proxy, _ in zip(cycle(proxies), range(10 * seconds)):
            prompt, output = rng.randrange(100, 700), rng.randrange(1, 200)
            sent.append((prompt + output, asyncio.create_task(self.send(proxy, prompt, output, max_tokens))))
            await asyncio.sleep(0.1)
        return sum([tokens for tokens, answer in sent if (await answer)[0] == 200])


@pytest.mark.parametrize(("replicas", "used"), [(1, [0]), (2, [0, 1]), (4, [0]), (4, [0, 0, 0, 1, 2])])
@pytest.mark.parametrize("max_tokens", [200, 32_000])
def test_a_flood_gets_a_minutes_worth_and_then_the_rate_however_it_is_spread(replicas, used, max_tokens):
    async def scenario():
        return await Service(replicas).flood(60, used, max_tokens)

    assert on_a_virtual_clock(scenario()) == pytest.approx(2 * QUOTA, rel=0.03)


def test_a_minutes_worth_may_come_at_once_through_one_replica_and_no_more_through_all():
    async def scenario(proxies):
        service = Service(4)
        answers = await asyncio.gather(*(service.send(proxy, 900, 100, 100) for proxy in proxies))
        return sum(status == 200 for status, _, _ in answers)

    assert on_a_virtual_clock(scenario([0] * 60)) == 60
    assert 60 <= on_a_virtual_clock(scenario([0, 1, 2, 3] * 60)) <= 66


def test_a_fleet_that_is_away_or_new_gives_nothing_extra_and_takes_nothing():
    async def scenario():
        service = Service(2)

        async def tokens_per_minute(seconds=60):
            began = now()
            return await service.flood(seconds, [0, 1]) * 60 / (now() - began)

        await service.flood(20, [0, 1])
        service.is_away = True
        while_away = await tokens_per_minute(180)
        service.quotas, service.is_away = FleetQuotas(), False
        return while_away, await tokens_per_minute()

    assert on_a_virtual_clock(scenario()) == pytest.approx((QUOTA, QUOTA), rel=0.05)


def test_a_report_that_arrives_twice_counts_once():
    quotas, report = FleetQuotas(), m.TokensSpent("proxy", {"a": m.Spending(600, 100, 0, 600)})
    assert [quotas.add(report, 0) for _ in range(2)] == [{"a": 500}] * 2


def test_a_refusal_says_when_to_come_back_and_spares_the_other_tenant():
    async def scenario():
        service = Service(2)
        status, headers, _ = await service.send(0, QUOTA + 20_000, 1, 1)
        assert (status, headers["x-ratelimit-limit-tokens"]) == (200, "60000")
        await asyncio.sleep(1.5)
        status, headers, body = await service.send(1, 1, 1)
        assert (status, headers["x-ratelimit-remaining-tokens"]) == (429, "0") and b"60000 tokens a minute" in body
        assert (headers["retry-after"], headers["x-ratelimit-reset-tokens"]) == ("19", "1m19s")
        status, other, _ = await service.send(1, QUOTA, 1, key="key-b")
        assert status == 200 and "x-ratelimit-limit-tokens" not in other
        await asyncio.sleep(17)
        assert (await service.send(1, 1, 1))[0] == 429
        await asyncio.sleep(2)
        assert (await service.send(1, 1, 1))[0] == 200

    on_a_virtual_clock(scenario())


def test_keys_and_quotas_follow_the_config_and_a_config_without_tenants_opens_nothing():
    async def scenario():
        service = Service(1)

        async def statuses():
            return [(await service.send(0, 1, 1, key=key))[0] for key in ("key-a", "key-b", "key-c", "")]

        await service.send(0, 10 * QUOTA, 1)
        assert await statuses() == [429, 200, 401, 401]
        service.apply({"a": {"keys": ["key-a", "key-c"], "tokens_per_minute": 100 * QUOTA}})
        await asyncio.sleep(1)
        assert await statuses() == [200, 401, 200, 401]
        service.apply({"a": {"keys": ["env:ONLY_FOR_NEW_PROXIES"]}})
        assert await statuses() == [200, 401, 200, 401]
        service.apply({})
        assert await statuses() == [200, 401, 200, 401]

    on_a_virtual_clock(scenario())


@pytest.mark.parametrize("path", ["/epd/scale", "/epd/logs/decode-0", "/v1/load_lora_adapter"])
def test_not_even_the_only_tenant_may_operate(path):
    async def scenario():
        (proxy,) = Service(1, {"a": TENANTS["a"]}).proxies
        return await call(proxy, path=path, authorization="Bearer key-a")

    assert on_a_virtual_clock(scenario())[0] == 403
