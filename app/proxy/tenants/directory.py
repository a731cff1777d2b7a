"""The application's tenants as one proxy replica knows them, and its reports of their spending to the fleet."""

import asyncio
import hashlib
from contextlib import suppress
from typing import Any, NoReturn

from prometheus_client import CollectorRegistry
from pydantic import TypeAdapter

from ray_epd.app.proxy.observe.trace import Trace
from ray_epd.app.proxy.routing.membership import Membership
from ray_epd.app.proxy.tenants.account import Account, NamedTenant
from ray_epd.app.proxy.tenants.quota import Quota
from ray_epd.app.proxy.tenants.usage import LATELY_S, UsageCounters
from ray_epd.configs.platform.tenants import TenantConfigs
from ray_epd.connectors import messages as m

_REPORT_PERIOD_S = 0.5
_LONGEST_WAIT_S = 0.25  # for an answer of the fleet, by a request that finds this replica's share spent
_CONFIGS = TypeAdapter[TenantConfigs](TenantConfigs)


class TenantDirectory:
    def __init__(self, tenants: TenantConfigs, membership: Membership, replica: str, registry: CollectorRegistry):
        self._membership, self._replica = membership, replica
        self._usage = UsageCounters(registry)
        self._tenants: dict[str, NamedTenant] = {}
        self._owners: dict[bytes, str] = {}  # by a hash of the key, so that a lookup's time tells nothing of any key
        self._running: set[Account] = set()
        self._reporting: asyncio.Task[bool] | None = None
        self._followed = ""
        self._take(tenants)
        if tenants:
            membership.subscribe(self._follow)

    def __len__(self) -> int:
        return len(self._tenants)

    def __contains__(self, name: object) -> bool:
        return name in self._tenants

    def owner(self, key: bytes) -> str | None:
        return self._owners.get(hashlib.sha256(key).digest())

    def _follow(self, members: m.Members) -> None:
        """A config with no tenants gets new proxies. This one keeps its keys until then, or it would serve anyone."""
        if members.live and members.live.tenants != self._followed:
            self._followed = members.live.tenants
            if tenants := _CONFIGS.validate_json(self._followed):
                self._take(tenants)

    def _take(self, tenants: TenantConfigs) -> None:
        """A tenant with a new variable keeps its old keys here, since only the proxies that come next can read that."""
        waiting = {name for name, given in tenants.items() if len(given.texts()) < len(given.keys)}
        kept = {key: name for key, name in self._owners.items() if name in waiting}
        self._tenants = {name: self._tenants.get(name) or NamedTenant(name) for name in tenants}
        self._owners = kept | {
            hashlib.sha256(key.encode()).digest(): n for n, given in tenants.items() for key in given.texts()
        }
        for name, given in tenants.items():
            tenant = self._tenants[name]
            tenant.weight = given.weight
            if given.tokens_per_minute:
                tenant.quota = tenant.quota or Quota(given.tokens_per_minute, _now())
                tenant.quota.per_minute = given.tokens_per_minute
            else:
                tenant.quota = None
        self._usage.follow(tenants)

    def open(self, name: str, trace: Trace) -> Account:
        """Returns the account of a request that arrives. Call `close` when its handler has returned."""
        account = Account(self._tenants.get(name) or NamedTenant(name), trace, self._has_room)

        def count() -> None:
            account.settle()
            self._usage.add(name, trace.outcome, account.used(), _now())

        trace.on_end = count
        self._running.add(account)
        return account

    def close(self, account: Account) -> None:
        self._running.discard(account)
        account.end()

    async def _has_room(self, quota: Quota) -> bool:
        """If this replica has spent its share while the tenant has more, it asks the fleet for a new share."""
        with suppress(TimeoutError):
            while not quota.is_known or (not quota.has_room(_now()) and quota.left(_now()) > 0):
                async with asyncio.timeout(_LONGEST_WAIT_S):
                    if not await asyncio.shield(self._report()):
                        break
        return quota.has_room(_now())

    async def keep_reporting(self) -> NoReturn:
        while True:
            for account in self._running:
                account.settle()
            await self._report()
            await asyncio.sleep(_REPORT_PERIOD_S)

    def _report(self) -> asyncio.Task[bool]:
        """Only one report is under way at a time. Its result is whether the fleet has answered."""
        if self._reporting is None or self._reporting.done():
            self._reporting = asyncio.create_task(self._tell_fleet())
        return self._reporting

    async def _tell_fleet(self) -> bool:
        quotas = {name: tenant.quota for name, tenant in self._tenants.items() if tenant.quota}
        report = m.TokensSpent(self._replica, {name: quota.report(_now()) for name, quota in quotas.items()})
        if not (quotas and isinstance(answer := await self._membership.ask_fleet(report), m.TokensLeft)):
            for quota in quotas.values():
                quota.hear_nothing(_now())
            return False
        for name, quota in quotas.items():
            quota.hear(report.tenants[name], answer.levels[name], answer.proxies, _now())
        return True

    def own_use(self) -> m.TenantUses:
        return self._usage.lately(_now())

    async def status(self, only: str | None) -> list[dict[str, Any]]:
        """The `tenants` of /epd/status. If the fleet does not answer, they have only this replica's requests."""
        answer = None
        with suppress(TimeoutError):
            async with asyncio.timeout(1):
                answer = await self._membership.ask_fleet(m.GetTenantUses()) if self._tenants else None
        uses = (answer if isinstance(answer, m.TenantUses) else self.own_use()).by_tenant
        shown = [tenant for name, tenant in self._tenants.items() if only in (None, name)]
        return [_row(tenant, uses.get(tenant.name, m.TenantUse())) for tenant in shown]


def _row(tenant: NamedTenant, used: m.TenantUse) -> dict[str, Any]:
    counts, quota = used._asdict(), tenant.quota
    judged, within = counts.pop("judged"), counts.pop("within")
    return {
        "name": tenant.name,
        "weight": tenant.weight,
        "tokens_per_minute": quota and quota.per_minute,
        "tokens_left": quota and max(0, int(quota.left(_now()))),
        "seconds": LATELY_S,
        **counts,
        "share_within": within / judged if judged else None,
    }


def _now() -> float:
    return asyncio.get_running_loop().time()
